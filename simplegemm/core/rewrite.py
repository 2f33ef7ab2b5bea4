"""Problems in terms of other problems that a kernel finds easier."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from .dtypes import DType
from .problem import MAX_SIZE, VECTOR_BYTES, Buffer, Matrix, Problem, round_up

CACHE_LINE_BYTES = 128


def swap(problem: Problem) -> Problem:
    """The same product, read as C.T = B @ A.T."""
    return replace(
        problem,
        a=problem.b,
        b=problem.a,
        c=problem.c.transposed,
        bias=problem.bias and problem.bias.transposed,
        scale_a=problem.scale_b,
        scale_b=problem.scale_a,
    )


def with_row_major_c(problem: Problem) -> Problem:
    return problem if problem.c.is_row_major else swap(problem)


def merge_batches(problem: Problem) -> Problem:
    """Join batch dimensions that step through memory as one, and fold a shared B's into M."""
    matrices = problem.batched
    dimensions: list[tuple[int, tuple[int, ...]]] = []  # size, and the stride in each matrix
    for axis, size in enumerate(problem.batch):
        strides = tuple(matrix.batch_strides[axis] for matrix in matrices.values())
        if dimensions and dimensions[-1][1] == tuple(stride * size for stride in strides):
            dimensions[-1] = (dimensions[-1][0] * size, strides)
        elif size != 1:
            dimensions.append((size, strides))
    merged = {
        name: replace(matrix, batch_strides=tuple(strides[which] for _, strides in dimensions))
        for which, (name, matrix) in enumerate(matrices.items())
    }
    batch = tuple(size for size, _ in dimensions)
    return _fold_batch_into_rows(_with(problem, batch, merged))


def _fold_batch_into_rows(problem: Problem) -> Problem:
    if not problem.batch or (problem.bias and problem.bias.strides[0]):
        return problem
    m, rows = problem.m, problem.m * problem.batch[-1]
    folded = {}
    for name, matrix in problem.batched.items():
        *outer, step = matrix.batch_strides
        folded[name] = replace(matrix, batch_strides=tuple(outer))
        if name in ("b", "scale_b"):
            if step:
                return problem
        elif rows > MAX_SIZE or (m > 1 and step != m * matrix.strides[0]):
            return problem
        else:
            shape, strides = (rows, matrix.shape[1]), (step // m, matrix.strides[1])
            folded[name] = replace(folded[name], shape=shape, strides=strides)
    if problem.bias:
        folded["bias"] = replace(problem.bias, shape=(rows, problem.n))
    return _with(problem, problem.batch[:-1], folded)


def _with(problem: Problem, batch: tuple[int, ...], matrices: dict[str, Any]) -> Problem:
    return replace(problem, batch=batch, **matrices)


@dataclass(frozen=True)
class HostLoop:
    """Batch dimensions that a kernel has no room for: the host launches once for each index."""

    sizes: tuple[int, ...] = ()
    byte_strides: tuple[tuple[Buffer, tuple[int, ...]], ...] = ()

    def moved(self, addresses: list[int]) -> Iterator[list[int]]:
        """The addresses for each launch."""
        for index in product(*map(range, self.sizes)):
            own = list(addresses)
            for buffer, strides in self.byte_strides:
                own[buffer] += sum(map(int.__mul__, index, strides))
            yield own


def peel_batches(problem: Problem, keep: int) -> tuple[Problem, HostLoop]:
    """Leave the `keep` largest batch dimensions to the kernel, and the others to the host."""
    axes = sorted(range(len(problem.batch)), key=lambda axis: -problem.batch[axis])
    inner, outer = sorted(axes[:keep]), sorted(axes[keep:])
    peeled, byte_strides = {}, []
    for name, matrix in problem.batched.items():
        steps = tuple(matrix.batch_strides[axis] * matrix.dtype.size for axis in outer)
        byte_strides.append((matrix.buffer, steps))
        peeled[name] = replace(
            matrix,
            batch_strides=tuple(matrix.batch_strides[axis] for axis in inner),
            alignment=math.gcd(matrix.alignment, *steps),
        )
    host_loop = HostLoop(tuple(problem.batch[axis] for axis in outer), tuple(byte_strides))
    return _with(problem, tuple(problem.batch[axis] for axis in inner), peeled), host_loop


class Workspace:
    """Lays out a call's scratch memory."""

    def __init__(self) -> None:
        self.size = 0

    def reserve(self, size: int) -> int:
        offset, self.size = self.size, round_up(self.size + size, CACHE_LINE_BYTES)
        return offset

    def matrix(
        self, dtype: DType, shape: tuple[int, int], batch: tuple[int, ...], row_major: bool = True
    ) -> Matrix:
        """Room for matrices with aligned rows, or aligned columns."""
        if not row_major:
            return self.matrix(dtype, shape[::-1], batch).transposed
        row_bytes = shape[1] * dtype.size
        # Rows that start on a cache line load faster; short rows are not worth the padding.
        step = CACHE_LINE_BYTES if row_bytes >= 8 * CACHE_LINE_BYTES else VECTOR_BYTES
        pitch = round_up(row_bytes, step) // dtype.size
        batch_strides = tuple(
            math.prod(batch[axis + 1 :]) * shape[0] * pitch if size > 1 else 0
            for axis, size in enumerate(batch)
        )
        offset = self.reserve(math.prod(batch) * shape[0] * pitch * dtype.size)
        strides = (pitch, 1)
        return Matrix(dtype, shape, strides, batch_strides, VECTOR_BYTES, Buffer.WORKSPACE, offset)


def stored_batch(matrix: Matrix, batch: tuple[int, ...]) -> tuple[int, ...]:
    """The batch sizes without broadcasting, so that a shared matrix is copied once."""
    pairs = zip(batch, matrix.batch_strides, strict=True)
    return tuple(size if stride else 1 for size, stride in pairs)


def stored_bytes(matrix: Matrix, batch: tuple[int, ...]) -> int:
    return math.prod((*stored_batch(matrix, batch), *matrix.shape, matrix.dtype.size))
