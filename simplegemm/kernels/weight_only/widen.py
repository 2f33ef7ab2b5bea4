"""From a word of codes to pairs of 16-bit weights, with bit tricks in place of conversions."""

from typing import NamedTuple

import cutlass
from cutlass import BFloat16, Float16, Float32, Int32, Uint32, cute

from ...core.dtypes import BF16, DType
from ...core.packing import HEADROOM, SUBNORMAL_BITS, Packing
from ..common import numeric, vector_at

BOTH_HALVES = 0x10001
AND_OR = 0xEA  # lop3's table for (a & b) | c
# The bits of the power of two from which a type counts in ones: 1024 and 128.
COUNTS_FROM = {Float16: 0x6400, BFloat16: 0x4300}
EXPONENT_BITS = {"fp8": 4, "mxfp4": 2, Float16: 5, BFloat16: 8}


class Group(NamedTuple):
    """What the weights of one row and group share."""

    scale: cutlass.Numeric
    offset: cutlass.Numeric | None  # the zero point, in the form that the codes take


class Widener:
    """Codes first become exact numbers of a 16-bit carrier type, and are then scaled.

    If the carrier, the scale and the result have one type, that takes one instruction for a pair.
    Otherwise it is done in fp32. Either way a weight is rounded once, as in `dequantize`.
    """

    gain = 1.0  # what the sums must be multiplied by

    def __init__(self, packing: Packing, dtype: DType) -> None:
        self.packing, self.bits, self.result = packing, packing.bits, numeric(dtype)
        scales = BF16 if packing.format == "mxfp4" else packing.scales  # which holds any E8M0
        is_direct = scales == dtype and (self.bits == 4 or dtype != BF16)
        self.carrier = self.result if is_direct else Float16
        self.scale_type = self.result if is_direct else Float32
        # An odd row's codes can stay 4 bits up, if the mantissa has room. That saves two shifts.
        self.lift = 4 if self.bits == 4 and self.carrier is Float16 else 0

    def groups(self, scales: cute.Pointer, zeros: cute.Pointer | None = None) -> list[Group]:
        """Of a lane's two rows, which are neighbours in memory."""
        points = (None, None) if zeros is None else vector_at(zeros, 2).load()
        values = vector_at(scales, 2).load()
        return [self._group(values[row], points[row], row * self.lift) for row in (0, 1)]

    def _group(self, scale: cutlass.Numeric, zero: cutlass.Numeric | None, lift: int) -> Group:
        if self.packing.format == "mxfp4":
            exponent = cutlass.max(_unsigned(scale) << 7, 1 << 6)  # 2^-127 is subnormal
            scale = _as_pair(exponent, BFloat16)[0]
        offset = None
        if self.packing.format.startswith("int"):
            code = Int32(1 << self.bits - 1) if zero is None else _unsigned(zero)
            offset = _as_pair(code << lift | self._base(lift), self.carrier)[0]
        return Group(scale.to(self.scale_type), offset)

    def _base(self, lift: int) -> int:
        """The power of two in which bit `lift` counts in ones."""
        return COUNTS_FROM[self.carrier] - (lift << 15 - EXPONENT_BITS[self.carrier])

    def fragment(self, words: cute.Tensor, index: int, groups: list[Group]) -> list[Int32]:
        """The four registers of slice `index` of a lane's `words`. `groups` are its two rows'."""
        places = (divmod(4 * index + pair, 16 // self.bits) for pair in range(4))
        return [
            self._scaled(Uint32(words[word]), field * self.bits, pair % 2, groups[pair % 2])
            for pair, (word, field) in enumerate(places)
        ]

    def _scaled(self, word: Uint32, shift: int, row: int, group: Group) -> Int32:
        if group.offset is None:
            values = self._floats(word << 16 - self.bits - shift)
        else:
            values = _as_pair(self._counts(word, shift, row * self.lift), self.carrier)
            values -= group.offset
        return _as_bits((values.to(self.scale_type) * group.scale).to(self.result))

    def _counts(self, word: Uint32, shift: int, lift: int) -> Int32:
        base = self._base(lift) * BOTH_HALVES
        if self.bits == 8:  # each half takes a byte of the word, and the top byte of the base
            return Int32(cute.arch.prmt(word, Uint32(base), 0x5250 + shift // 8 * 0x0101))
        return _and_or(word >> shift - lift, (15 << lift) * BOTH_HALVES, base)

    def _floats(self, word: Uint32) -> cute.TensorSSA:
        """Of the codes at the top of each half. Their exponents go to the bottom of the carrier's,
        and a multiplication makes up for its larger bias, also for subnormals.
        """
        own, wider = EXPONENT_BITS[self.packing.format], EXPONENT_BITS[self.carrier]
        magnitude = ((1 << self.bits - 1) - 1 << 16 - self.bits) >> wider - own
        moved = word >> wider - own & magnitude * BOTH_HALVES
        bits = _and_or(word, 0x8000 * BOTH_HALVES, moved)
        return _as_pair(bits, self.carrier) * self.carrier(
            2.0 ** (2 ** (wider - 1) - 2 ** (own - 1))
        )


class SubnormalWidener(Widener):
    """Symmetric int4 in bf16, with one mask and one fused multiply-add for a pair.

    A code with nothing around it is a subnormal, `code * 2^-133`. The scale is raised to make up
    for that, but not all the way, or it would overflow. `-8 * scale` is exact, so a weight is
    still rounded once.
    """

    gain = 2.0**HEADROOM

    def groups(self, scales: cute.Pointer, zeros: cute.Pointer | None = None) -> list[Group]:
        values, factors = vector_at(scales, 2).load(), cute.make_rmem_tensor(2, BFloat16)
        for row in (0, 1):
            factors[row] = BFloat16(2.0 ** (SUBNORMAL_BITS - 4 * row) / self.gain)
        raised, offsets = values * factors.load(), values * BFloat16(-8 / self.gain)
        return [Group(raised[row], offsets[row]) for row in (0, 1)]

    def _scaled(self, word: Uint32, shift: int, row: int, group: Group) -> Int32:
        codes = Int32(word >> shift - 4 * row & (15 << 4 * row) * BOTH_HALVES)
        return cute.arch.inline_ptx(  # the DSL's own would go through fp32
            "fma.rn.bf16x2 {$w0}, {$r0}, {$r1}, {$r2};",
            write_only_types=[Int32],
            read_only_args=[codes, *(_as_bits(cute.full(2, each, BFloat16)) for each in group)],
        )


def fastest_widener(packing: Packing, dtype: DType) -> Widener:
    is_symmetric = packing.format == "int4" and not packing.has_zeros
    is_subnormal = is_symmetric and packing.scales == dtype == BF16
    return (SubnormalWidener if is_subnormal else Widener)(packing, dtype)


def _unsigned(byte: cutlass.Numeric) -> Int32:
    """The DSL forgets that a byte it has loaded is unsigned."""
    return Int32(byte) & 0xFF


def _and_or(word: Uint32, mask: int, other: Uint32 | int) -> Int32:
    """Spelled out, because the compiler would take two instructions for two constants."""
    return Int32(cute.arch.lop3(word, Uint32(mask), Uint32(other), AND_OR))


def _as_pair(bits: Int32, dtype: type[cutlass.Numeric]) -> cute.TensorSSA:
    pair = cute.make_rmem_tensor(2, dtype)
    cute.recast_tensor(pair, Int32)[0] = bits
    return pair.load()


def _as_bits(values: cute.TensorSSA) -> Int32:
    pair = cute.make_rmem_tensor(2, values.dtype)
    pair.store(values)
    return cute.recast_tensor(pair, Int32)[0]
