"""Splits fp32 rows into fp16 high halves and residuals, for `precision="fp16x3"`.

A block reads its rows twice: for their largest values, then (mostly from a cache) to split them.
"""

import cutlass
from cutlass import Float16, Float32, Int32, cute

from ..base import Kernel
from ..common import divide, element, vector_at
from ..interface import HALVES_GROUP, HALVES_VECTOR, HalvesSpec
from ..records import HalvesArguments
from ..unaligned import gather_vector

LOADS_IN_FLIGHT = 4
MAGNITUDE, INFINITY, ONE = 0x7FFFFFFF, 0x7F800000, 0x3F800000  # as fp32 bits
LEAST_HALF = 0x33800000  # 2^-24
TOP_EXPONENT = 14  # of a row's largest value: the highest that cannot round to fp16's infinity


class HalvesKernel(Kernel):
    record = HalvesArguments

    def __init__(self, spec: HalvesSpec, capability: tuple[int, int]) -> None:
        super().__init__(spec, capability)
        self.k_major, self.threads = spec.k_major, spec.threads
        self.rows_per_thread = 1 if spec.k_major else HALVES_VECTOR
        self.shared_bytes = 4 * self.threads * self.rows_per_thread
        self.launch_options["smem"] = self.shared_bytes

    @cute.kernel
    def kernel(self, arguments: HalvesArguments) -> None:
        shape, thread = arguments.shape, cute.arch.thread_idx()[0]
        lanes, groups = Int32(1) << arguments.lanes_log2, self.threads >> arguments.lanes_log2
        lane, group = thread & (lanes - 1), thread >> arguments.lanes_log2
        if cutlass.const_expr(self.k_major):
            own_row, block_rows = group, groups
            first_k, k_step = lane * HALVES_VECTOR, lanes * HALVES_VECTOR
        else:
            own_row, block_rows = lane * HALVES_VECTOR, lanes * HALVES_VECTOR
            first_k, k_step = group, groups
        rest, block_row = divide(cute.arch.block_idx()[0], arguments.down)
        batch = divide(rest, shape.batch0)[::-1]
        row = block_row * block_rows + own_row
        origin = element(Int32, arguments.source, row, 0, batch)
        target = element(Float16, arguments.halves, row, 0, batch)
        padded_k = (shape.columns + HALVES_GROUP - 1) & -HALVES_GROUP
        last_k = Int32(cutlass.select_(row < shape.rows, padded_k, 0))
        bits = cute.make_rmem_tensor((HALVES_VECTOR, LOADS_IN_FLIGHT), Int32)
        largest = cute.make_rmem_tensor(self.rows_per_thread, Int32)
        largest.fill(0)

        self.wait_for_prior_grid()
        for k in range(first_k, last_k, k_step * LOADS_IN_FLIGHT):
            self.load(origin, arguments, row, k, k_step, bits)
            for i in cutlass.range_constexpr(cute.size(bits)):
                size, which = bits[i] & MAGNITUDE, i % self.rows_per_thread
                finite = cutlass.select_(size < INFINITY, size, 0)
                largest[which] = cutlass.max(largest[which], finite)
        self.share_maxima(largest, lanes)

        factors = cute.make_rmem_tensor(self.rows_per_thread, Float32)
        for i in cutlass.range_constexpr(self.rows_per_thread):
            # Held to the normal range, which still leaves a subnormal row all its bits.
            exponent = cutlass.max((largest[i] >> 23) - TOP_EXPONENT, 1)
            power = Int32(cutlass.select_(largest[i] == 0, ONE, exponent << 23))
            factors[i] = (2 * ONE - power).bitcast(Float32)
            if (first_k == 0) & (row + i < shape.rows):
                scale = power.bitcast(Float32)
                if arguments.has_given_scales != 0:
                    at = element(Float32, arguments.given_scales, row + i, 0, batch)
                    scale *= vector_at(at, 1)[0]
                at = element(Float32, arguments.scales, row + i, 0, batch)
                vector_at(at, 1)[0] = scale

        for k in range(first_k, last_k, k_step * LOADS_IN_FLIGHT):
            self.load(origin, arguments, row, k, k_step, bits)
            for j in cutlass.range_constexpr(LOADS_IN_FLIGHT):
                if k + j * k_step < padded_k:
                    self.store(target, arguments, k + j * k_step, bits[None, j], factors)

    @cute.jit
    def load(
        self,
        origin: cute.Pointer,
        arguments: HalvesArguments,
        row: Int32,
        first_k: Int32,
        k_step: Int32,
        bits: cute.Tensor,
    ) -> None:
        """Vectors along the contiguous dimension, with zeros past the matrix's edge."""
        shape, strides = arguments.shape, arguments.source.strides
        for j in cutlass.range_constexpr(LOADS_IN_FLIGHT):
            k = first_k + j * k_step
            if cutlass.const_expr(self.k_major):
                left, stride = shape.columns - k, strides.column
            else:
                left, stride = cutlass.select_(k < shape.columns, shape.rows - row, 0), strides.row
            start = origin + k * strides.column
            if (arguments.is_aligned != 0) & (left >= HALVES_VECTOR):
                bits[None, j].store(vector_at(start, HALVES_VECTOR).load())
            else:
                gather_vector(start, stride, left, bits[None, j])

    @cute.jit
    def share_maxima(self, largest: cute.Tensor, lanes: Int32) -> None:
        """Give each thread the maxima over all the threads that work on its rows."""
        thread = cute.arch.thread_idx()[0]
        shared = cute.make_tensor(
            cute.arch.get_dyn_smem(Int32, 16), cute.make_layout((self.threads, cute.size(largest)))
        )
        least, most = (1, lanes) if cutlass.const_expr(self.k_major) else (lanes, self.threads)
        for level in cutlass.range_constexpr(self.threads.bit_length() - 1):
            distance = Int32(1 << level)
            if (least <= distance) & (distance < most):
                if cutlass.const_expr(1 << level < cute.arch.WARP_SIZE):
                    for i in cutlass.range_constexpr(cute.size(largest)):
                        other = cute.arch.shuffle_sync_bfly(largest[i], 1 << level)
                        largest[i] = cutlass.max(largest[i], other)
                else:
                    shared[thread, None].store(largest.load())
                    cute.arch.sync_threads()
                    for i in cutlass.range_constexpr(cute.size(largest)):
                        largest[i] = cutlass.max(largest[i], shared[thread ^ distance, i])
                    cute.arch.sync_threads()

    @cute.jit
    def store(
        self,
        target: cute.Pointer,
        arguments: HalvesArguments,
        k: Int32,
        bits: cute.Tensor,
        factors: cute.Tensor,
    ) -> None:
        scaled, leading = (cute.make_rmem_tensor(HALVES_VECTOR, Float32) for _ in range(2))
        for i in cutlass.range_constexpr(HALVES_VECTOR):
            scaled[i] = bits[i].bitcast(Float32) * factors[i % self.rows_per_thread]
            leading[i] = _to_round(bits[i], scaled[i])
        high = leading.load().to(Float16)
        residual = (scaled.load() - high.to(Float32)).to(Float16)
        step = arguments.halves.strides.column
        start = target + (k + (k & -HALVES_GROUP)) * step
        vector_at(start, HALVES_VECTOR).store(high)
        vector_at(start + HALVES_GROUP * step, HALVES_VECTOR).store(residual)


def _to_round(original: Int32, scaled: Float32) -> Float32:
    """What the high half is rounded from.

    An infinity goes to the residual, which meets only the other operand's high half. That half is
    finite, and zero only for a zero, so the three products are Inf or NaN just when the one is.
    """
    size = scaled.bitcast(Int32) & MAGNITUDE
    size = cutlass.select_(size == INFINITY, ONE, cutlass.max(size, LEAST_HALF))
    size = Int32(cutlass.select_(original & MAGNITUDE == 0, 0, size))
    return (size | (original & ~MAGNITUDE)).bitcast(Float32)
