"""Integer instructions that the DSL has no name for, and the words of 64-bit numbers."""

from collections.abc import Sequence

from cutlass import Float64, Int32, Int64, cute

FP64_BIAS, HIGH_FRACTION_BITS = 1023, 20


def dp4a(data: Int32, weights: Sequence[int], start: Int32 | int) -> Int32:
    """`start`, plus each unsigned byte of `data` times its weight, which is also a byte."""
    return _dot("dp4a", data, _packed(weights, 8), start)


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
