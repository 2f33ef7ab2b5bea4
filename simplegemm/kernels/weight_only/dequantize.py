"""Writes a quantized weight out in 16 bits, for a product with so many rows that this pays."""

import cutlass
from cutlass import Int32, Int64, Uint8, cute

from ...core.packing import K_STEP, STRIP_ROWS
from ..base import Kernel
from ..common import divide, element, numeric, vector_at, window
from .interface import PASS_THREADS, DequantizeArguments, DequantizeSpec
from .widen import Widener

SLICES = K_STEP // 16
PITCH = K_STEP // 2 + 4  # words. The padding puts eight rows in different banks.


class DequantizeKernel(Kernel):
    """A warp widens 128 of K of one strip, and regroups it so that each lane stores 16 bytes."""

    record, threads = DequantizeArguments, PASS_THREADS
    shared_bytes = PASS_THREADS // 32 * STRIP_ROWS * PITCH * 4

    def __init__(self, spec: DequantizeSpec, capability: tuple[int, int]) -> None:
        super().__init__(spec, capability)
        self.widener = Widener(spec.packing, spec.dtype)

    @cute.kernel
    def kernel(self, arguments: DequantizeArguments) -> None:
        warp, lane = divide(cute.arch.thread_idx()[0], 32)
        item = cute.arch.block_idx()[0] * (PASS_THREADS // 32) + warp
        strip, step = divide(item, arguments.steps)
        expert, strip = divide(strip, arguments.strips)
        smem = cutlass.memory.SmemAllocator().allocate(self.shared_bytes, 16)
        scratch = cute.recast_ptr(smem, dtype=Int32) + warp * (STRIP_ROWS * PITCH)
        self.wait_for_prior_grid()
        if item < arguments.warps:
            self.widen(arguments, scratch, lane, strip, step, (expert, 0))
            cute.arch.sync_warp()
            for i in cutlass.range_constexpr(STRIP_ROWS // 2):
                odd, vector = divide(lane, 16)
                row, column = STRIP_ROWS * strip + 2 * i + odd, K_STEP * step + 8 * vector
                values = vector_at(scratch + ((i + 8 * odd) * PITCH + 4 * vector), 4).load()
                to = element(cutlass.Int16, arguments.destination, row, column, (expert, 0))
                if (row < arguments.rows) & (column < arguments.columns):  # rows are padded
                    vector_at(cute.recast_ptr(to, dtype=Int32), 4).store(values)

    def widen(
        self,
        arguments: DequantizeArguments,
        scratch: cute.Pointer,
        lane: Int32,
        strip: Int32,
        step: Int32,
        batch: tuple,
    ) -> None:
        """The even rows go first in `scratch`."""
        packing, weight, (g, t) = self.spec.packing, arguments.weight, divide(lane, 4)
        words = cute.make_rmem_tensor(2 * packing.bits, Int32)
        first = element(Int64, weight.codes, strip, step * 32 * packing.bits + 2 * lane, batch)
        for i in range(0, cute.size(words), 4):
            chunk = cute.recast_ptr(first + 16 * i, dtype=Int32)
            window(words, i, 4).store(vector_at(chunk, 4).load())
        count, row = packing.groups_per_step, STRIP_ROWS * strip + 2 * g
        arrays = [(numeric(packing.scales), weight.scales), (Uint8, weight.zeros)]
        arrays = arrays[: 1 + packing.has_zeros]
        groups = [
            self.widener.groups(*(element(*x, row, step * count + i, batch) for x in arrays))
            for i in range(count)
        ]
        for k in range(SLICES):
            for pair, value in enumerate(
                self.widener.fragment(words, k, groups[k * count // SLICES])
            ):
                place = (g + 8 * (pair % 2)) * PITCH + 8 * k + 4 * (pair // 2) + t
                vector_at(scratch + place, 1)[0] = value
