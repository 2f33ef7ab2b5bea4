"""The hashable description of one GEMM: sizes, types and strides, but no addresses."""

import math
from collections.abc import Callable
from typing import NamedTuple

from .dtypes import Precision
from .epilogue import ACTIVATIONS, Epilogue, Fusion, Scalar, Terms
from .operand import VECTOR_BYTES, Operand

__all__ = ["ACTIVATIONS", "MAX_SIZE", "VECTOR_BYTES", "Problem", "ceil_div", "round_up"]

MAX_SIZE = 2**31 - 2**16  # of M, N, K and the batch: rounded up to tiles, they still fit an int32


class Groups(NamedTuple):
    """The batch's entries each take one range of an axis. The buffer "groups" has their ends."""

    axis: str  # "m", "n" or "k"
    stride: int  # from one end to the next


class Problem(NamedTuple):
    """C = epilogue(A @ B.T). `alpha=0` arrives as K = 0."""

    batch: tuple[int, ...]
    a: Operand  # M x K
    b: Operand  # N x K
    c: Operand  # M x N
    epilogue: Epilogue = Epilogue(Scalar.ALPHA)
    precision: Precision = Precision.NATIVE
    batch_invariant: bool = False  # a row of C must not depend on how many others there are
    gate: Operand | None = None  # N x K: a second product, for the epilogue's program
    groups: Groups | None = None

    def operands(self) -> list[tuple[Operand, str]]:
        """Every operand, scale and array of the epilogue, with its axes: "mk", "nk" or "mn"."""
        found = [(self.a, "mk"), (self.b, "nk"), (self.c, "mn")]
        found += [(self.gate, "nk")] if self.gate else []
        found += [(operand.scale, axes) for operand, axes in found if operand.scale]
        own = self.epilogue
        others = (*own.inputs.values(), own.gate_bias, *own.arrays, *own.outputs)
        return found + [(operand, "mn") for operand in others if operand]

    def map(self, change: Callable[[Operand, str], Operand], batch: tuple[int, ...]) -> "Problem":
        """The problem of this batch, with `change` applied to each of `operands()`."""

        def changed(operand: Operand, axes: str) -> Operand:
            if operand.scale is None:
                return change(operand, axes)
            return change(operand, axes)._replace(scale=change(operand.scale, axes))

        return self._replace(
            batch=batch,
            a=changed(self.a, "mk"),
            b=changed(self.b, "nk"),
            c=change(self.c, "mn"),
            epilogue=self.epilogue.map(lambda each: change(each, "mn")),
            gate=self.gate and changed(self.gate, "nk"),
        )

    def resized(self, **sizes: int) -> "Problem":
        """With another m, n or k, and the same strides."""

        def changed(operand: Operand, axes: str) -> Operand:
            rows, columns = operand.shape
            return operand._replace(shape=(sizes.get(axes[0], rows), sizes.get(axes[1], columns)))

        return self.map(changed, self.batch)

    @property
    def factors(self) -> list[Operand]:
        """What the main loop reads."""
        return [self.a, self.b, self.gate] if self.gate else [self.a, self.b]

    def with_factors(self, factors: list[Operand]) -> "Problem":
        return self._replace(a=factors[0], b=factors[1], gate=factors[2] if self.gate else None)

    def plain_product(self, a: Operand, b: Operand, c: Operand) -> "Problem":
        """Of these operands, with no epilogue."""
        a, b = a._replace(scale=a.block_scale), b._replace(scale=b.block_scale)
        return self._replace(a=a, b=b, c=c, epilogue=Epilogue())

    @property
    def vectors(self) -> dict[str, Operand]:
        """Those of `roles.VECTORS` that are given, as M x N operands with a zero stride."""
        scales = {"scale_a": self.scale_a, "scale_b": self.scale_b and self.scale_b.transposed}
        given = {name: each._replace(shape=self.c.shape) for name, each in scales.items() if each}
        return self.epilogue.inputs | given

    @property
    def gate_product(self) -> "Problem":
        """With the gate's weight, scale and bias in the places of B's."""
        assert self.gate
        epilogue = Epilogue(self.epilogue.alpha, bias=self.epilogue.gate_bias)
        return self._replace(b=self.gate, epilogue=epilogue, gate=None)

    @property
    def terms(self) -> Terms:
        inputs = self.epilogue.inputs.items()
        vectors = [(name, "row" if each.strides[0] else "column") for name, each in inputs]
        if self.is_scaled:  # one kernel serves either scale alone, and both
            varies = self.scale_b and self.scale_b.strides[0]
            vectors += [("scale_a", "row"), ("scale_b", "column" if varies else "row")]
        is_aligned = all(each.has_whole_vectors for each in self.results)
        of_gate = self.gate_product.terms.vectors if self.gate else ()
        own = (self.reads_c, self.activation, tuple(vectors))
        return Terms(*own, not is_aligned, of_gate, self.fusion)

    @property
    def fusion(self) -> Fusion | None:
        if not (program := self.epilogue.program):
            return None
        arrays = tuple((each.dtype, _kind_of(each)) for each in self.epilogue.arrays)
        outputs = tuple(each.dtype for each in self.epilogue.outputs)
        return Fusion(program, arrays, outputs, bool(self.gate))

    @property
    def results(self) -> tuple[Operand, ...]:
        return (self.c, *self.epilogue.outputs)

    @property
    def result_shape(self) -> tuple[int, ...]:
        """Groups of rows share one matrix."""
        shares = self.groups and self.groups.axis != "k"
        return self.c.shape if shares else (*self.batch, *self.c.shape)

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
        return self.a.row_scale

    @property
    def scale_b(self) -> Operand | None:
        return self.b.row_scale

    @property
    def is_scaled(self) -> bool:
        return bool(self.scale_a or self.scale_b)

    @property
    def has_block_scales(self) -> bool:
        return bool(self.a.block_scale or self.b.block_scale)

    @property
    def is_fused(self) -> bool:
        return bool(
            self.reads_c or self.activation or self.epilogue.inputs or self.epilogue.program
        )

    @property
    def layout(self) -> str:
        """The contiguous dimension of A, then of B: "kk", "kn", "mk" or "mn"."""
        return ("k" if self.a.is_row_major else "m") + ("k" if self.b.is_row_major else "n")

    @property
    def layout_for_groups(self) -> str:
        """A group begins anywhere, so it is aligned only if its axis is not the contiguous one."""
        if not self.groups:
            return self.layout
        return "mn" if self.groups.axis == "k" else "k" + self.layout[1]

    def __str__(self) -> str:
        batch = "".join(f"{size} x " for size in self.batch)
        extras = ["beta"] * self.reads_c + [*self.epilogue.inputs] + ["scales"] * self.is_scaled
        extras += [word for word in (self.activation, self.precision) if word]
        extras += ["block scales"] * (self.has_block_scales and self.precision != Precision.BLOCKS)
        extras += [f"B is {self.b.packing}"] if self.b.packing else []
        extras += ["gate"] * bool(self.gate)
        extras += [f"epilogue `{self.epilogue.program}`"] * bool(self.epilogue.program)
        extras += [f"groups along {self.groups.axis.upper()}"] if self.groups else []
        extras += ["batch invariant"] * self.batch_invariant
        inputs = " x ".join(dict.fromkeys((self.a.dtype.name, self.b.dtype.name)))
        types = f"{inputs} -> {self.c.dtype}"
        sizes = f"{batch}{self.m}x{self.n}x{self.k}"
        return ", ".join([f"{sizes} {types}", f"layout {self.layout}", *extras])


def _kind_of(array: Operand) -> str:
    if not all(array.strides):
        return "column" if array.strides[1] else "row"
    return "matrix" if array.has_whole_vectors and array.dtype.size <= 4 else "strided"


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step
