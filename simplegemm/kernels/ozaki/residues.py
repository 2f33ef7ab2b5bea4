"""Scales fp64 rows to integers, and writes those modulo each modulus as a matrix of bytes.

A block reads its rows twice: for their norms, then for their residues. The second read goes
backwards, to start on what is likeliest to be still in L2.

Each thread reads every 16th element of a group of K, and writes its residues side by side. Both
operands are shuffled alike, so the product is the same.
"""

import struct

import cutlass
from cutlass import Float64, Int8, Int32, Int64, cute

from ...core.ozaki import MAX_BITS_BELOW, MAX_SQUARED_NORM, MODULI, SQUARED_NORM_RANGE
from ..base import Kernel
from ..common import divide, element, pointer, vector_at
from .instructions import (
    FP64_BIAS,
    HIGH_FRACTION_BITS,
    Modulus,
    dp4a,
    high_word,
    low_bytes,
    nearest_integer,
    place_values,
    power_of_two,
    remainder,
)
from .interface import (
    K_GROUP,
    RESIDUES_PER_THREAD,
    SPREAD_FRACTION_BITS,
    THREADS,
    ResiduesArguments,
    ResiduesSpec,
)

GROUP_LANES = K_GROUP // RESIDUES_PER_THREAD
NORM_LIMIT_WORD = struct.unpack("<ii", struct.pack("<d", MAX_SQUARED_NORM))[1]
MAX_SHORTFALL = int(MAX_BITS_BELOW * 2**SPREAD_FRACTION_BITS)
UNUSABLE = 2**30 - 1  # a spread over any limit, of which two still add up within an int32


class ResiduesKernel(Kernel):
    record, threads = ResiduesArguments, THREADS
    shared_bytes = THREADS * (8 + 4)

    def __init__(self, spec: ResiduesSpec, capability: tuple[int, int]) -> None:
        super().__init__(spec, capability)
        self.launch_options |= {"min_blocks_per_mp": 4, "preferred_smem_carveout": 10}
        self.launch_options["smem"] = self.shared_bytes
        # The second pass streams, so that L2 keeps the rows that wait for theirs.
        self.cache_operator = "cs" if spec.streams else None

    @cute.kernel
    def kernel(self, arguments: ResiduesArguments) -> None:
        (rows, k), thread = arguments.shape[:2], cute.arch.thread_idx()[0]
        lanes, height = Int32(1) << arguments.lanes_log2, Int32(THREADS) >> arguments.lanes_log2
        lane_bits = (lanes - 1) << arguments.lane_shift
        lane = (thread & lane_bits) >> arguments.lane_shift
        matrix, block = divide(cute.arch.block_idx()[0], arguments.down)
        below_lane = (Int32(1) << arguments.lane_shift) - 1
        row = block * height + (thread & below_lane | thread >> arguments.lanes_log2 & ~below_lane)
        source = element(Float64, arguments.source, row, 0, (matrix, 0))
        target = element(Int8, arguments.residues, row, 0, (0, matrix))
        padded_k = (k + K_GROUP - 1) & -K_GROUP
        begin, step = lane * RESIDUES_PER_THREAD, lanes * RESIDUES_PER_THREAD
        end = Int32(cutlass.select_(row < rows, padded_k, 0))
        shared = cute.arch.get_dyn_smem(Float64, 16)
        values = cute.make_rmem_tensor(RESIDUES_PER_THREAD, Float64)

        self.wait_for_prior_grid()
        squares, set_bits = Float64(0), Int64(0)
        for place in cutlass.range(begin, end, step, unroll=1):
            load(source, arguments, place, values)
            for i in cutlass.range_constexpr(RESIDUES_PER_THREAD):
                squares = cute.math.fma(values[i], values[i], squares)
                set_bits |= values[i].bitcast(Int64)
        if set_bits << 1 != 0:  # squares that all underflow must not pass for a row of zeros
            squares += Float64(2.0**-1000)
        squares = sum_over_lanes(squares, lane_bits, shared)

        # The largest power of two that keeps the norm under its limit, and the root mean square.
        exponent = -((NORM_LIMIT_WORD - 1 - high_word(squares)) >> HIGH_FRACTION_BITS + 1)
        exponent = Int32(cutlass.select_(squares == 0, 0, exponent))
        level = (high_word(squares) - high_word(Float64(k)) >> 1) + (
            FP64_BIAS << HIGH_FRACTION_BITS
        )
        spread, last = Int32(0), begin + (end - 1 - begin & -step)
        for behind in cutlass.range(0, end - begin, step, unroll=1):
            place = last - behind
            load(source, arguments, place, values, self.cache_operator)
            for i in cutlass.range_constexpr(RESIDUES_PER_THREAD):
                below = level - high_word(values[i]) >> HIGH_FRACTION_BITS - SPREAD_FRACTION_BITS
                spread += cutlass.min(cutlass.max(below, 0), MAX_SHORTFALL)
            scaled = values.load() * power_of_two(-exponent)
            plane_stride = arguments.residues.strides.batch0
            store_residues(scaled, target + place, plane_stride, self.cache_operator)
        spread = sum_over_lanes(spread, lane_bits, cute.recast_ptr(shared + THREADS, dtype=Int32))

        if (lane == 0) & (row < rows):
            spread -= (padded_k - k) * MAX_SHORTFALL
            least, most = map(Float64, SQUARED_NORM_RANGE)
            is_usable = (squares >= least) & (squares <= most)  # which a NaN is not
            spread = cutlass.select_(squares == 0, 0, cutlass.select_(is_usable, spread, UNUSABLE))
            for view, fact in zip(arguments.facts, (exponent, spread), strict=True):
                vector_at(element(Int32, view, row, 0, (matrix, 0)), 1)[0] = fact


@cute.jit
def load(
    row: cute.Pointer,
    arguments: ResiduesArguments,
    place: Int32,
    values: cute.Tensor,
    cache_operator: cutlass.Constexpr[str | None] = None,
) -> None:
    """The elements whose residues go to `place`, with zeros past the end of K."""
    first = (place & -K_GROUP) + divide(place & K_GROUP - 1, RESIDUES_PER_THREAD)[0]
    stride, left = arguments.source.strides.column, arguments.shape.columns - first
    start = row + first * stride
    values.fill(0.0)
    for i in cutlass.range_constexpr(RESIDUES_PER_THREAD):
        if left > i * GROUP_LANES:
            values[i] = cute.arch.load(
                start + stride * (i * GROUP_LANES), Float64, cop=cache_operator
            )


@cute.jit
def sum_over_lanes(
    value: cutlass.Numeric, lane_bits: Int32, shared: cute.Pointer
) -> cutlass.Numeric:
    """Over the threads whose indices differ only in `lane_bits`. They all get the same bits."""
    thread, parts = cute.arch.thread_idx()[0], cute.make_tensor(shared, THREADS)
    for level in cutlass.range_constexpr(5):
        if lane_bits & 1 << level != 0:
            value += cute.arch.shuffle_sync_bfly(value, 1 << level)
    parts[thread] = value
    cute.arch.sync_threads()
    total = type(value)(0)
    for warp in cutlass.range_constexpr(THREADS // 32):
        other = 32 * warp + (thread & 31)
        if (other ^ thread) & ~lane_bits == 0:
            total += parts[other]
    return total


def store_residues(
    scaled: cute.TensorSSA, start: cute.Pointer, plane_stride: Int64, cache_operator: str | None
) -> None:
    integers = [nearest_integer(scaled[i]) for i in range(RESIDUES_PER_THREAD)]
    words = cute.make_rmem_tensor(RESIDUES_PER_THREAD // 4, Int32)
    for modulus in MODULI:
        residues = [residue(each, modulus) for each in integers]
        for i in range(cute.size(words)):
            words[i] = low_bytes(residues[4 * i : 4 * i + 4])
        both = cute.recast_tensor(words, Int64)[0]
        cute.arch.store(pointer(Int64, start.toint()), both, cop=cache_operator)
        start += plane_stride


def residue(x: Int64, modulus: int) -> Int32:
    """In the low byte. It takes four instructions."""
    if modulus == 256:
        return Int32(x)
    # The bytes are those of x + 2^63, which is never negative.
    small = dp4a(Int32(x), place_values(1, modulus), -(2**63) % modulus)
    small = dp4a(Int32(x >> 32) ^ -(2**31), place_values(2**32, modulus), small)
    return remainder(small, Modulus.of(modulus))
