"""The hashable description of one GEMM: sizes, types and strides, but no addresses."""

import math
from dataclasses import dataclass, replace
from enum import IntEnum

from .dtypes import DType

ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu")
VECTOR_BYTES = 16  # the widest load, and the alignment that TMA needs
MAX_SIZE = 2**31 - 2**16  # of M, N, K and the batch: rounded up to tiles, they still fit an int32


class Buffer(IntEnum):
    """Positions in the list of addresses that a call hands to its plan."""

    A = 0
    B = 1
    C = 2
    BIAS = 3
    WORKSPACE = 4
    SCALE_A = 5
    SCALE_B = 6


@dataclass(frozen=True)
class Matrix:
    """Where a batch of matrices lies. Strides count elements, and are 0 along a size of 1."""

    dtype: DType
    shape: tuple[int, int]
    strides: tuple[int, int]
    batch_strides: tuple[int, ...]
    alignment: int  # of the first element, in bytes, up to VECTOR_BYTES
    buffer: Buffer
    offset: int = 0  # bytes from the buffer's address
    conjugated: bool = False  # the values are the conjugates of what memory holds

    @property
    def transposed(self) -> "Matrix":
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    @property
    def is_aligned_by_rows(self) -> bool:
        """Whether every row is contiguous and starts on a 16-byte boundary."""
        steps = (self.strides[0], *self.batch_strides)
        return (
            (self.strides[1] == 1 or self.shape[1] == 1)
            and self.alignment == VECTOR_BYTES
            and all(step * self.dtype.size % VECTOR_BYTES == 0 for step in steps)
        )

    @property
    def has_whole_vectors(self) -> bool:
        """Whether rows can be written 16 bytes at a time, as TMA does. Workspace is padded."""
        ends_evenly = self.shape[1] * self.dtype.size % VECTOR_BYTES == 0
        return self.is_aligned_by_rows and (ends_evenly or self.buffer == Buffer.WORKSPACE)

    @property
    def is_aligned(self) -> bool:
        return self.is_aligned_by_rows or self.transposed.is_aligned_by_rows

    @property
    def is_row_major(self) -> bool:
        """Whether memory is better walked along rows than along columns."""
        if self.is_aligned:
            return self.is_aligned_by_rows
        between_rows, along_row = (stride or math.inf for stride in self.strides)
        return along_row <= between_rows

    @property
    def pitch_bytes(self) -> int:
        """From one row to the next, or from one column to the next if those are contiguous."""
        return self.strides[0 if self.is_row_major else 1] * self.dtype.size


@dataclass(frozen=True)
class Problem:
    """C = activation(alpha * (scale_a * A) @ (scale_b * B).T + beta * C + bias).

    `alpha=0` arrives as K = 0.
    """

    batch: tuple[int, ...]
    a: Matrix  # M x K
    b: Matrix  # N x K
    c: Matrix  # M x N
    bias: Matrix | None = None  # M x N, with a zero stride
    reads_c: bool = False
    activation: str | None = None
    scale_a: Matrix | None = None  # M x 1
    scale_b: Matrix | None = None  # N x 1
    precision: str | None = None  # None: the type's default, which for fp32 is "ieee"

    @property
    def batched(self) -> dict[str, Matrix]:
        """The matrices that have batch strides, by their field's name."""
        names = ("a", "b", "c", "scale_a", "scale_b")
        return {name: matrix for name in names if (matrix := getattr(self, name))}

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
    def is_scaled(self) -> bool:
        return self.scale_a is not None or self.scale_b is not None

    @property
    def is_fused(self) -> bool:
        return self.reads_c or self.bias is not None or self.activation is not None

    @property
    def layout(self) -> str:
        """The contiguous dimension of A, then of B: "kk", "kn", "mk" or "mn"."""
        return ("k" if self.a.is_row_major else "m") + ("k" if self.b.is_row_major else "n")

    def __str__(self) -> str:
        batch = "".join(f"{size} x " for size in self.batch)
        extras = ["beta"] * self.reads_c + ["bias"] * (self.bias is not None)
        extras += ["scales"] * self.is_scaled
        extras += [word for word in (self.activation, self.precision) if word]
        inputs = " x ".join(dict.fromkeys((self.a.dtype.name, self.b.dtype.name)))
        types = f"{inputs} -> {self.c.dtype}"
        sizes = f"{batch}{self.m}x{self.n}x{self.k}"
        return ", ".join([f"{sizes} {types}", f"layout {self.layout}", *extras])


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step
