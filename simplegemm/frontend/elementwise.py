"""torch's elementwise functions, by name, in terms of a program's few operations.

The parameters have torch's names and defaults. The first is always a traced value.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from ..core.program import BINARY, CASTS, UNARY

Value = Any
MAX_MULTIPLIED_POWER = 8
SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _step(name: str) -> Callable[..., Value]:
    return lambda x, other: x.step(name, other)


def _unary(name: str) -> Callable[..., Value]:
    return lambda x: x.step(name)


def _choose(condition: Value, if_true: Any, if_false: Any) -> Value:
    return condition.step("where", if_true, if_false)


def _scaled(name: str) -> Callable[..., Value]:
    def function(x: Value, other: Any, alpha: Any = None) -> Value:
        return x.step(name, other if alpha is None else x.like(other) * alpha)

    return function


def _power(x: Value, exponent: Any) -> Value:
    if isinstance(exponent, int | float):
        if abs(exponent) == 0.5:
            return x.step("sqrt" if exponent > 0 else "rsqrt")
        if exponent % 1 == 0 and 1 <= abs(exponent) <= MAX_MULTIPLIED_POWER:
            power = x
            for _ in range(abs(int(exponent)) - 1):
                power = power * x
            return power if exponent > 0 else power.step("reciprocal")
    return x.step("pow", exponent)


def _clamp(x: Value, min: Any = None, max: Any = None) -> Value:
    x = x if min is None else x.step("maximum", min)
    return x if max is None else x.step("minimum", max)


def _extreme(name: str) -> Callable[..., Value]:
    def function(x: Value, other: Any = None, dim: Any = None, keepdim: Any = None) -> Value:
        if type(other) is not type(x):
            raise TypeError(f"epilogue uses `{name[:3]}` as a reduction; use clamp or {name}")
        return x.step(name, other)

    return function


def _cast(x: Value, dtype: Any) -> Value:
    if type(dtype) is type(x):
        dtype = dtype.dtype
    if dtype == torch.bool:
        return x != 0
    if dtype == x.steps.dtype == torch.float64:
        return x if x.dtype == dtype else x * 1  # A step of its own ends an earlier cast.
    for name, each in CASTS.items():
        if each.torch == dtype:
            return x.step(name, dtype=dtype)
    raise TypeError(f"epilogue casts to {dtype}; it can cast to fp32, fp16, bf16, fp8 and int8")


def _bitwise(symbol: str, name: str) -> Callable[..., Value]:
    """Values have no bits to work on, so these operators take only the results of comparisons."""

    def function(x: Value, other: Any = None) -> Value:
        given = (x,) if other is None else (x, other)
        for each in given:
            if "bool" not in str(x.like(each).dtype):  # NumPy's too
                raise TypeError(f"epilogue uses `{symbol}` on a number; it takes only bools")
        return FUNCTIONS[name](*given)

    return function


def _greater(x: Value, other: Any) -> Value:
    """torch.compile cannot follow `x > other` if it has made `other` symbolic."""
    return x.like(other).step("lt", x)


def _elu(x: Value, exponent: Value, alpha: Any) -> Value:
    return _choose(x > 0, x, exponent.step("expm1") * alpha)


def _softplus(x: Value, beta: Any = 1.0, threshold: Any = 20.0) -> Value:
    return _choose(_greater(x * beta, threshold), x, (x * beta).step("exp").step("log1p") / beta)


def _gelu(x: Value, approximate: str = "none") -> Value:
    if approximate not in ("none", "tanh"):
        raise ValueError(f"epilogue's gelu has approximate={approximate!r}; use 'none' or 'tanh'")
    return x.step("gelu" if approximate == "none" else "gelu_tanh")


def _hardsigmoid(x: Value) -> Value:
    return _clamp(x + 3, 0, 6) * (1 / 6)


FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{name: _unary(name) for name in (*UNARY, "relu", "silu")},
    **{name: _step(name) for name in BINARY},
    # Arithmetic
    "add": _scaled("add"),
    "sub": _scaled("sub"),
    "pow": _power,
    "pos": lambda x: x,
    "square": lambda x: x * x,
    "exp2": lambda x: (x * math.log(2)).step("exp"),
    "log2": lambda x: x.step("log") * (1 / math.log(2)),
    "log10": lambda x: x.step("log") * (1 / math.log(10)),
    "sign": lambda x: (x > 0) - (x < 0),
    "lerp": lambda x, end, weight: x + (end - x) * weight,
    "addcmul": lambda x, tensor1, tensor2, value=1: x + x.like(tensor1) * tensor2 * value,
    # Comparisons and choices
    "gt": _greater,
    "ge": lambda x, other: x.like(other).step("le", x),
    "logical_and": lambda x, other: (x != 0).step("mul", x.like(other) != 0, dtype=torch.bool),
    "logical_or": lambda x, other: (x != 0).step("maximum", x.like(other) != 0, dtype=torch.bool),
    "logical_xor": lambda x, other: (x != 0) != (x.like(other) != 0),
    "logical_not": lambda x: x == 0,
    "and": _bitwise("&", "logical_and"),
    "or": _bitwise("|", "logical_or"),
    "xor": _bitwise("^", "logical_xor"),
    "invert": _bitwise("~", "logical_not"),
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
    "where": lambda condition, input, other: _choose(condition, input, other),
    "masked_fill": lambda x, mask, value: _choose(x.like(mask), value, x),
    "clamp": _clamp,
    "clamp_min": lambda x, min: _clamp(x, min),
    "clamp_max": lambda x, max: _clamp(x, None, max),
    "max": _extreme("maximum"),
    "min": _extreme("minimum"),
    "zeros_like": lambda x: x.like(0),
    "ones_like": lambda x: x.like(1),
    "full_like": lambda x, fill_value: x.like(fill_value),
    # Casts
    "to": _cast,
    "float": lambda x: _cast(x, torch.float32),
    "double": lambda x: _cast(x, torch.float64),
    "half": lambda x: _cast(x, torch.float16),
    "bfloat16": lambda x: _cast(x, torch.bfloat16),
    "bool": lambda x: x != 0,
    # Activations
    "gelu": _gelu,
    "elu": lambda x, alpha=1.0: _elu(x, x, alpha),
    "celu": lambda x, alpha=1.0: _elu(x, x / alpha, alpha),
    "selu": lambda x: _elu(x, x, SELU_ALPHA) * SELU_SCALE,
    "leaky_relu": lambda x, negative_slope=0.01: _choose(x > 0, x, x * negative_slope),
    "relu6": lambda x: _clamp(x, 0, 6),
    "hardtanh": lambda x, min_val=-1.0, max_val=1.0: _clamp(x, min_val, max_val),
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda x: x * _hardsigmoid(x),
    "softplus": _softplus,
    "mish": lambda x: x * _softplus(x).step("tanh"),
    "log_sigmoid": lambda x: _clamp(x, None, 0) - (-abs(x)).step("exp").step("log1p"),
    "softsign": lambda x: x / (abs(x) + 1),
    "tanhshrink": lambda x: x - x.step("tanh"),
    "softshrink": lambda x, lambd=0.5: x - _clamp(x, -lambd, lambd),
    "hardshrink": lambda x, lambd=0.5: _choose(abs(x).step("le", lambd), 0, x),
    "threshold": lambda x, threshold, value: _choose(x.step("le", threshold), value, x),
}
# These take `inplace` after their other parameters.
IN_PLACE = (
    *("relu", "silu", "elu", "celu", "selu", "leaky_relu", "relu6", "hardtanh", "hardsigmoid"),
    *("hardswish", "mish", "threshold"),
)
SYNONYMS = {
    "div": ("truediv", "divide", "true_divide"),
    "mul": ("multiply",),
    "sub": ("subtract",),
    "neg": ("negative",),
    "clamp": ("clip",),
    "sigmoid": ("expit",),
    "to": ("type", "type_as"),
}
FUNCTIONS |= {other: FUNCTIONS[name] for name, others in SYNONYMS.items() for other in others}
