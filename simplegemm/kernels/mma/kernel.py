"""One block multiplies one tile of C, or one split of its K range."""

from functools import partial

import cutlass
from cutlass import Boolean, Int32, cute

from ...configs.mma import MmaConfig
from ..block import BlockKernel
from ..common import divide, numeric
from ..epilogue import make_epilogue
from ..interface import GemmSpec
from ..records import GemmArguments
from ..scheduler import Position, Work
from .block_scales import Scales, make_scales, multiply_stage
from .fragments import Fragments, load_slice, make_fragments, multiply_slice, partial_sums
from .loads import Loads, deposit, fetch, fetch_edge, in_stage, make_both_loads, swizzled_tile
from .store import store_sums


class MmaKernel(BlockKernel):
    shared_alignment = 1024
    store_sums = staticmethod(store_sums)

    def __init__(self, spec: GemmSpec, capability: tuple[int, int]) -> None:
        super().__init__(spec, capability)
        config = spec.config
        assert isinstance(config, MmaConfig) and config.stages and config.warps
        self.config, self.stages, self.warps = config, config.stages, config.warps
        self.atom = config.atom(spec.a, spec.precision, capability)
        self.slices = config.blk[2] // self.atom.slice_depth
        self.shared_bytes = config.shared_bytes(self.atom)
        self.threads = config.threads
        self.launch_options |= {"min_blocks_per_mp": 1, "preferred_smem_carveout": 100}

    def place_of_thread(self) -> tuple[Int32, ...]:
        warp, lane = divide(cute.arch.thread_idx()[0], 32)
        warp = cute.arch.make_warp_uniform(warp)
        return warp, *divide(warp, self.warps[1]), lane

    def compute_tile(
        self,
        arguments: GemmArguments,
        smem: cute.Pointer,
        place: tuple,
        work: Work,
        at: Position,
        origin: list,
    ) -> None:
        spec, config, atom, k_major = self.spec, self.config, self.atom, self.spec.k_major
        (tile_m, tile_n, _), (warp_m, warp_n) = config.blk, config.warp_tile
        warp, warp_row, warp_column, lane = place

        a_start = cute.recast_ptr(smem, dtype=numeric(spec.a))
        sA = swizzled_tile(config, atom, a_start, tile_m, k_major[0])  # (BLK_M, BLK_K)
        b_start = cute.recast_ptr(a_start + cute.size(sA), dtype=numeric(spec.b))
        sB = swizzled_tile(config, atom, b_start, tile_n, k_major[1])  # (BLK_N, BLK_K)
        loads = make_both_loads(spec, arguments, (sA, sB), at, origin, work.first_step)
        fragments = (
            make_fragments(atom, spec.a, sA, warp_m, 32 * warp_row + lane, k_major[0], is_a=True),
            make_fragments(
                atom, spec.b, sB, warp_n, 32 * warp_column + lane, k_major[1], is_a=False
            ),
        )
        acc = cute.make_rmem_tensor((2, warp_m // 8, warp_n // 8), numeric(spec.a.sum_type))

        def find_corner() -> tuple[Int32, Int32]:
            top, left = at.m * tile_m + warp_row * warp_m, at.n * tile_n + warp_column * warp_n
            return origin[0] + top, left >> 1 if spec.is_gated else left

        sources = arguments.block_scales
        scales = make_scales(spec, sources, find_corner(), at[2:]) if sources else None
        self.wait_for_prior_grid()
        self.main_loop(loads, fragments, acc, work, scales)

        epilogue, corner = make_epilogue(spec.c, arguments.epilogue, spec.fusion), find_corner()
        batch, scratch = (at.batch0, at.batch1 + work.split), smem + warp * config.strip_bytes(atom)
        self.store_sums(epilogue, acc, scratch, corner, batch, spec.is_gated and spec.gate_run)

    @cute.jit
    def main_loop(
        self,
        loads: tuple[Loads, Loads],
        fragments: tuple[Fragments, Fragments],
        acc: cute.Tensor,
        work: Work,
        scales: Scales | None,
    ) -> None:
        """The loads run `stages - 1` turns ahead of ldmatrix, and that one slice ahead of mma."""
        atom, stages, slices = self.atom, self.stages, self.slices
        stage_bytes = self.config.stage_bytes(atom)
        last_stage = (stages - 1) * stage_bytes
        # Only the last step can cross the end of K. It goes first, so the loop has no edge.
        for operand in loads:
            fetch_edge(operand, work.first_step + work.steps - 1, self.config.blk[2])
        for turn in cutlass.range_constexpr(1, stages - 1):
            self.start_copies(loads, turn < work.steps, turn * stage_bytes, 0, 1)
            cute.arch.cp_async_commit_group()
        self.pass_through_registers(loads, work.steps > 1, 0)
        cute.arch.sync_threads()

        acc.fill(0)
        for operand in fragments:
            operand.words[-1].fill(0)  # the first turn has no earlier slice to multiply
        reading, writing = Int32(0), Int32(last_stage)
        for turn in cutlass.range(work.steps, unroll=1):
            if cutlass.const_expr(scales is None):
                with partial_sums(atom, acc) as sums:
                    for index in cutlass.range_constexpr(slices):
                        load_slice(fragments, reading, index)
                        wanted = turn + stages - 1 < work.steps
                        self.start_copies(loads, wanted, writing, index, slices)
                        multiply_slice(atom, fragments, index - 1, sums)
            else:
                step = work.first_step + Int32(cutlass.select_(turn == 0, work.steps, turn)) - 1
                copy = partial(self.start_copies, loads, turn + stages - 1 < work.steps, writing)
                multiply_stage(atom, fragments, scales, acc, reading, step, slices, copy)
            if cutlass.const_expr(self.config.COPIES_ASYNC):
                cute.arch.cp_async_commit_group()
                cute.arch.cp_async_wait_group(stages - 2)
            else:
                self.pass_through_registers(loads, turn + 2 < work.steps, writing)
            cute.arch.sync_threads()  # the next stage is full, and this one is free
            writing = reading
            reading = cutlass.select_(reading == last_stage, Int32(0), reading + stage_bytes)
        if cutlass.const_expr(scales is None):
            with partial_sums(atom, acc) as sums:
                multiply_slice(atom, fragments, -1, sums)

        if cutlass.const_expr(self.config.COPIES_ASYNC):  # the epilogue overwrites the stages
            cute.arch.cp_async_wait_group(0)
            cute.arch.sync_threads()

    def start_copies(
        self, loads: tuple[Loads, Loads], wanted: Boolean, stage: Int32, part: int, of: int
    ) -> None:
        if self.config.COPIES_ASYNC:
            for operand in loads:
                fetch(operand, wanted, in_stage(operand.shared, stage), part, of)

    def pass_through_registers(
        self, loads: tuple[Loads, Loads], wants_more: Boolean, stage: Int32
    ) -> None:
        """Refill them before the barrier: after it, the compiler would put the loads off."""
        for operand in loads:
            deposit(operand, stage)
            if not self.config.COPIES_ASYNC:
                fetch(operand, wants_more, operand.held, 0, 1)
