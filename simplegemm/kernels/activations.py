"""The activations, in fp32 or fp64. Each name in `epilogue.ACTIVATIONS` has a function here."""

import math

from cutlass import Float32, Float64, cute, select_

LOG2_E = math.log2(math.e)
# log2 of the normal distribution's tail beyond t, in rising powers of t. The tail that it gives is
# right to 2^-24, and is exactly 0 at TAIL_END.
LOG2_TAIL = (
    *(-1.0, -1.15110636, -0.459194392, -0.0525512211, 7.16276187e-3),
    *(-2.28749661e-4, -1.41393684e-4, 2.84752095e-5, -1.79744507e-6),
)
TAIL_END = 16.0
Real = Float32 | Float64


def _times_sigmoid(x: Real, minus_log2_odds: Real) -> Real:
    if isinstance(x, Float64):
        return x / (cute.math.exp2(minus_log2_odds) + Float64(1))
    # Hardware tanh would be cheaper, but keeps only 11 bits and none of the negative tail.
    odds = cute.math.exp2(minus_log2_odds, approx=True, ftz=True)
    return x * cute.math.rcp(odds + 1.0, approx=True, ftz=True)


def sigmoid(x: Real) -> Real:
    return _times_sigmoid(type(x)(1), x * type(x)(-LOG2_E))


def relu(x: Real) -> Real:
    if isinstance(x, Float64):
        return Float64(select_(x < Float64(0), Float64(0), x))
    return cute.arch.fmax(x, 0.0, nan=True)  # a plain max would hide a NaN


def gelu(x: Real) -> Real:
    if isinstance(x, Float64):
        half = x * Float64(0.5)
        return half + half * cute.math.erf(x * Float64(math.sqrt(0.5)))
    # Half the instructions and registers of erf.
    distance, log2_tail = cute.arch.fmin(cute.math.absf(x), TAIL_END), Float32(LOG2_TAIL[-1])
    for coefficient in LOG2_TAIL[-2::-1]:
        log2_tail = log2_tail * distance + coefficient
    return relu(x) - distance * cute.math.exp2(log2_tail, approx=True, ftz=True)


def gelu_tanh(x: Real) -> Real:
    constant = type(x)  # the DSL would round a bare Python number to fp32
    scale = -2 * math.sqrt(2 / math.pi) * LOG2_E  # (1 + tanh(u)) / 2 is sigmoid(2u)
    return _times_sigmoid(x, x * (x * x * constant(0.044715 * scale) + constant(scale)))


def silu(x: Real) -> Real:
    return _times_sigmoid(x, x * type(x)(-LOG2_E))
