"""What follows the product: its terms, and the one place where their arithmetic is written."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

from .operand import Operand
from .roles import EPILOGUE_INPUTS

ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu")


class Scalar(IntEnum):
    """A coefficient: a constant, or one that each call brings. A plan serves any value of those."""

    ZERO = 0
    ONE = 1
    ALPHA = 2
    BETA = 3

    def value_in(self, alpha: complex, beta: complex) -> complex:
        return (0.0, 1.0, alpha, beta)[self]


class Epilogue(NamedTuple):
    """Each input is M x N, with a zero stride. The default leaves the sums as they are."""

    alpha: Scalar = Scalar.ONE
    beta: Scalar = Scalar.ZERO
    activation: str | None = None
    bias: Operand | None = None

    @property
    def inputs(self) -> dict[str, Operand]:
        return {name: each for name in EPILOGUE_INPUTS if (each := getattr(self, name))}


class Terms(NamedTuple):
    """An epilogue as a kernel is compiled for it, if it works on whole tiles and cannot branch."""

    reads_c: bool = False
    activation: str | None = None
    # The name of each vector, and whether it has a value for each "row" or each "column".
    vectors: tuple[tuple[str, str], ...] = ()
    unaligned_c: bool = False


def apply(
    sums: Any,
    fma: Callable[[Any, Any, Any], Any],
    activate: Callable[[Any], Any],
    *,
    alpha: Any,
    beta: Any,
    old_c: Any = None,
    bias: Any = None,
    scale_a: Any = None,
    scale_b: Any = None,
) -> Any:
    """activation(alpha * scale_a * scale_b * sums + beta * old_c + bias).

    The values are a kernel's registers, or PyTorch tensors. An absent term is None.
    """
    # The scales go first: a huge and a tiny one must not overflow on their own.
    factor = alpha if scale_a is None else scale_a * scale_b * alpha
    added = bias
    if old_c is not None:
        added = old_c * beta if added is None else fma(old_c, beta, added)
    return activate(sums * factor if added is None else fma(sums, factor, added))
