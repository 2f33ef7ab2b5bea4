"""A block multiplies a tile of tokens by a tile of a quantized weight, over one split of K.

The codes go through shared memory as they are stored. Each warp widens its own strips of 16 rows,
straight into the registers that the tensor cores read. `ampere` and `hopper` add the loads.
"""

import cutlass
from cutlass import Float32, Int32, Int64, Uint8, cute
from cutlass.cute.nvgpu import warpgroup

from ...configs.weight_only import TMA_ALIGNMENT
from ...core.packing import K_STEP, STRIP_ROWS
from ...core.problem import VECTOR_BYTES
from ..base import Kernel
from ..common import aligned_matrices, ceil_div, divide, numeric, vector_at, window
from ..groups import find_tile
from ..records import Shape
from ..scheduler import Work
from ..wgmma import loads as tma
from .interface import WeightOnlyArguments, WeightOnlySpec
from .multiply import with_mma, with_wgmma
from .store import Corner, Store
from .widen import fastest_widener

SLICES = K_STEP // 16


class WeightOnlyKernel(Kernel):
    record = WeightOnlyArguments

    def __init__(self, spec: WeightOnlySpec, capability: tuple[int, int]) -> None:
        super().__init__(spec, capability)
        config, packing = spec.config, spec.packing
        assert config.warps and config.stages
        self.config, self.warps, self.threads = config, config.warps, config.threads
        self.weights, self.groups = spec.weights, packing.groups_per_step
        self.tokens, self.rows = config.blk[0], config.blk[1] // spec.weights
        self.strips = config.strips // spec.weights  # of each weight, for one warp
        self.widener = fastest_widener(packing, spec.a)
        self.store = Store(spec, self.widener.gain)
        # That are widened at a time. A warp with one strip has the registers for more.
        self.part_slices = 32 // self.warps if config.uses_wgmma and config.strips == 1 else 2
        self.multiply = with_wgmma if config.uses_wgmma else with_mma
        # Of a weight's arrays. TMA's tiles have 256 elements a side at most, so the words are long.
        self.types = [Int64, numeric(packing.scales), Uint8][: 2 + packing.has_zeros]
        self.step_words = STRIP_ROWS * K_STEP * packing.bits // 64
        self.launch_options["preferred_smem_carveout"] = 100
        self.launch_options["min_blocks_per_mp"] = config.blocks_by_registers

    def shared_layouts(self) -> list:
        """(rows, columns, stage): A's, and then each weight's codes, scales and zero points."""
        stages = self.config.all_stages
        a = tma.swizzled_layout(numeric(self.spec.a), (self.tokens, K_STEP, stages), True)
        strips = (self.rows // STRIP_ROWS, self.step_words, stages)
        codes = cute.make_ordered_layout(strips, (1, 0, 2))
        pitch = max(self.rows * self.groups, TMA_ALIGNMENT)
        groups = cute.make_layout((self.rows, self.groups, stages), stride=(1, self.rows, pitch))
        return [a, *[codes, groups, groups][: len(self.types)] * self.weights]

    def matrices(self, arguments: WeightOnlyArguments) -> list[cute.Tensor]:
        """In the order of `shared_layouts`."""
        shape, steps = arguments.epilogue.shape, arguments.schedule.steps
        strips, a_shape = ceil_div(shape.columns, STRIP_ROWS), shape._replace(columns=arguments.k)
        codes = Shape(strips, steps * self.step_words, arguments.experts, 1)
        groups = Shape(strips * STRIP_ROWS, steps * self.groups, arguments.experts, 1)
        arrays = [(numeric(self.spec.a), arguments.a, a_shape, True)]
        for weight in arguments.weights:
            shapes, row_major = (codes, groups, groups), (True, False, False)
            arrays += zip(self.types, weight, shapes, row_major, strict=False)
        return [aligned_matrices(*each) for each in arrays]

    def allocate_stages(self, smem: cutlass.memory.SmemAllocator) -> list[cute.Tensor]:
        config, (a_layout, *layouts) = self.config, self.shared_layouts()
        stages = [tma.allocate_swizzled(smem, numeric(self.spec.a), a_layout)]
        for dtype, layout in zip(self.types * self.weights, layouts, strict=True):
            stages.append(smem.allocate_tensor(dtype, layout, byte_alignment=TMA_ALIGNMENT))
        in_stages = config.all_stages * config.stage_bytes(self.spec.packing, self.weights)
        smem.allocate(max(VECTOR_BYTES, config.sums_bytes - in_stages))
        return stages

    def place_work(self, arguments: WeightOnlyArguments, work: Work) -> tuple[Work, Corner]:
        schedule, tile = arguments.schedule, (self.tokens, self.rows, K_STEP)
        work, at, origin = find_tile(self.spec.grouped_axis, arguments.ends, schedule, work, tile)
        return work, Corner(origin[0] + at.m * self.tokens, at.n * self.rows, at[2:])

    def first_rows(self, arguments: WeightOnlyArguments, corner: Corner) -> tuple[list, list]:
        """The tile's first row in each of `matrices`, and the matrix that it is in."""
        (token, row, batch), steps = corner, arguments.expert_steps
        if self.spec.grouped_axis:  # C is seen with each group ending at its edge, but A is not
            token += batch[0] - arguments.epilogue.shape.rows
        tops = [token, *[row // STRIP_ROWS, row, row][: len(self.types)] * self.weights]
        return tops, [batch] + [(batch[0] * steps[0] + batch[1] * steps[1], 0)] * (len(tops) - 1)

    def new_sums(self) -> cute.Tensor:
        acc = cute.make_rmem_tensor((4, self.tokens // 8, self.weights * self.strips), Float32)
        acc.fill(0)
        return acc

    def multiply_step(self, stages: list, stage: Int32, acc: cute.Tensor) -> None:
        (sA, *arrays), count = stages, len(self.types)
        strips = [
            self.read_strip(arrays[first : first + count], stage, strip)
            for first in range(0, len(arrays), count)
            for strip in range(self.strips)
        ]
        for first in range(0, SLICES, self.part_slices):
            part = range(first, first + self.part_slices)
            weights = [
                [self.widener.fragment(words, k, groups[k * self.groups // SLICES]) for k in part]
                for words, groups in strips
            ]
            self.multiply(self.spec.a, weights, sA, stage, part, acc)
            if self.config.uses_wgmma:
                # One in flight at the loop's end makes ptxas serialize them all.
                warpgroup.wait_group(int(part.stop < SLICES))

    def read_strip(self, arrays: list, stage: Int32, index: int) -> tuple[cute.Tensor, list]:
        """This lane's words of one of the warp's strips, and its two rows' groups."""
        warp, lane = divide(cute.arch.thread_idx()[0], 32)
        strip = (warp & self.config.team_warps - 1) * self.strips + index
        first = cute.recast_ptr(arrays[0][strip, None, stage].iterator, dtype=Int32) + 4 * lane
        words = cute.make_rmem_tensor(self.step_words // 16, Int32)
        for i in range(0, cute.size(words), 4):
            window(words, i, 4).store(vector_at(first + 32 * i, 4).load())
        row = STRIP_ROWS * strip + 2 * (lane >> 2)
        places = (
            [x[None, g, stage].iterator + row for x in arrays[1:]] for g in range(self.groups)
        )
        return words, [self.widener.groups(*each) for each in places]
