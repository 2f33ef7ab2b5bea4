"""The steps of an epilogue's program, on a few values in registers at a time."""

import operator
from collections.abc import Callable
from functools import partial

import cutlass
from cutlass import Float32, Int8, cute

from ..core.program import ACTIVATIONS, CASTS
from . import activations
from .activations import Real
from .common import numeric

Values = cute.TensorSSA


def _choose(condition: cutlass.Boolean, x: Real, y: Real) -> Real:
    return type(x)(cutlass.select_(condition, x, y))


def _comparison(holds: Callable) -> Callable[..., Real]:
    return lambda x, y: _choose(holds(x, y), type(x)(1), type(x)(0))


# With its rounding spelled out, a sum is never fused with a product, so all kernels round alike.
_add = partial(cute.math.add, rounding=cute.math.RoundingMode.NEAREST_EVEN)
# The other operations are in `cute.math`, by the same names.
EXACT: dict[str, Callable[..., Real]] = {
    **{name: getattr(activations, name) for name in ACTIVATIONS},
    **{name: _comparison(getattr(operator, name)) for name in ("lt", "le", "eq")},
    "ne": lambda x, y: _choose(x == y, type(x)(0), type(x)(1)),
    "add": _add,
    "sub": lambda x, y: _add(x, cute.math.neg(y)),
    "reciprocal": lambda x: type(x)(1) / x,
    "sigmoid": activations.sigmoid,
    "minimum": lambda x, y: _choose((x < y) | ~(x == x), x, y),
    "maximum": lambda x, y: _choose((x > y) | ~(x == x), x, y),
    "round": cute.math.roundeven,
    "where": lambda condition, x, y: _choose(condition == type(x)(0), y, x),
}
# Within two units in the last place of fp32. The exact ones branch, and take several times as long.
QUICK: dict[str, Callable[..., Real]] = {
    "div": partial(cute.math.div, full=True),
    "reciprocal": partial(cute.math.rcp, approx=True),
    "sqrt": partial(cute.math.sqrt, approx=True),
}


def _elementwise(function: Callable, x: Values, *others: Values) -> Values:
    results = cute.make_rmem_tensor(x.shape, x.dtype)
    for i in range(cute.size(results)):
        results[i] = function(x[i], *(each[i] for each in others))
    return results.load()


def activate(activation: str | None, values: Values) -> Values:
    return _elementwise(EXACT[activation], values) if activation else values


def operation(
    wide: type[cutlass.Numeric], convert: Callable, name: str, *operands: Values
) -> Values:
    """A cast's result keeps its narrow type until a later step reads it."""
    x, *others = (convert(each, wide) for each in operands)
    if name in CASTS:
        if (narrow := numeric(CASTS[name])) is Int8:
            x = _elementwise(lambda each: cute.math.clamp(each, wide(-128), wide(127)), x)
        return convert(x, narrow)
    table = EXACT | QUICK if wide is Float32 else EXACT
    return _elementwise(table.get(name) or getattr(cute.math, name), x, *others)
