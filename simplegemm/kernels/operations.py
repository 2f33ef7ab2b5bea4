"""The steps of an epilogue's program, on a few values in registers at a time."""

import operator
from collections.abc import Callable
from functools import partial

import cutlass
from cutlass import Float32, Int8, cute

from ..core.program import ACTIVATIONS, CASTS
from . import activations
from .common import numeric

Values = cute.TensorSSA
COMPARISONS = {"lt": operator.lt, "le": operator.le, "eq": operator.eq, "ne": operator.ne}
# With its rounding spelled out, a sum is never fused with a product, so all kernels round alike.
add = partial(cute.math.add, rounding=cute.math.RoundingMode.NEAREST_EVEN)
EXACT: dict[str, Callable[..., Values]] = {
    "add": add,
    "sub": lambda x, y: add(x, cute.math.neg(y)),
    "mul": operator.mul,
    "div": operator.truediv,
    "reciprocal": lambda x: cute.full_like(x, 1) / x,
    "sigmoid": lambda x: cute.full_like(x, 1) / (cute.math.exp(cute.math.neg(x)) + 1),
    "minimum": partial(cute.math.min, propagate_nan=True),
    "maximum": partial(cute.math.max, propagate_nan=True),
    "round": cute.math.roundeven,
    "where": lambda condition, x, y: cute.where(condition == 0, y, x),
}
# Within two units in the last place of fp32. The exact ones branch, and take several times as long.
QUICK: dict[str, Callable[..., Values]] = {
    "div": partial(cute.math.div, full=True),
    "reciprocal": partial(cute.math.rcp, approx=True),
    "sqrt": partial(cute.math.sqrt, approx=True),
    "sigmoid": lambda x: elementwise(activations.sigmoid, x),
}


def elementwise(function: Callable, values: Values) -> Values:
    results = cute.make_rmem_tensor(values.shape, values.dtype)
    for i in range(cute.size(results)):
        results[i] = function(values[i])
    return results.load()


def activate(activation: str | None, values: Values) -> Values:
    return elementwise(getattr(activations, activation), values) if activation else values


def operation(
    wide: type[cutlass.Numeric], convert: Callable, name: str, *operands: Values
) -> Values:
    """A cast's result keeps its narrow type until a later step reads it."""
    x, *others = (convert(each, wide) for each in operands)
    if name in ACTIVATIONS:
        return activate(name, x)
    if name in COMPARISONS:
        return cute.where(COMPARISONS[name](x, *others), cute.full_like(x, 1), cute.full_like(x, 0))
    if name in CASTS:
        if (narrow := numeric(CASTS[name])) is Int8:
            x = cute.math.clamp(x, cute.full_like(x, -128), cute.full_like(x, 127))
        return convert(x, narrow)
    table = EXACT | QUICK if wide is Float32 else EXACT
    return (table.get(name) or getattr(cute.math, name))(x, *others)
