"""One block multiplies one tile of C, or one split of its K range."""

import math

import cutlass
from cutlass import Int32, cute

from ...configs.simt import LANES, SKEW_BYTES, Simt
from ...core.device import KIB, SHARED_MEMORY
from ...core.operand import VECTOR_BYTES
from ...core.problem import ceil_div
from ..block import BlockKernel
from ..common import divide, numeric, vector_at
from ..epilogue import EpilogueParams, finish_run, make_epilogue
from ..interface import GemmSpec
from ..mma.loads import Loads, fetch, fetch_edge, make_both_loads
from ..records import GemmArguments
from ..scheduler import Position, Work
from .tiles import Pair, deposit, load_fragments, skewed_tile

CARRIED_TERMS = 256  # in each block of a long fp32 sum


def add_outer_product(acc: cute.Tensor, fragments: Pair, k: int) -> None:
    """Back and forth, so that each FMA finds one of its factors in the operand reuse cache."""
    (rows, columns), (a, b) = acc.shape, (each[None, k % 2].load() for each in fragments)
    for i in range(rows):
        for j in range(columns)[:: -1 if i % 2 else 1]:
            acc[i, j] = cute.math.fma(a[i], b[j], acc[i, j])


def carry(total: cute.Tensor, acc: cute.Tensor) -> None:
    """Move a block's sums into the totals. What rounding drops stays, to start the next block."""
    for i in range(cute.size(acc)):
        grown = total[i] + acc[i]
        dropped = acc[i] - (grown - total[i])
        total[i], acc[i] = grown, cutlass.select_(cute.math.absf(grown) < math.inf, dropped, 0.0)


class SimtKernel(BlockKernel):
    shared_alignment = 128

    def __init__(self, spec: GemmSpec, capability: tuple[int, int]) -> None:
        super().__init__(spec, capability)
        config = spec.config
        assert isinstance(config, Simt)
        self.config, self.threads = config, config.threads
        self.vector = VECTOR_BYTES // spec.a.size
        self.shared_bytes = config.shared_bytes(spec.a.size)
        room = SHARED_MEMORY[capability]
        resident = config.blocks_per_sm(spec.a.size, room)
        # The rest stays L1 cache, where loads wait on their way to registers.
        carveout = min(100, ceil_div(100 * resident * (self.shared_bytes + KIB), room))
        self.launch_options |= {"min_blocks_per_mp": resident, "preferred_smem_carveout": carveout}

    def compute_tile(
        self,
        arguments: GemmArguments,
        smem: cute.Pointer,
        place: tuple,
        work: Work,
        at: Position,
        origin: list,
    ) -> None:
        spec, config = self.spec, self.config
        (tile_m, tile_n, depth), dtype = config.blk, numeric(spec.a)
        start = cute.recast_ptr(smem, dtype=dtype)
        sA = skewed_tile(start, tile_m, depth)  # (BLK_M, BLK_K)
        sB = skewed_tile(start + tile_m * depth + SKEW_BYTES // spec.a.size, tile_n, depth)
        loads = make_both_loads(spec, arguments, (sA, sB), at, origin, work.first_step)
        row, column = place
        tiles = (cute.domain_offset((row, 0), sA), cute.domain_offset((column, 0), sB))
        acc = cute.make_rmem_tensor(config.patch, dtype)

        self.wait_for_prior_grid()
        self.main_loop(loads, tiles, acc, work)

        epilogue = make_epilogue(spec.c, arguments.epilogue, spec.fusion)
        batch = (at.batch0, at.batch1 + work.split)
        corner = (origin[0] + at.m * tile_m + row, at.n * tile_n + column)
        self.store_sums(epilogue, acc, start, corner, batch)

    def place_of_thread(self) -> tuple[Int32, Int32]:
        """Where this thread's patch starts in the tile.

        A 16-byte load from shared memory takes half the time if lanes 1 or 2 apart share it.
        """
        warp, lane = divide(cute.arch.thread_idx()[0], 32)
        height, width = (sums * lanes for sums, lanes in zip(self.config.patch, LANES, strict=True))
        warp_row, warp_column = divide(warp, self.config.blk[1] // width)
        down, across = (lane & 1) + 2 * (lane >> 4), (lane >> 1) & 7
        return warp_row * height + down * self.vector, warp_column * width + across * self.vector

    @cute.jit
    def main_loop(
        self, loads: tuple[Loads, Loads], tiles: Pair, acc: cute.Tensor, work: Work
    ) -> None:
        """Only the last step can cross the end of K. It goes first, so the loop has no edge."""
        depth, stage_bytes = self.config.blk[2], self.config.stage_bytes(self.spec.a.size)
        fragments = tuple(cute.make_rmem_tensor((n, 2), acc.element_type) for n in acc.shape)
        for operand in loads:
            fetch_edge(operand, work.first_step + work.steps - 1, depth)
        for operand in loads:
            deposit(operand, Int32(0))
            fetch(operand, work.steps > 1, operand.held, 0, 1)
        carries = self.config.carries and self.spec.a.size == 4
        total, turns_per_block = cute.make_fragment_like(acc), CARRIED_TERMS // depth
        for each in (acc, total, *fragments):
            each.fill(0)

        # The barrier opens the loop, and the last product of the turn before hides the first load.
        # With a barrier near the end, the assembler hoists loads towards it until registers spill.
        stage = Int32(0)
        for turn in cutlass.range(work.steps, unroll=1):
            cute.arch.sync_threads()
            for index in cutlass.range_constexpr(depth):
                load_fragments(tiles, index, stage, fragments)
                if cutlass.const_expr(index == 0):
                    for operand in loads:
                        deposit(operand, stage_bytes - stage)
                        fetch(operand, turn + 2 < work.steps, operand.held, 0, 1)
                add_outer_product(acc, fragments, index - 1)
            stage = stage_bytes - stage
            if cutlass.const_expr(carries):
                if (turn + 1) & (turns_per_block - 1) == 0:
                    carry(total, acc)
        add_outer_product(acc, fragments, depth - 1)
        if cutlass.const_expr(carries):
            acc.store(acc.load() + total.load())
        cute.arch.sync_threads()  # the epilogue overwrites the stages

    @cute.jit
    def store_sums(
        self,
        epilogue: EpilogueParams,
        acc: cute.Tensor,
        smem: cute.Pointer,
        corner: tuple[Int32, Int32],
        batch: tuple[Int32, Int32],
    ) -> None:
        """Real loops keep the epilogue's code to one copy. Registers take only constant indices,
        so each thread passes its sums through a column of shared memory of its own.
        """
        vector, threads, (rows, columns) = self.vector, self.config.threads, acc.shape
        own = smem + cute.arch.thread_idx()[0] * vector
        sums = cute.make_rmem_tensor(vector, acc.element_type)
        for group in cutlass.range(0, rows, vector, unroll=1):
            for first in cutlass.range_constexpr(0, rows, vector):
                if group == first:
                    for run in cutlass.range_constexpr(0, vector * columns, vector):
                        for i in cutlass.range_constexpr(vector):
                            sums[i] = acc[first + run // columns, run % columns + i]
                        vector_at(own + run * threads, vector).store(sums.load())
            for run in cutlass.range(0, vector * columns, vector, unroll=1):
                row, column = divide(run, columns)
                sums.store(vector_at(own + run * threads, vector).load())
                row, column = corner[0] + group * LANES[0] + row, corner[1] + column * LANES[1]
                if cutlass.const_expr(self.spec.is_gated):
                    self.finish_gated(epilogue, sums, row, column, batch)
                else:
                    finish_run(epilogue, sums, row, column, batch)

    @cute.jit
    def finish_gated(
        self,
        epilogue: EpilogueParams,
        sums: cute.Tensor,
        row: Int32,
        column: Int32,
        batch: tuple[Int32, Int32],
    ) -> None:
        """The lane with the next columns holds the gate's sums."""
        of_gate = cute.make_fragment_like(sums)
        for i in cutlass.range_constexpr(self.vector):
            of_gate[i] = cute.arch.shuffle_sync_bfly(sums[i], 2)
        if column & self.vector == 0:
            finish_run(epilogue, sums, row, column >> 1, batch, of_gate)
