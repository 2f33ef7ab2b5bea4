"""The hashable description of one GEMM: sizes, types and strides, but no addresses."""

import math
from collections.abc import Callable
from typing import NamedTuple

from .dtypes import Precision
from .epilogue import ACTIVATIONS, Epilogue, Scalar, Terms
from .operand import VECTOR_BYTES, Operand

__all__ = ["ACTIVATIONS", "MAX_SIZE", "VECTOR_BYTES", "Problem", "ceil_div", "round_up"]

MAX_SIZE = 2**31 - 2**16  # of M, N, K and the batch: rounded up to tiles, they still fit an int32


class Problem(NamedTuple):
    """C = epilogue(A @ B.T). `alpha=0` arrives as K = 0."""

    batch: tuple[int, ...]
    a: Operand  # M x K
    b: Operand  # N x K
    c: Operand  # M x N
    epilogue: Epilogue = Epilogue(Scalar.ALPHA)
    precision: Precision = Precision.NATIVE
    batch_invariant: bool = False  # a row of C must not depend on how many others there are

    def operands(self) -> list[tuple[Operand, str]]:
        """Every operand, scale and epilogue input, with its axes: "mk", "nk" or "mn"."""
        found = [(self.a, "mk"), (self.b, "nk"), (self.c, "mn")]
        found += [(operand.scale, axes) for operand, axes in found if operand.scale]
        return found + [(operand, "mn") for operand in self.epilogue.inputs.values()]

    def map(self, change: Callable[[Operand, str], Operand], batch: tuple[int, ...]) -> "Problem":
        """The problem of this batch, with `change` applied to each of `operands()`."""

        def changed(operand: Operand, axes: str) -> Operand:
            scale = operand.scale and change(operand.scale, axes)
            return change(operand, axes)._replace(scale=scale)

        inputs: dict = {name: change(each, "mn") for name, each in self.epilogue.inputs.items()}
        a, b, c = changed(self.a, "mk"), changed(self.b, "nk"), change(self.c, "mn")
        return self._replace(batch=batch, a=a, b=b, c=c, epilogue=self.epilogue._replace(**inputs))

    def plain_product(self, a: Operand, b: Operand, c: Operand) -> "Problem":
        """Of these operands, with no epilogue."""
        a, b = a._replace(scale=None), b._replace(scale=None)
        return self._replace(a=a, b=b, c=c, epilogue=Epilogue())

    @property
    def vectors(self) -> dict[str, Operand]:
        """Those of `roles.VECTORS` that are given, as M x N operands with a zero stride."""
        scales = {"scale_a": self.a.scale, "scale_b": self.b.scale and self.b.scale.transposed}
        given = {name: each._replace(shape=self.c.shape) for name, each in scales.items() if each}
        return self.epilogue.inputs | given

    @property
    def terms(self) -> Terms:
        inputs = self.epilogue.inputs.items()
        vectors = [(name, "row" if each.strides[0] else "column") for name, each in inputs]
        if self.is_scaled:  # one kernel serves either scale alone, and both
            varies = self.b.scale and self.b.scale.strides[0]
            vectors += [("scale_a", "row"), ("scale_b", "column" if varies else "row")]
        return Terms(self.reads_c, self.activation, tuple(vectors), not self.c.has_whole_vectors)

    @property
    def m(self) -> int:
        return self.c.shape[0]

    @property
    def n(self) -> int:
        return self.c.shape[1]

    @property
    def k(self) -> int:
        return self.a.shape[1]

    @property
    def batch_count(self) -> int:
        return math.prod(self.batch)

    @property
    def is_empty(self) -> bool:
        return self.batch_count * self.m * self.n == 0

    @property
    def reads_c(self) -> bool:
        return self.epilogue.beta != Scalar.ZERO

    @property
    def bias(self) -> Operand | None:
        return self.epilogue.bias

    @property
    def activation(self) -> str | None:
        return self.epilogue.activation

    @property
    def scale_a(self) -> Operand | None:
        return self.a.scale

    @property
    def scale_b(self) -> Operand | None:
        return self.b.scale

    @property
    def is_scaled(self) -> bool:
        return bool(self.a.scale or self.b.scale)

    @property
    def is_fused(self) -> bool:
        return bool(self.reads_c or self.activation or self.epilogue.inputs)

    @property
    def layout(self) -> str:
        """The contiguous dimension of A, then of B: "kk", "kn", "mk" or "mn"."""
        return ("k" if self.a.is_row_major else "m") + ("k" if self.b.is_row_major else "n")

    def __str__(self) -> str:
        batch = "".join(f"{size} x " for size in self.batch)
        extras = ["beta"] * self.reads_c + [*self.epilogue.inputs] + ["scales"] * self.is_scaled
        extras += [word for word in (self.activation, self.precision) if word]
        extras += ["batch invariant"] * self.batch_invariant
        inputs = " x ".join(dict.fromkeys((self.a.dtype.name, self.b.dtype.name)))
        types = f"{inputs} -> {self.c.dtype}"
        sizes = f"{batch}{self.m}x{self.n}x{self.k}"
        return ", ".join([f"{sizes} {types}", f"layout {self.layout}", *extras])


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step
