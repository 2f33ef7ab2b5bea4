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
from ..direct_interface import DirectSpec, Product, Side
from .arithmetic import arithmetic_of
from .patch import Batch, Patch, Stream, factors, load_chunk, locate, make_chunk, open_stream, times
from .start import read_ahead, wait_for_prior_grid

SERIAL_LANES = 8  # whose sums one thread adds by itself


@cute.jit
def _only_if(condition: Any, action: cutlass.Constexpr[Callable[[], None]]) -> None:
    if condition:
        action()


class DirectKernel(Kernel):
    def __init__(self, spec: DirectSpec, capability: tuple[int, int]) -> None:
        super().__init__(spec, capability)
        self.math = arithmetic_of(spec)
        self.record, self.wide = self.math.record, self.math.wide
        self.threads, self.sides = spec.threads, spec.sides
        rows, columns = self.sides
        self.run_length = columns.run * self.math.parts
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
        acc = cute.make_rmem_tensor((self.math.parts, *self.spec.config.blk[1::-1]), self.wide)
        acc.fill(0)  # (part, column, row)
        smem = cutlass.memory.SmemAllocator().allocate(self.shared_bytes, 16)

        if cutlass.const_expr(self.launch_options["use_pdl"]):
            wait_for_prior_grid(shared)
            read_ahead(shared)
        self.main_loop(arguments, patch, split * shared.lanes + lane, acc)

        patch = patch._replace(batch=(patch.batch[0], patch.batch[1] + split))
        own = cute.recast_ptr(smem, dtype=self.wide) + thread * self.run_length
        is_plain = cutlass.Boolean(self.spec.fusion is None) & (shared.is_plain != 0)
        if ~is_plain:
            self.share_out(arguments, patch, lane, own, acc, self.math.finish)
        elif shared.lanes > 1:
            self.share_out(arguments, patch, lane, own, acc, self.store)
        else:
            for run in cutlass.range_constexpr(self.runs):
                self.store(arguments, self.run_of(acc, run), *self.place(patch, run))

    def open_streams(self, shared: Product, patch: Patch, columns: Side) -> tuple[Stream, Stream]:
        spec, shape = self.spec, shared.shape
        of_a, of_b = (None, None) if spec.turing else shared.policies
        return (
            open_stream(spec.a, self.sides[0], shared.a, shape.rows, patch.rows, patch.batch, of_a),
            open_stream(spec.b, columns, shared.b, shape.columns, patch.columns, patch.batch, of_b),
        )

    @cute.jit
    def main_loop(self, arguments: Any, patch: Patch, lane: Int32, acc: cute.Tensor) -> None:
        """Several chunks at a time, to keep the memory bus full."""
        spec, shared, count = self.spec, arguments.product, self.spec.chunks_in_flight
        a, b = self.open_streams(shared, patch, self.sides[1])
        add_chunks = partial(self.add_chunks, arguments, a, b, acc)
        first, hop = lane * spec.chunk, shared.splits.value * shared.lanes * spec.chunk
        at_a, at_b = times(first, a.step), times(first, b.step)
        left = shared.k - first  # it counts down, as counting up could overflow
        while left > (count - 1) * hop:
            add_chunks(at_a, at_b, hop, [True] * count)
            at_a, at_b = at_a + times(count * hop, a.step), at_b + times(count * hop, b.step)
            left -= count * hop
        if cutlass.const_expr(count > 1):
            if left > 0:
                add_chunks(at_a, at_b, hop, [True] + [left > i * hop for i in range(1, count - 1)])

    def add_chunks(
        self,
        arguments: Any,
        a: Stream,
        b: Stream,
        acc: cute.Tensor,
        at_a: Int64,
        at_b: Int64,
        hop: Int32,
        are_inside: list,
    ) -> None:
        """B's loads all go first: it is the larger, and comes from farther away."""
        chunk = self.spec.chunk
        of_a, of_b = ([make_chunk(stream, chunk) for _ in are_inside] for stream in (a, b))
        for stream, at, chunks in ((b, at_b, of_b), (a, at_a, of_a)):
            for is_inside, words in zip(are_inside, chunks, strict=True):
                _only_if(is_inside, partial(load_chunk, stream, at, words))
                at += times(hop, stream.step)

        def multiply(x: cute.Tensor, y: cute.Tensor) -> None:
            for k in range(chunk):
                pairs = product(enumerate(factors(a, x, k)), enumerate(factors(b, y, k)))
                for (i, row), (j, column) in pairs:
                    self.math.add_term(arguments, acc[None, j, i], row, column)

        for is_inside, x, y in zip(are_inside, of_a, of_b, strict=True):
            _only_if(is_inside, partial(multiply, x, y))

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
        values = self.math.scaled(arguments, sums).to(dtype)
        if (row < shape.rows) & (column < shape.columns):
            run.store(values)
