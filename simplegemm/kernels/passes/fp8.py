"""To fp8 with a scale for each 128 of K."""

import cutlass
from cutlass import Float8E4M3FN, Float32, Int32, cute

from ...core.block_scales import BLOCK, LARGEST_E4M3, SMALLEST_SCALE
from ..base import Kernel
from ..common import divide, element, numeric, vector_at
from .fp8_interface import ROWS_PER_THREAD, THREADS, WIDTH, QuantizeArguments

LANES = BLOCK // WIDTH  # that share a block


class QuantizeKernel(Kernel):
    """Half a warp takes one block of each of a few rows."""

    record, threads = QuantizeArguments, THREADS

    @cute.kernel
    def kernel(self, arguments: QuantizeArguments) -> None:
        dtype, first_batch = numeric(self.spec.dtype), (0, 0)
        part, lane = divide(cute.arch.thread_idx()[0], LANES)
        top, block = divide(cute.arch.block_idx()[0] * (THREADS // LANES) + part, arguments.across)
        top, column = top * ROWS_PER_THREAD, block * BLOCK + lane * WIDTH
        is_whole = (arguments.is_aligned != 0) & (column + WIDTH <= arguments.columns)
        values = cute.make_rmem_tensor((WIDTH, ROWS_PER_THREAD), dtype)
        values.fill(0)
        self.wait_for_prior_grid()
        rows = [cutlass.min(top + i, arguments.rows - 1) for i in range(ROWS_PER_THREAD)]
        starts = [element(dtype, arguments.source, row, column, first_batch) for row in rows]
        if is_whole:
            for i in cutlass.range_constexpr(ROWS_PER_THREAD):
                values[None, i].store(vector_at(starts[i], WIDTH).load())
        else:
            for j in cutlass.range_constexpr(WIDTH):
                if column + j < arguments.columns:
                    for i in cutlass.range_constexpr(ROWS_PER_THREAD):
                        values[j, i] = vector_at(
                            starts[i] + j * arguments.source.strides.column, 1
                        )[0]
        for i in cutlass.range_constexpr(ROWS_PER_THREAD):
            wide = values[None, i].load().to(Float32)
            scale = _scale_of(wide)
            codes = (wide / scale).to(Float8E4M3FN)
            if (top + i < arguments.rows) & (column < arguments.columns):  # the rows are padded
                to = element(Float8E4M3FN, arguments.codes, top + i, column, first_batch)
                vector_at(to, WIDTH).store(codes)
                if lane == 0:
                    at = element(Float32, arguments.scales, top + i, block, first_batch)
                    vector_at(at, 1)[0] = scale


def _scale_of(values: cute.TensorSSA) -> Float32:
    """Magnitudes are ordered as their bits are, and then a NaN is the largest."""
    largest = Int32(0)
    for i in range(WIDTH):
        largest = cutlass.max(largest, values[i].bitcast(Int32) & 0x7FFFFFFF)
    for step in range(LANES.bit_length() - 1):
        largest = cutlass.max(largest, cute.arch.shuffle_sync_bfly(largest, 1 << step))
    scale = largest.bitcast(Float32) * (1 / LARGEST_E4M3)
    return Float32(cutlass.select_(scale < SMALLEST_SCALE, Float32(SMALLEST_SCALE), scale))
