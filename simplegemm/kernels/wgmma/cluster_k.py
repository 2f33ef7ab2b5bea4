"""The kernel for problems with few tiles, such as decoding: a cluster shares one tile's K range.

Each block leaves its partial sums in its own shared memory. Then each adds up a part of the tile
from all of them, in a fixed order, and writes it to C.
"""

from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, cute
from cutlass.cute.nvgpu import cpasync

from ...configs import Sm90
from ...configs.sm90 import SHARED_MEMORY
from ...core.device import KIB
from ..base import Kernel
from ..common import divide, numeric, vector_at
from ..epilogue import EpilogueParams, finish_run, make_epilogue
from ..groups import find_tile
from ..interface import FINISH_COLUMNS, GemmSpec
from ..parameters import AsStruct
from ..records import GemmArguments
from ..scheduler import Position, Work, whole_work
from . import block_scales
from .cluster import add_splits
from .instructions import make_mma, operand_type
from .loads import (
    TmaOperand,
    allocate_swizzled,
    load_steps,
    make_operands,
    partition_all,
    place_tiles,
    prefetch,
    stages_of,
    swizzled_layout,
)
from .mainloop import begin, complete, make_main_loop, multiply
from .pipeline import Pipeline, make_pipeline
from .unaligned_loads import LOADER_THREADS, UnalignedOperand, load_unaligned_steps

PREFETCHED_STEPS = 2  # while the kernel before still runs. More would hold up the real loads.


class ClusterKKernel(Kernel):
    record = GemmArguments

    def __init__(self, spec: GemmSpec, capability: tuple[int, int]) -> None:
        super().__init__(spec, capability)
        config = spec.config
        assert isinstance(config, Sm90) and config.stages
        self.config, self.tile, self.stages = config, config.blk, config.stages
        self.types, self.k_major = (spec.a, spec.b), spec.k_major
        self.consumer_threads = 128 * config.consumers
        self.threads = self.consumer_threads + (LOADER_THREADS if config.unaligned_loads else 32)
        # The percentage of L1 to use as shared memory. Loads without TMA need the rest.
        used = 2 * (self.stages * config.stage_bytes(spec.a, spec.b) + 2 * KIB)
        self.carveout = min(100, 100 * used // SHARED_MEMORY + 1) if config.unaligned_loads else 100
        self.stored = (self.tile[0], self.tile[1] // (1 + spec.is_gated), self.tile[2])
        # The padding spreads a warp's accumulators over all the banks.
        self.pitch = self.tile[1] + (4 if config.is_swapped else 8)

    def shared_layouts(self) -> list[cute.ComposedLayout]:
        sides = zip(self.types, self.tile, self.k_major, (1, 1 + self.spec.is_gated), strict=False)
        return [
            swizzled_layout(operand_type(dtype), (rows, self.tile[2], self.stages), k_major, parts)
            for dtype, rows, k_major, parts in sides
        ]

    @cute.jit
    def __call__(self, arguments: GemmArguments, stream: CUstream) -> None:
        spec, schedule = self.spec, arguments.schedule
        if cutlass.const_expr(self.config.unaligned_loads):
            sides = (self.types, (arguments.a, arguments.b), arguments.operand_shapes)
            operands = tuple(map(UnalignedOperand.of, *sides))
        else:
            operands = make_operands(spec, arguments, self.shared_layouts(), multicasts=False)
        epilogue = make_epilogue(spec.c, arguments.epilogue, spec.fusion).for_launch()
        others = AsStruct((schedule, arguments.ends, arguments.block_scales))
        self.launch(
            self.kernel(operands, epilogue, others),
            arguments.blocks,
            stream,
            cluster_size=schedule.splits.value,
            min_blocks_per_mp=self.config.blocks_per_sm(spec.a, spec.b),
            preferred_smem_carveout=self.carveout,
        )

    @cute.kernel
    def kernel(
        self,
        operands: tuple[TmaOperand | UnalignedOperand, ...],
        epilogue: EpilogueParams,
        others: Any,
    ) -> None:
        spec, config, (schedule, ends, scales) = self.spec, self.config, others
        block = cute.arch.block_idx()[0]
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        is_producer = warp >= 4 * config.consumers
        if cutlass.const_expr(not config.unaligned_loads):
            if is_producer:
                for operand in operands:
                    cpasync.prefetch_descriptor(operand.atom)
        smem = cutlass.memory.SmemAllocator()
        writers = LOADER_THREADS if config.unaligned_loads else 1 + block_scales.writers(spec)
        pipeline = make_pipeline(smem, self.stages, writers, 4 * config.consumers)
        a_layout, b_layout = self.shared_layouts()
        sA = allocate_swizzled(smem, operand_type(spec.a), a_layout)  # (BLK_M, BLK_K, stage)
        sB = allocate_swizzled(smem, operand_type(spec.b), b_layout)  # (BLK_N, BLK_K, stage)
        # The partial sums take the stages' place.
        stage_bytes = config.stage_bytes(spec.a, spec.b)
        smem.allocate(max(16, 4 * self.tile[0] * self.pitch - self.stages * stage_bytes))
        pipeline = pipeline._replace(scales=block_scales.allocate(smem, spec, scales, (8, 8)))
        partials = cute.make_tensor(
            cute.recast_ptr(sA.iterator, dtype=numeric(spec.a.sum_type)),
            cute.make_layout(self.tile[:2], stride=(self.pitch, 1)),
        )
        if cutlass.const_expr(spec.grouped_axis):  # the kernel before may write the ends
            self.wait_for_prior_grid()
        work = whole_work(schedule, block)
        work, at, origin = find_tile(spec.grouped_axis, ends, schedule, work, self.stored)
        if not spec.grouped_axis or work.steps > 0:
            self.compute_tile(
                pipeline,
                operands,
                (sA, sB),
                partials,
                epilogue,
                work,
                at,
                origin,
                schedule.splits.value,
                is_producer,
            )

    @cute.jit
    def compute_tile(
        self,
        pipeline: Pipeline,
        operands: tuple,
        stages: tuple[cute.Tensor, cute.Tensor],
        partials: cute.Tensor,
        epilogue: EpilogueParams,
        work: Work,
        at: Position,
        origin: list,
        splits: Int32,
        is_producer: cutlass.Boolean,
    ) -> None:
        axis, tile = self.spec.grouped_axis, self.stored
        start = (origin[0] + at.m * tile[0], at.n * tile[1])
        tops = place_tiles(axis, start, tile, epilogue.shape, (8, 8))
        cute.arch.sync_threads()

        if is_producer:
            if cutlass.const_expr(self.config.unaligned_loads):
                self.wait_for_prior_grid()
                load_unaligned_steps(pipeline, operands, stages, tuple(tops), at[2:], work)
            else:
                halved = stages_of(*stages, self.spec.is_gated)
                loads = self.as_wgmma_sees(
                    partition_all(axis, operands, halved, tops, origin, at[2:])
                )
                prefetch(loads, work.first_step, cutlass.min(work.steps, PREFETCHED_STEPS))
                self.wait_for_prior_grid()
                scales = block_scales.copies_for(pipeline.scales, tops, at[2:])
                load_steps(pipeline, loads, Int32(0), work.first_step, work.steps, scales=scales)
        else:
            self.wait_for_prior_grid()
            self.consume(pipeline, stages, partials, work.steps)

        cute.arch.sync_threads()  # racecheck sees no barrier in the next two, without a cluster
        cute.arch.cluster_arrive()
        cute.arch.cluster_wait()
        own = cute.domain_offset((start[0] - tops[0], start[1] - tops[1]), partials)
        self.reduce(epilogue, own, start, at[2:], work.split, splits)
        cute.arch.cluster_arrive_relaxed()  # no block may exit while another reads its sums
        cute.arch.cluster_wait()

    def as_wgmma_sees(self, a_and_b: tuple) -> tuple:
        """A swapped tile computes C.T, so B is wgmma's first operand."""
        return a_and_b[::-1] if self.config.is_swapped else a_and_b

    def consume(
        self, pipeline: Pipeline, stages: tuple, partials: cute.Tensor, steps: Int32
    ) -> None:
        """Multiply this block's part of K, and leave the sums in `partials`."""
        spec, groups, (rows, columns, _) = self.spec, self.config.consumers, self.config.mma_tile
        group = cute.arch.make_warp_uniform(cute.arch.warp_idx()) >> 2
        mma = make_mma(self.as_wgmma_sees(self.types), columns, self.as_wgmma_sees(self.k_major))
        loop = make_main_loop(pipeline, mma, *self.as_wgmma_sees(stages), group, groups)
        begin(loop, spec)
        multiply(loop, spec, Int32(0), Int32(0), steps)
        complete(loop, spec, steps)
        # The sums overwrite the stages, so every warp must be done with those.
        cute.arch.barrier(barrier_id=1, number_of_threads=self.consumer_threads)
        layout = cute.select(partials.layout, list(self.as_wgmma_sees((0, 1))))
        tile = cute.make_tensor(partials.iterator, layout)
        own_rows = cute.local_tile(tile, (rows // groups, columns), (group, 0))
        thread = cute.arch.thread_idx()[0] & 127
        cute.autovec_copy(loop.acc, mma.get_slice(thread).partition_C(own_rows))

    @cute.jit
    def reduce(
        self,
        epilogue: EpilogueParams,
        partials: cute.Tensor,
        start: tuple[Int32, Int32],
        batch: tuple[Int32, Int32],
        rank: Int32,
        splits: Int32,
    ) -> None:
        (top, left), runs_per_row = start, self.stored[1] // FINISH_COLUMNS
        runs = cutlass.min(self.tile[0], epilogue.shape.rows - top) * runs_per_row
        first = rank * self.threads + cute.arch.thread_idx()[0]
        for run in cutlass.range(first, runs, splits * self.threads, unroll=1):
            row, column = divide(run, runs_per_row)
            column *= FINISH_COLUMNS
            # A tile that was pulled back holds no sums past C's edge.
            inside = cutlass.min(column, (epilogue.shape.columns - 1 - left) & -FINISH_COLUMNS)
            own = partials.iterator + row * self.pitch + inside
            halves = range(0, self.tile[1], self.stored[1])  # the second is the gate's
            sums = add_splits([vector_at(own + x, FINISH_COLUMNS) for x in halves], splits)
            finish_run(epilogue, sums[0], top + row, left + column, batch, sums[-1])
