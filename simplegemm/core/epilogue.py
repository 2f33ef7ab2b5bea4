"""What follows the product: its terms, and the one place where their arithmetic is written."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from .dtypes import DType
from .operand import Operand
from .program import ACTIVATIONS, Program
from .roles import EPILOGUE_INPUTS

__all__ = ["ACTIVATIONS", "Epilogue", "Fusion", "Scalar", "Terms", "apply"]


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
    gate_bias: Operand | None = None
    # A program comes after the terms above, and then holds the activation too.
    program: Program | None = None
    arrays: tuple[Operand, ...] = ()  # that it reads
    outputs: tuple[Operand, ...] = ()  # that it writes, besides C

    @property
    def inputs(self) -> dict[str, Operand]:
        return {name: each for name in EPILOGUE_INPUTS if (each := getattr(self, name))}

    def map(self, change: Callable[[Operand], Operand]) -> "Epilogue":
        changed: dict = {name: change(each) for name, each in self.inputs.items()}
        if self.program:
            changed["gate_bias"] = self.gate_bias and change(self.gate_bias)
            changed["arrays"] = tuple(map(change, self.arrays))
            changed["outputs"] = tuple(map(change, self.outputs))
        return self._replace(**changed) if changed else self


@dataclass(frozen=True)
class Fusion:
    """A program as a kernel is compiled for it."""

    program: Program
    # Each has a value for each "row" or each "column", or is an aligned "matrix", or "strided".
    arrays: tuple[tuple[DType, str], ...]
    outputs: tuple[DType, ...]
    is_gated: bool

    @property
    def is_long(self) -> bool:
        """Whether a lane works on two sums, or two results, for each element."""
        return self.is_gated or bool(self.outputs)

    @property
    def matrices(self) -> list[int]:
        """The places of the arrays that have a value for each element."""
        return [at for at, (_, kind) in enumerate(self.arrays) if kind in ("matrix", "strided")]


class Terms(NamedTuple):
    """An epilogue as a kernel is compiled for it, if it works on whole tiles and cannot branch."""

    reads_c: bool = False
    activation: str | None = None
    # The name of each vector, and whether it has a value for each "row" or each "column".
    vectors: tuple[tuple[str, str], ...] = ()
    unaligned_c: bool = False  # or another of the results
    gate_vectors: tuple[tuple[str, str], ...] = ()
    fusion: Fusion | None = None

    @property
    def is_gated(self) -> bool:
        return bool(self.fusion and self.fusion.is_gated)

    @property
    def is_activated(self) -> bool:
        """Whether it does more than a few instructions' work on each element."""
        return self.activation not in (None, "relu") or self.fusion is not None

    def result_types(self, c: DType) -> tuple[DType, ...]:
        return (c, *self.fusion.outputs) if self.fusion else (c,)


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
