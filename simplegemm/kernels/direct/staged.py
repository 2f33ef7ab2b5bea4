"""The direct kernel through shared memory, for patches that share too many loads to leave to L1.

A block's tile is an argument: so many matrices, so many patches down and across each, and so many
lanes along K. A stage has one line for each term, which holds the tile's rows of A and then of B.
"""

from functools import partial
from itertools import product
from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, Int64, cute

from ...configs.direct import STAGED_THREADS, WARP
from ...core.dtypes import DType
from ...core.operand import VECTOR_BYTES
from ..base import Kernel
from ..common import divide, element, numeric, pointer, vector_at, window
from ..direct_interface import DirectSpec, Product, run_of
from ..mma.fragments import mma_sync
from ..records import View
from .arithmetic import arithmetic_of
from .patch import Batch, times
from .start import wait_for_prior_grid
from .walk import BATCH, Cursor, Spot, copy_tile, in_shared, open_cursor, visit_tile

CARVEOUT = 72  # percent. Copies wait in L1 on their way, so some of it must stay.


class Tile(NamedTuple):
    """A block's part of C."""

    batch: Batch
    row: Int32
    column: Int32
    sizes: tuple[Int32, Int32, Int32]  # its matrices, rows and columns that exist
    split: Int32


class Seat(NamedTuple):
    """A thread's part of the tile. Rows and columns come in runs, and these are their starts."""

    lane: Int32
    matrix: Int32
    rows: list[Int32]
    loaded_columns: list[Int32]
    summed_columns: list[Int32]
    first_term: Int32
    term_gap: Int32


class StagedKernel(Kernel):
    threads = STAGED_THREADS

    def __init__(self, spec: DirectSpec, capability: tuple[int, int]) -> None:
        super().__init__(spec, capability)
        self.math = arithmetic_of(spec)
        self.record, self.wide, self.size = self.math.record, self.math.wide, spec.staged_size
        self.runs = [min(VECTOR_BYTES // self.size, count) for count in self.loaded()]
        resident = spec.blocks_per_sm
        self.launch_options |= {"min_blocks_per_mp": resident, "preferred_smem_carveout": CARVEOUT}

    def loaded(self) -> tuple[int, int]:
        """The rows of A and of B that a thread loads."""
        return self.spec.config.blk[:2]

    @cute.jit
    def __call__(self, arguments: Any, stream: Any) -> None:
        size = arguments.product.staging[0].shared_bytes
        self.launch(self.kernel(arguments), arguments.blocks, stream, smem=size)

    @cute.kernel
    def kernel(self, arguments: tuple) -> None:
        tile, seat = self.locate(arguments.product), self.seat(arguments.product)
        shape = (self.math.parts, len(seat.summed_columns) * self.runs[1], self.loaded()[0])
        acc = cute.make_rmem_tensor(shape, self.wide)
        acc.fill(0)  # (part, column, row)
        smem = Int32(cute.arch.get_dyn_smem(cutlass.Int8, VECTOR_BYTES).toint())

        if cutlass.const_expr(self.launch_options["use_pdl"]):
            wait_for_prior_grid(arguments.product)
        self.main_loop(arguments, tile, seat, smem, acc)
        self.deposit(arguments.product, seat, smem, acc)
        self.store_tile(arguments, tile, smem)

    def locate(self, shared: Product) -> Tile:
        (m, n, _), (staging,) = self.spec.config.blk, shared.staging
        index, split = divide(cute.arch.block_idx()[0], shared.splits)
        index, across = divide(index, shared.across.groups)
        index, down = divide(index, shared.down.groups)
        batch1, group = divide(index, shared.batch0)
        steps = (
            staging.matrices.value,
            shared.down.members.value * m,
            shared.across.members.value * n,
        )
        first = [x * step for x, step in zip((group, down, across), steps, strict=True)]
        ends = (shared.shape.batch0, shared.shape.rows, shared.shape.columns)
        sizes = (
            cutlass.min(step, end - x) for x, step, end in zip(first, steps, ends, strict=True)
        )
        return Tile((first[0], batch1), first[1], first[2], tuple(sizes), split)

    def seat(self, shared: Product) -> Seat:
        """Neighbouring threads get neighbouring runs, which lie in different banks."""
        lane, matrix, down, across = _patch_of(shared, cute.arch.thread_idx()[0])
        rows, columns = (
            [(i * axis.members.value + member) * run for i in range(count // run)]
            for axis, member, count, run in zip(
                (shared.down, shared.across), (down, across), self.loaded(), self.runs, strict=True
            )
        )
        return Seat(lane, matrix, rows, columns, columns, lane, shared.lanes)

    @cute.jit
    def main_loop(
        self, arguments: Any, tile: Tile, seat: Seat, smem: Int32, acc: cute.Tensor
    ) -> None:
        """One stage fills while the other is multiplied. Splits take turns with the steps."""
        spec, shared = self.spec, arguments.product
        staging, hop = shared.staging[0], shared.lanes * spec.config.blk[2]
        first = tile.split * staging.depth
        a = open_cursor(staging.a, _start(spec.a, shared.a, tile.row, first, tile.batch), smem)
        b = _start(spec.b, shared.b, tile.column, first, tile.batch)
        b = open_cursor(staging.b, b, smem + staging.b_offset)
        at_a, at_b, stage = a.address, b.address, Int32(0)
        left, filled = shared.k - first, Int32(0)  # terms
        while (left > 0) | (filled > 0):
            cute.arch.cp_async_wait_group(0)
            cute.arch.sync_threads()
            filling = cutlass.min(left, staging.depth)
            if filling > 0:
                cursors = (
                    Cursor(at_a, a.shared + stage, a.place),
                    Cursor(at_b, b.shared + stage, b.place),
                )
                self.fill(shared, tile, cursors, smem + stage, filling)
            at_a, at_b = at_a + staging.leaps[0], at_b + staging.leaps[1]
            left, stage = left - shared.splits.value * staging.depth, staging.stage_bytes - stage
            line = smem + stage
            if seat.lane < shared.lanes:
                while filled > 0:
                    self.multiply(arguments, seat, line, acc)
                    line, filled = line + hop * staging.pitch, filled - hop
            filled = filling

    @cute.jit
    def fill(self, shared: Product, tile: Tile, cursors: tuple, stage: Int32, terms: Int32) -> None:
        """Rows past the edge keep what the stage held: they reach only sums that are dropped."""
        staging, (matrices, rows, columns) = shared.staging[0], tile.sizes
        copy_tile(
            self.spec.b, staging.b, cursors[1], (matrices, columns, terms), shared.policies[1]
        )
        copy_tile(self.spec.a, staging.a, cursors[0], (matrices, rows, terms), shared.policies[0])
        cute.arch.cp_async_commit_group()
        own = terms * staging.pitch + cute.arch.thread_idx()[0] * VECTOR_BYTES
        for at in cutlass.range(own, staging.stage_bytes, self.threads * VECTOR_BYTES, unroll=1):
            in_shared(Int32, stage + at, 4).store(cute.full(4, 0, Int32))  # terms past K's end

    def load_term(self, shared: Product, seat: Seat, line: Int32, index: int) -> list[list[list]]:
        """For A and for B, the parts of each of the thread's rows."""
        (staging,), parts, found = shared.staging, self.math.parts, []
        for walk, offset, starts, run in zip(
            (staging.a, staging.b),
            (0, staging.b_offset),
            (seat.rows, seat.loaded_columns),
            self.runs,
            strict=True,
        ):
            own = seat.first_term * staging.pitch + seat.matrix * walk.matrices.shared_step + offset
            term = line + index * seat.term_gap * staging.pitch
            runs = [
                in_shared(self.wide, term + (own + x * self.size), run * parts).load()
                for x in starts
            ]
            found.append(
                [[x[i * parts + p] for p in range(parts)] for x in runs for i in range(run)]
            )
        return found

    def multiply(self, arguments: Any, seat: Seat, line: Int32, acc: cute.Tensor) -> None:
        """Back and forth, so that each FMA finds one of its factors in the operand reuse cache."""
        for index in range(self.spec.config.blk[2]):
            a, b = self.load_term(arguments.product, seat, line, index)
            for i, x in enumerate(a):
                for j in range(len(b))[:: -1 if i % 2 else 1]:
                    self.math.add_term(arguments, acc[None, j, i], x, b[j])

    @cute.jit
    def deposit(self, shared: Product, seat: Seat, smem: Int32, acc: cute.Tensor) -> None:
        """The sums overwrite the stages, as a tile of C for each lane."""
        staging, length = shared.staging[0], self.runs[1] * self.math.parts
        own = smem + seat.lane * staging.lane_bytes + seat.matrix * staging.c.matrices.shared_step
        cute.arch.sync_threads()
        if seat.lane < shared.lanes:
            for i in cutlass.range_constexpr(acc.shape[2]):
                row = own + (seat.rows[i // self.runs[0]] + i % self.runs[0]) * staging.sums_pitch
                for j in cutlass.range_constexpr(len(seat.summed_columns)):
                    sums = window(acc, (i * len(seat.summed_columns) + j) * length, length).load()
                    in_shared(self.wide, row + seat.summed_columns[j] * self.size, length).store(
                        sums
                    )
        cute.arch.sync_threads()

    @cute.jit
    def store_tile(self, arguments: Any, tile: Tile, smem: Int32) -> None:
        shared, batch = arguments.product, (tile.batch[0], tile.batch[1] + tile.split)
        start = _start(self.spec.c, arguments.epilogue.c, tile.row, tile.column, batch)
        walk, run = shared.staging[0].c, run_of(self.spec.a)
        visit = partial(visit_tile, walk, open_cursor(walk, start, smem), tile.sizes)
        is_plain = cutlass.Boolean(self.spec.fusion is None) & (shared.is_plain != 0)
        if is_plain & cutlass.Boolean(run > 1) & (walk.run_shift != 0):
            visit(partial(self.store, arguments, run), BATCH)
        elif is_plain & (shared.lanes == 1):
            visit(partial(self.store, arguments, 1), BATCH)
        else:
            visit(partial(self.finish, arguments, tile._replace(batch=batch)), 1)

    @cute.jit
    def store(self, arguments: Any, run: cutlass.Constexpr[int], spots: list[Spot]) -> None:
        dtype, parts = numeric(self.spec.c), self.math.parts * run
        sums = cute.make_rmem_tensor((parts, len(spots)), self.wide)
        for i in cutlass.range_constexpr(len(spots)):
            source = in_shared(self.wide, spots[i].shared, parts)
            if spots[i].is_inside:
                sums[None, i].store(source.load())
        for i in cutlass.range_constexpr(len(spots)):
            target = vector_at(pointer(dtype, spots[i].address), parts)
            values = self.math.scaled(arguments, sums[None, i]).to(dtype)
            if spots[i].is_inside:
                target.store(values)

    @cute.jit
    def finish(self, arguments: Any, tile: Tile, spots: list[Spot]) -> None:
        shared, parts, (matrix, row, column) = arguments.product, self.math.parts, spots[0].place
        sums, dtype = cute.make_rmem_tensor(parts, self.wide), numeric(self.spec.c)
        sums.store(in_shared(self.wide, spots[0].shared, parts).load())
        for lane in cutlass.range(1, shared.lanes, unroll=2):
            other = spots[0].shared + lane * shared.staging[0].lane_bytes
            sums.store(sums.load() + in_shared(self.wide, other, parts).load())
        if cutlass.Boolean(self.spec.fusion is None) & (shared.is_plain != 0):
            values = self.math.scaled(arguments, sums).to(dtype)
            vector_at(pointer(dtype, spots[0].address), parts).store(values)
        else:
            batch = (tile.batch[0] + matrix, tile.batch[1])
            self.math.finish(arguments, sums, tile.row + row, tile.column + column, batch)


class StagedMmaKernel(StagedKernel):
    """A warp has one patch, and multiplies fp64, or TF32, which holds fp16 and bf16 exactly.

    mma.sync does not mind which rows and terms a thread holds, as long as all agree. So each loads
    runs of neighbouring rows.
    """

    def loaded(self) -> tuple[int, int]:
        return self.spec.config.blk[0] // 8, self.spec.config.blk[1] // 8

    def seat(self, shared: Product) -> Seat:
        warp, member = divide(cute.arch.thread_idx()[0], WARP)
        lane, matrix, down, across = _patch_of(shared, cute.arch.make_warp_uniform(warp))
        (m, n, k), (group, pair) = self.spec.config.blk, divide(member, 4)

        def starts(first: Int32, size: int, run: int, members: list[Int32]) -> list[Int32]:
            return [first + top + x * run for top in range(0, size, 8 * run) for x in members]

        rows = starts(down * m, m, self.runs[0], [group])
        columns = partial(starts, across * n, n, self.runs[1])
        summed = columns([2 * pair, 2 * pair + 1])
        return Seat(lane, matrix, rows, columns([group]), summed, lane * k + 2 * pair, Int32(1))

    def multiply(self, arguments: Any, seat: Seat, line: Int32, acc: cute.Tensor) -> None:
        types = "f64.f64.f64.f64" if self.wide.width == 64 else "f32.tf32.tf32.f32"
        a, b = zip(*(self.load_term(arguments.product, seat, line, k) for k in (0, 1)), strict=True)
        run = self.runs[1]
        for top in range(0, len(a[0]), 2):
            rows = (top, top + 1)
            factors = [self.math.products(arguments, a[k][i]) for k in (0, 1) for i in rows]
            for alike, j in product(zip(*factors, strict=True), range(len(b[0]))):
                (part, _, of_b), left = alike[0], j // run * 2 * run + j % run
                places = [(part, column, i) for i in rows for column in (left, left + run)]
                sums = mma_sync(
                    f"mma.sync.aligned.m16n8k8.row.col.{types}",
                    [self.as_multiplied(x) for _, x, _ in alike],
                    [self.as_multiplied(b[k][j][of_b]) for k in (0, 1)],
                    [acc[place] for place in places],
                )
                for place, value in zip(places, sums, strict=True):
                    acc[place] = value

    def as_multiplied(self, x: cutlass.Numeric) -> cutlass.Numeric:
        """The tensor core would cut fp32 short to make TF32, so round it to nearest first."""
        if self.wide.width == 64:
            return x
        return x.bitcast(Int32) if self.spec.a.size < 4 else Int32(cute.arch.cvt_f32_tf32(x))


def _start(dtype: DType, view: View, row: Int32, column: Int32, batch: Batch) -> Int64:
    within = times(row, view.strides.row) + times(column, view.strides.column)
    return (element(numeric(dtype), view, 0, 0, batch) + within).toint()


def _patch_of(shared: Product, index: Int32) -> tuple[Int32, Int32, Int32, Int32]:
    """Its lane, its matrix, and its place down and across. Spare ones get a lane past the last."""
    index, across = divide(index, shared.across.members)
    index, down = divide(index, shared.down.members)
    return *divide(index, shared.staging[0].matrices), down, across
