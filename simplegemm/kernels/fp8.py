"""fp8 to and from fp32 in integer instructions, since GPUs before Ada have no conversion."""

import math

import cutlass
from cutlass import Float16, Float32, Int32, Uint8, Uint16, cute

# The bits of the mantissa, the least exponent as fp32 stores it, and the largest number.
FORMATS = {cutlass.Float8E4M3FN: (3, 121, 448.0), cutlass.Float8E5M2: (2, 113, 57344.0)}
NAN, SIGN = 0x7F, 0x80


def convert(values: cute.TensorSSA, dtype: type[cutlass.Numeric]) -> cute.TensorSSA:
    """As `values.to(dtype)`: to the nearest, and saturating."""
    if values.dtype is dtype or not (values.dtype in FORMATS or dtype in FORMATS):
        return values.to(dtype)
    wide = cute.make_rmem_tensor(values.shape, Float32)
    narrow = cute.make_rmem_tensor(values.shape, dtype if dtype in FORMATS else values.dtype)
    codes = cute.recast_tensor(narrow, Uint8)
    if values.dtype in FORMATS:
        narrow.store(values)
        for i in range(cute.size(wide)):
            wide[i] = _decode(Int32(codes[i]), values.dtype)
        return wide.load().to(dtype)
    wide.store(values.to(Float32))
    for i in range(cute.size(wide)):
        codes[i] = Uint8(_encode(wide[i], *FORMATS[dtype]))
    return narrow.load()


def _decode(code: Int32, dtype: type[cutlass.Numeric]) -> Float32:
    """Both formats fit into fp16's bits, subnormal numbers included."""
    if dtype is cutlass.Float8E5M2:
        return Float32(Uint16(code << 8).bitcast(Float16))
    value = Float32(Uint16((code & SIGN) << 8 | (code & NAN) << 7).bitcast(Float16)) * 256.0
    return Float32(cutlass.select_(code & NAN == NAN, Float32(math.nan), value))


def _encode(x: Float32, mantissa: int, least: int, largest: float) -> Int32:
    """Adding a large power of two rounds, and leaves the count of fp8's steps in the low bits."""
    size = cute.arch.fmin(cute.math.absf(x), largest)
    exponent = cutlass.max(size.bitcast(Int32) >> 23, least)
    large = (exponent + 23 - mantissa) << 23
    steps = (size + large.bitcast(Float32)).bitcast(Int32) - large
    code = steps + ((exponent - least) << mantissa) | (x.bitcast(Int32) >> 24) & SIGN
    return Int32(cutlass.select_(x == x, code, NAN))
