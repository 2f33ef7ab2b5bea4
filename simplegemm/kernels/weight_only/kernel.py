"""One block multiplies a tile of tokens by a tile of a quantized weight, over one split of K.

The codes go through shared memory as they are stored. Each warp widens its own strips of 16 rows,
straight into the registers that the tensor cores read.
"""

from functools import partial

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, Uint8, cute
from cutlass.cute.nvgpu import warpgroup

from ...configs.weight_only import SUMS_PADDING, TMA_ALIGNMENT
from ...core.packing import K_STEP, STRIP_ROWS
from ...core.problem import VECTOR_BYTES
from ..base import Kernel
from ..common import aligned_matrices, ceil_div, divide, matrix_of, numeric, vector_at, window
from ..epilogue import finish_run, make_epilogue
from ..groups import find_tile
from ..interface import FINISH_COLUMNS
from ..records import Shape
from ..scheduler import Work, whole_work
from ..wgmma import loads as tma
from ..wgmma.cluster_k import add_splits
from ..wgmma.pipeline import Pipeline, make_pipeline
from .interface import WeightOnlyArguments, WeightOnlySpec
from .loads import AsyncCopyRing, Tiles, TmaRing
from .multiply import PART_SLICES, with_mma, with_wgmma
from .widen import Widener

PARTS = K_STEP // (16 * PART_SLICES)
EVICT_NORMAL = 0x1000000000000000


class WeightOnlyKernel(Kernel):
    record = WeightOnlyArguments

    def __init__(self, spec: WeightOnlySpec, capability: tuple[int, int]) -> None:
        super().__init__(spec, capability)
        config, packing = spec.config, spec.packing
        assert config.warps and config.stages
        self.config, self.warps, self.threads = config, config.warps, 32 * config.warps
        self.weights, self.pitch = spec.weights, config.blk[1] + SUMS_PADDING
        self.tokens, self.rows = config.blk[0], config.blk[1] // spec.weights
        self.strips = self.rows // STRIP_ROWS // self.warps  # of each weight, for one warp
        self.groups = packing.groups_per_step
        self.widener = Widener(packing, spec.a)
        self.multiply = with_wgmma if config.uses_wgmma else with_mma
        # Of a weight's arrays. TMA's tiles have 256 elements a side at most, so the words are long.
        self.types = [Int64, numeric(packing.scales), Uint8][: 2 + packing.has_zeros]
        self.step_words = STRIP_ROWS * K_STEP * packing.bits // 64
        self.launch_options["preferred_smem_carveout"] = 100
        self.launch_options["min_blocks_per_mp"] = config.blocks_by_registers

    def shared_layouts(self) -> list:
        """(rows, columns, stage): A's, and then each weight's codes, scales and zero points."""
        stages = self.config.stages
        a = tma.swizzled_layout(numeric(self.spec.a), (self.tokens, K_STEP, stages), True)
        strips = (self.rows // STRIP_ROWS, self.step_words, stages)
        codes = cute.make_ordered_layout(strips, (1, 0, 2))
        pitch = max(self.rows * self.groups, TMA_ALIGNMENT)
        groups = cute.make_layout((self.rows, self.groups, stages), stride=(1, self.rows, pitch))
        return [a, *[codes, groups, groups][: len(self.types)] * self.weights]

    @cute.jit
    def __call__(self, arguments: WeightOnlyArguments, stream: CUstream) -> None:
        options = {}
        if cutlass.const_expr(self.config.tma):
            options = {"cluster": (arguments.cluster_splits, 1, 1)}
        kernel = self.kernel(self.sources(arguments), arguments)
        self.launch(kernel, arguments.blocks, stream, **options)

    def sources(self, arguments: WeightOnlyArguments) -> list:
        """In the order of `shared_layouts`."""
        shape, steps = arguments.epilogue.shape, arguments.schedule.steps
        strips, a_shape = ceil_div(shape.columns, STRIP_ROWS), shape._replace(columns=arguments.k)
        codes = Shape(strips, steps * self.step_words, arguments.experts, 1)
        groups = Shape(strips * STRIP_ROWS, steps * self.groups, arguments.experts, 1)
        arrays = [(numeric(self.spec.a), arguments.a, a_shape, True)]
        for weight in arguments.weights:
            shapes, row_major = (codes, groups, groups), (True, False, False)
            arrays += zip(self.types, weight, shapes, row_major, strict=False)
        matrices = [aligned_matrices(*each) for each in arrays]
        if not self.config.tma:
            return matrices
        policies = [Int64(EVICT_NORMAL)] + [arguments.policy] * (len(arrays) - 1)
        views = (view for _, view, _, _ in arrays)
        return list(map(tma.make_operand, matrices, views, self.shared_layouts(), policies))

    @cute.kernel
    def kernel(self, sources: list, arguments: WeightOnlyArguments) -> None:
        axis, schedule = self.spec.grouped_axis, arguments.schedule
        barriers, stages = self.allocate()
        if cutlass.const_expr(axis):  # the kernel before may write the ends
            self.wait_for_prior_grid()
        work, tile = (
            whole_work(schedule, cute.arch.block_idx()[0]),
            (self.tokens, self.rows, K_STEP),
        )
        work, at, origin = find_tile(axis, arguments.ends, schedule, work, tile)
        if not axis or work.steps > 0:
            corner = (origin[0] + at.m * self.tokens, at.n * self.rows)
            ring = self.make_ring(arguments, sources, barriers, stages, corner, at[2:], work)
            cute.arch.sync_threads()
            self.wait_for_prior_grid()

            acc = cute.make_rmem_tensor((4, self.tokens // 8, self.weights * self.strips), Float32)
            acc.fill(0)
            for step in cutlass.range(self.config.steps_ahead, unroll=1):
                ring.fill(step, self.warps)
            for step in cutlass.range(work.steps, unroll=1):
                self.multiply_step(ring, stages, step, acc)
            cute.arch.sync_threads()  # the sums take the stages' place
            self.finish(arguments, self.share_sums(acc, stages[0]), corner, at[2:], work.split)

    def allocate(self) -> tuple[Pipeline | None, list[cute.Tensor]]:
        config, (a_layout, *layouts) = self.config, self.shared_layouts()
        smem = cutlass.memory.SmemAllocator()
        barriers = make_pipeline(smem, config.stages, 1, self.warps) if config.tma else None
        stages = [tma.allocate_swizzled(smem, numeric(self.spec.a), a_layout)]
        for dtype, layout in zip(self.types * self.weights, layouts, strict=True):
            stages.append(smem.allocate_tensor(dtype, layout, byte_alignment=TMA_ALIGNMENT))
        in_stages = config.stages * config.stage_bytes(self.spec.packing, self.weights)
        smem.allocate(max(VECTOR_BYTES, config.sums_bytes - in_stages))
        return barriers, stages

    def make_ring(
        self,
        arguments: WeightOnlyArguments,
        sources: list,
        barriers: Pipeline | None,
        stages: list,
        corner: tuple[Int32, Int32],
        batch: tuple[Int32, Int32],
        work: Work,
    ) -> TmaRing | AsyncCopyRing:
        (token, row), steps = corner, arguments.expert_steps
        if self.spec.grouped_axis:  # C is seen with each group ending at its edge, but A is not
            token += batch[0] - arguments.epilogue.shape.rows
        tops = [token, *[row // STRIP_ROWS, row, row][: len(self.types)] * self.weights]
        batches = [batch] + [(batch[0] * steps[0] + batch[1] * steps[1], 0)] * (len(tops) - 1)
        if self.config.tma:
            loads = tuple(
                map(partial(tma.partition_loads, first_k=0), sources, stages, tops, batches)
            )
            ring = TmaRing(barriers, loads, work.first_step, work.steps)
            ring.prefetch()
            return ring
        matrices = (matrix_of(each, None, at) for each, at in zip(sources, batches, strict=True))
        return AsyncCopyRing(tuple(map(Tiles, matrices, stages, tops)), work.first_step, work.steps)

    def multiply_step(
        self, ring: TmaRing | AsyncCopyRing, stages: list, step: Int32, acc: cute.Tensor
    ) -> None:
        stage, (sA, *arrays), count = ring.acquire(step, self.warps), stages, len(self.types)
        strips = [
            self.read_strip(arrays[first : first + count], stage, strip)
            for first in range(0, len(arrays), count)
            for strip in range(self.strips)
        ]
        for part in range(PARTS):
            slices, group = range(PART_SLICES * part, PART_SLICES * (part + 1)), part * self.groups
            weights = [
                [self.widener.fragment(words, k, groups[group // PARTS]) for k in slices]
                for words, groups in strips
            ]
            self.multiply(self.spec.a, weights, sA, stage, part, acc)
        # One wgmma in flight at the loop's end makes ptxas serialize them all.
        if self.config.uses_wgmma:
            warpgroup.wait_group(0)
        ring.release(step)

    def read_strip(self, arrays: list, stage: Int32, index: int) -> tuple[cute.Tensor, list]:
        """This lane's words of one of the warp's strips, and its two rows' groups."""
        warp, lane = divide(cute.arch.thread_idx()[0], 32)
        strip = warp * self.strips + index
        first = cute.recast_ptr(arrays[0][strip, None, stage].iterator, dtype=Int32) + 4 * lane
        words = cute.make_rmem_tensor(self.step_words // 16, Int32)
        for i in range(0, cute.size(words), 4):
            window(words, i, 4).store(vector_at(first + 32 * i, 4).load())
        row = STRIP_ROWS * strip + 2 * (lane >> 2)
        places = (
            [x[None, g, stage].iterator + row for x in arrays[1:]] for g in range(self.groups)
        )
        return words, [self.widener.groups(*each) for each in places]

    def share_sums(self, acc: cute.Tensor, sA: cute.Tensor) -> cute.Pointer:
        """In shared memory, a line for each token: B's rows, and then the gate's."""
        warp, lane = divide(cute.arch.thread_idx()[0], 32)
        first = cute.make_ptr(Float32, sA.iterator.toint(), sA.memspace, assumed_align=16)
        token, row = 2 * (lane & 3), STRIP_ROWS * self.strips * warp + 2 * (lane >> 2)
        held = cute.make_layout(
            ((2, 2), self.tokens // 8, (self.strips, self.weights)),
            stride=((self.pitch, 1), 8 * self.pitch, (STRIP_ROWS, self.rows)),
        )
        tCsC = cute.make_tensor(vector_at(first + (token * self.pitch + row), 2).iterator, held)
        cute.autovec_copy(cute.make_tensor(acc.iterator, held.shape), tCsC)
        return first

    @cute.jit
    def finish(
        self,
        arguments: WeightOnlyArguments,
        partials: cute.Pointer,
        corner: tuple[Int32, Int32],
        batch: tuple[Int32, Int32],
        split: Int32,
    ) -> None:
        """Each block of a cluster adds up a part of the tile from all of them, in a fixed order."""
        epilogue = make_epilogue(self.spec.c, arguments.epilogue, self.spec.fusion)
        rank, splits = Int32(0), Int32(1)
        if cutlass.const_expr(self.config.tma):
            rank, splits = cute.arch.block_idx_in_cluster(), arguments.cluster_splits
            cute.arch.cluster_arrive()
            cute.arch.cluster_wait()
        else:
            cute.arch.sync_threads()
        batch = (batch[0], batch[1] + split - rank)  # sums that go to memory are a batch
        runs_per_token = self.rows // FINISH_COLUMNS
        runs = cutlass.min(self.tokens, epilogue.shape.rows - corner[0]) * runs_per_token
        first = rank * self.threads + cute.arch.thread_idx()[0]
        for run in cutlass.range(first, runs, splits * self.threads, unroll=1):
            token, row = divide(run, runs_per_token)
            row *= FINISH_COLUMNS
            own = partials + (token * self.pitch + row)
            sums = [self.whole_sums(own + i * self.rows, splits) for i in range(self.weights)]
            finish_run(epilogue, sums[0], corner[0] + token, corner[1] + row, batch, sums[-1])
        if cutlass.const_expr(self.config.tma):
            cute.arch.cluster_arrive_relaxed()  # no block may exit while another reads its sums
            cute.arch.cluster_wait()

    @cute.jit
    def whole_sums(self, own: cute.Pointer, splits: Int32) -> cute.Tensor:
        sums = cute.make_rmem_tensor(FINISH_COLUMNS, Float32)
        sums.store(vector_at(own, FINISH_COLUMNS).load())
        if cutlass.const_expr(self.config.tma):
            if splits > 1:
                sums.store(add_splits(own, splits).load())
        return sums
