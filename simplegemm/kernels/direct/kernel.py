"""Each thread sums a small patch of C over its share of K, with no shared tiles and no padding.

Patches are numbered across the whole batch, so a block holds many tiny matrices, or a slice of a
narrow one. Where patches are few, several lanes and several blocks take turns along K.
"""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import cutlass
from cutlass import Int32, Int64, cute

from ...core.device import KIB, SHARED_MEMORY
from ...core.problem import ceil_div
from ..base import Kernel
from ..common import divide, element, numeric, vector_at, window
from ..direct_interface import DirectArguments, DirectSpec, Product
from ..epilogue import finish_run, finish_values, make_epilogue
from .patch import Batch, Patch, Stream, factors, load_chunk, locate, open_stream, times

SERIAL_LANES = 8  # whose sums one thread adds by itself


class DirectKernel(Kernel):
    record: type = DirectArguments
    parts = 1  # of a number

    def __init__(self, spec: DirectSpec, capability: tuple[int, int]) -> None:
        super().__init__(spec, capability)
        self.threads, self.sides, self.wide = spec.threads, spec.sides, numeric(spec.a.sum_type)
        rows, columns = self.sides
        self.run_length = columns.run * self.parts
        self.runs_per_row = columns.rows // columns.run
        self.runs = rows.rows * self.runs_per_row
        self.pitch = (self.threads + 1) * self.run_length  # the padding spreads runs over the banks
        self.shared_bytes = self.runs * self.pitch * spec.a.sum_type.size
        # The rest stays L1 cache, through which neighbouring patches share their loads.
        resident, room = spec.blocks_per_sm, SHARED_MEMORY[capability]
        carveout = min(100, ceil_div(100 * resident * (self.shared_bytes + KIB), room))
        self.launch_options |= {"min_blocks_per_mp": resident, "preferred_smem_carveout": carveout}

    @cute.kernel
    def kernel(self, arguments: tuple) -> None:
        shared, thread = arguments.product, cute.arch.thread_idx()[0]
        block, split = divide(cute.arch.block_idx()[0], shared.splits)
        lane = (thread >> shared.lane_shift) & (shared.lanes - 1)
        index = block * shared.patches + ((thread >> shared.patch_shift) & (shared.patches - 1))
        patch = locate(shared, index, self.sides)
        acc = cute.make_rmem_tensor((self.parts, *self.spec.config.blk[1::-1]), self.wide)
        acc.fill(0)  # (part, column, row)
        smem = cutlass.memory.SmemAllocator().allocate(self.shared_bytes, 16)

        self.wait_for_prior_grid()
        self.main_loop(arguments, patch, split * shared.lanes + lane, acc)

        patch = patch._replace(batch=(patch.batch[0], patch.batch[1] + split))
        own = cute.recast_ptr(smem, dtype=self.wide) + thread * self.run_length
        is_plain = cutlass.Boolean(self.spec.fusion is None) & (shared.is_plain != 0)
        if ~is_plain:
            self.share_out(arguments, patch, lane, own, acc, self.finish)
        elif shared.lanes > 1:
            self.share_out(arguments, patch, lane, own, acc, self.store)
        else:
            for run in cutlass.range_constexpr(self.runs):
                self.store(arguments, self.run_of(acc, run), *self.place(patch, run))

    @cute.jit
    def main_loop(self, arguments: Any, patch: Patch, lane: Int32, acc: cute.Tensor) -> None:
        """Several chunks at a time, to keep the memory bus full; then the rest, one by one."""
        spec, shared, (rows, columns) = self.spec, arguments.product, self.sides
        a = open_stream(spec.a, rows, shared.a, shared.shape.rows, patch.rows, patch.batch)
        b = open_stream(spec.b, columns, shared.b, shared.shape.columns, patch.columns, patch.batch)
        add_chunks = partial(self.add_chunks, arguments, a, b, acc)
        first, hop = lane * spec.chunk, shared.splits.value * shared.lanes * spec.chunk
        at_a, at_b = times(first, a.step), times(first, b.step)
        left = shared.k - first  # it counts down, as counting up could overflow
        while left > (spec.chunks_in_flight - 1) * hop:
            at_a, at_b = add_chunks(at_a, at_b, hop, spec.chunks_in_flight)
            left -= spec.chunks_in_flight * hop
        if cutlass.const_expr(spec.chunks_in_flight > 1):
            while left > 0:
                at_a, at_b = add_chunks(at_a, at_b, hop, 1)
                left -= hop

    def add_chunks(
        self,
        arguments: Any,
        a: Stream,
        b: Stream,
        acc: cute.Tensor,
        at_a: Int64,
        at_b: Int64,
        hop: Int32,
        count: int,
    ) -> tuple[Int64, Int64]:
        """B's loads all go first: it is the larger, and comes from farther away."""
        chunk, loaded = self.spec.chunk, []
        for _ in range(count):
            loaded.append(load_chunk(b, chunk, at_b))
            at_b += times(hop, b.step)
        for of_b in loaded:
            of_a = load_chunk(a, chunk, at_a)
            at_a += times(hop, a.step)
            for k in range(chunk):
                pairs = product(enumerate(factors(a, of_a, k)), enumerate(factors(b, of_b, k)))
                for (i, x), (j, y) in pairs:
                    self.add_term(arguments, acc[None, j, i], x, y)
        return at_a, at_b

    def add_term(self, arguments: Any, total: cute.Tensor, a: list, b: list) -> None:
        is_float = self.wide.is_float
        total[0] = cute.math.fma(a[0], b[0], total[0]) if is_float else a[0] * b[0] + total[0]

    @cute.jit
    def fold_lanes(self, shared: Product, lane: Int32, own: cute.Pointer, acc: cute.Tensor) -> None:
        """Leave the sums in shared memory, in the first few lanes. The order is always the same."""
        length, half = self.run_length, shared.lanes >> 1
        for run in cutlass.range_constexpr(self.runs):
            vector_at(own + run * self.pitch, length).store(self.run_of(acc, run).load())
        cute.arch.sync_threads()
        while half >= SERIAL_LANES:
            if lane < half:
                other = own + (half << shared.lane_shift) * length
                for run in cutlass.range_constexpr(self.runs):
                    sums = self.run_of(acc, run)
                    sums.store(sums.load() + vector_at(other + run * self.pitch, length).load())
                    vector_at(own + run * self.pitch, length).store(sums.load())
            cute.arch.sync_threads()
            half >>= 1

    @cute.jit
    def share_out(
        self,
        arguments: Any,
        patch: Patch,
        lane: Int32,
        own: cute.Pointer,
        acc: cute.Tensor,
        finish: cutlass.Constexpr[Callable],
    ) -> None:
        """The lanes take turns with their patch's runs: each adds one up, and finishes it."""
        shared, length = arguments.product, self.run_length
        self.fold_lanes(shared, lane, own, acc)
        step = (Int32(1) << shared.lane_shift) * length
        sums = cute.make_rmem_tensor(length, self.wide)
        for run in cutlass.range(lane, self.runs, shared.lanes, unroll=1):
            first = own + (run * self.pitch - lane * step)
            sums.store(vector_at(first, length).load())
            for other in cutlass.range(1, cutlass.min(shared.lanes, SERIAL_LANES), unroll=1):
                sums.store(sums.load() + vector_at(first + other * step, length).load())
            row, column, batch = self.place(patch, run)
            # Adds 0, unseen by the compiler. It would hoist every term's addresses, and spill them.
            finish(arguments, sums, row, column + (run & (shared.lanes >> 16)), batch)

    def run_of(self, acc: cute.Tensor, run: int) -> cute.Tensor:
        return window(acc, run * self.run_length, self.run_length)

    def place(self, patch: Patch, run: Int32 | int) -> tuple[Int32, Int32, Batch]:
        (rows, columns), shift = self.sides, self.runs_per_row.bit_length() - 1
        across = (run & self.runs_per_row - 1) * columns.run
        return patch.rows.at(run >> shift, rows), patch.columns.at(across, columns), patch.batch

    @cute.jit
    def store(
        self, arguments: Any, sums: cute.Tensor, row: Int32, column: Int32, batch: Batch
    ) -> None:
        shape, c, dtype = arguments.product.shape, arguments.epilogue.c, numeric(self.spec.c)
        start = element(dtype, c, 0, 0, batch) + times(row, c.strides.row)
        run = vector_at(start + times(column, c.strides.column), self.run_length)
        values = self.scaled(arguments, sums).to(dtype)
        if (row < shape.rows) & (column < shape.columns):
            run.store(values)

    def scaled(self, arguments: Any, sums: cute.Tensor) -> cute.TensorSSA:
        return finish_values(make_epilogue(self.spec.c, arguments.epilogue), sums)

    def finish(
        self, arguments: Any, sums: cute.Tensor, row: Int32, column: Int32, batch: Batch
    ) -> None:
        epilogue = make_epilogue(self.spec.c, arguments.epilogue, self.spec.fusion)
        finish_run(epilogue, sums, row, column, batch)
