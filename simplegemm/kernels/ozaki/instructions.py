"""Instructions that the DSL has no name for, remainders made of them, and the words of an fp64."""

from collections.abc import Sequence
from typing import NamedTuple

from cutlass import Float32, Float64, Int32, Int64, cute

FP64_BIAS, HIGH_FRACTION_BITS = 1023, 20


class Modulus(NamedTuple):
    reciprocal: Float32 | float  # rounded up
    complement: Float32 | float  # to 256

    @classmethod
    def of(cls, modulus: int) -> "Modulus":
        return cls(-(-(2**31) // modulus) / 2**31, 256.0 - modulus)


def remainder(x: Int32, modulus: Modulus) -> Int32:
    """In the low byte, for an x from 0 to 2^20. It takes two instructions."""
    # An integer under 2^23 has the bits of a subnormal fp32, so this product rounds to an integer.
    # The last step stays in fp32 too: ptxas would merge an integer multiplication with this one.
    subnormal = x.bitcast(Float32)
    quotient = cute.arch.inline_ptx(
        "mul.rm.f32 {$w0}, {$r0}, {$r1};",
        write_only_types=[Float32],
        read_only_args=[subnormal, Float32(modulus.reciprocal)],
    )
    return cute.math.fma(quotient, Float32(modulus.complement), subnormal).bitcast(Int32)


def place_values(factor: int, modulus: int) -> int:
    """What each byte of a word counts for, in `factor` times that word, modulo the modulus."""
    return _packed([factor * 256**place % modulus for place in range(4)], 8)


def dp4a(data: Int32, weights: Int32 | int, start: Int32 | int) -> Int32:
    """`start`, plus each unsigned byte of `data` times that byte of `weights`."""
    return _dot("dp4a", data, weights, start)


def dp2a(data: Int32, half: int, weights: Sequence[int], start: Int32 | int) -> Int32:
    """The same for the two bytes in the low (0) or the high (1) half, with 16-bit weights."""
    return _dot("dp2a.hi" if half else "dp2a.lo", _packed(weights, 16), data, start)


def _dot(name: str, *operands: Int32 | int) -> Int32:
    return cute.arch.inline_ptx(
        name + ".u32.u32 {$w0}, {$r0}, {$r1}, {$r2};",
        write_only_types=[Int32],
        read_only_args=list(map(Int32, operands)),
    )


def _packed(numbers: Sequence[int], bits: int) -> int:
    word = sum(number << bits * i for i, number in enumerate(numbers))
    return word - (word >> 31 << 32)


def add_product(start: Int64, factor: Int32, word: int) -> Int64:
    """All unsigned. Spelled out, or LLVM would make 64-bit multiplications of a later shift."""
    return cute.arch.inline_ptx(
        "mad.wide.u32 {$w0}, {$r0}, {$r1}, {$r2};",
        write_only_types=[Int64],
        read_only_args=[factor, Int32(_packed([word], 32)), start],
    )


def low_bytes(words: Sequence[Int32]) -> Int32:
    """Of four words, as one."""
    pairs = [cute.arch.prmt(words[i], words[i + 1], 0x0040) for i in (0, 2)]
    return Int32(cute.arch.prmt(*pairs, 0x5410))


def nearest_integer(x: Float64) -> Int64:
    return cute.arch.inline_ptx(
        "cvt.rni.s64.f64 {$w0}, {$r0};", write_only_types=[Int64], read_only_args=[x]
    )


def high_word(x: Float64) -> Int32:
    """Without the sign. Read in fixed point, it is the biased log2 of x to within 0.09."""
    return Int32(x.bitcast(Int64) >> 32) & 0x7FFFFFFF


def power_of_two(exponent: Int32) -> Float64:
    return (Int64(exponent + FP64_BIAS) << 52).bitcast(Float64)
