"""Which wgmma multiplies each type. Every one takes a slice: 32 bytes of K."""

import cutlass
from cutlass import cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from ...core.dtypes import FP8, FP32, DType, Precision, promotes
from ..common import numeric

SLICE_BYTES = 32
RUN_SLICES = 4  # that the tensor core sums before CUDA cores take over


class WarpgroupTf32Op(warpgroup.MmaF16BF16Op):
    """The DSL has no TF32 wgmma, but only this check of the types keeps its fp16 one from it."""

    def _verify(self) -> None:
        pass


def operand_type(dtype: DType) -> type[cutlass.Numeric]:
    """TMA rounds fp32 to nearest when it loads it as TF32. The tensor core would truncate."""
    return cutlass.TFloat32 if dtype == FP32 else numeric(dtype)


def make_mma(types: tuple[DType, DType], tile_n: int, k_major: tuple[bool, bool]) -> cute.TiledMma:
    """One warpgroup's 64 x BLK_N instruction."""
    dtype, (a, b) = types[0], map(operand_type, types)
    shape = (64, tile_n, SLICE_BYTES // dtype.size)
    majors = (OperandMajorMode.K if is_k else OperandMajorMode.MN for is_k in k_major)
    rest = (numeric(dtype.sum_type), shape, warpgroup.OperandSource.SMEM, *majors)
    if dtype.size == 1:
        op = warpgroup.MmaF8Op if dtype in FP8 else warpgroup.MmaI8Op
        return cute.make_tiled_mma(op(a, b, *rest))
    op = WarpgroupTf32Op if dtype == FP32 else warpgroup.MmaF16BF16Op
    return cute.make_tiled_mma(op(a, *rest))


def promoted_runs(dtype: DType, precision: Precision, slices: int) -> list[list[tuple[int, int]]]:
    """A stage's products as (slice of A, slice of B), in runs that are each summed from zero.

    Empty where the tensor core can be trusted with the whole sum.
    """
    if not promotes(dtype, precision):
        return []
    runs = [range(slices)[first : first + RUN_SLICES] for first in range(0, slices, RUN_SLICES)]
    if precision != Precision.FP16X3:
        return [[(k, k) for k in run] for run in runs]
    # Even slices hold high halves, and odd ones their residuals. The small products go first: a
    # large sum would truncate their low bits.
    return [[(k, k ^ 1) for k in run] + [(k, k) for k in run[::2]] for run in runs]
