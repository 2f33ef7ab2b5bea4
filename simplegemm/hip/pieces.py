"""Cuts a problem into launches that fit composable_kernel's 32-bit offsets and HIP's grid."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from ..configs.base import MAX_PARTIAL_SUM_BYTES
from ..configs.gfx import pitch_bytes
from ..core.operand import Operand
from ..core.problem import Problem, ceil_div, round_up

# CK masks a store past C's edge by adding 2^31 to its byte offset. If the offset were itself 2^31
# or more, the sum would wrap into C. So whole tiles, not only the elements, must end below it.
MAX_BYTES = 2**31 - 2**12
TALLEST_TILE = 256
MAX_SIDE = 2**20  # keeps a grid's threads below 2^32
MAX_BATCH = 2**15  # a grid's z is 16 bits


class Limits(NamedTuple):
    batch: int
    rows: int
    columns: int


def has_contiguous_rows(matrix: Operand) -> bool:
    return matrix.strides[1] == 1 or matrix.shape[1] == 1


def can_load(matrix: Operand) -> bool:
    """Whether CK reads this A or B in place. Cutting rows does not shorten an MN-major one."""
    if matrix.is_row_major:
        return has_contiguous_rows(matrix)
    columns = matrix.transposed
    fits = columns.shape[0] * pitch_bytes(columns) <= MAX_BYTES
    # With K = 1 an operand is in every layout, and should not need a library for a second one.
    is_wide = matrix.shape[1] > 1
    return matrix.dtype.size == 2 and has_contiguous_rows(columns) and fits and is_wide


def can_store(c: Operand) -> bool:
    return has_contiguous_rows(c) and _rows_of_c(c) >= TALLEST_TILE


def direct_limits(problem: Problem) -> Limits:
    """For launches that write C themselves."""
    batch, rows, columns = _load_limits(problem)
    batch = batch if all(_has_narrow_batch(each) for each, _ in problem.operands()) else 1
    return Limits(batch, min(rows, _rows_of_c(problem.c)), columns)


def staged_limits(problem: Problem, slices: int) -> Limits:
    """For launches that write `slices` partial sums of each element to the workspace."""
    batch, rows, columns = _load_limits(problem)
    room = MAX_PARTIAL_SUM_BYTES // (problem.a.dtype.sum_type.size * slices)
    columns = min(columns, _power_of_two(room // min(problem.m, TALLEST_TILE)))
    pitch = round_up(min(columns, problem.n), 32)
    if problem.m * pitch > room:
        rows = min(rows, _power_of_two(room // pitch))
    return Limits(min(batch, room // (min(rows, problem.m) * pitch)), rows, columns)


def cut_output(problem: Problem, limits: Limits) -> Iterator[Problem]:
    """The first piece is the largest."""
    sizes = (problem.batch_count, problem.m, problem.n)
    for batch, rows, columns in product(*map(_ranges, sizes, limits)):
        yield _piece(problem, batch, m=rows, n=columns, k=range(problem.k))


def slice_length(k: int, splits: int, tile_k: int) -> int:
    return round_up(ceil_div(k, splits), tile_k)


def cut_k(problem: Problem, length: int) -> Iterator[Problem]:
    """Split-K without atomics: the full slices run as one batch, and a shorter last one alone.

    C's batch stride leads from one slice's sums to the next.
    """
    a, b = (
        each._replace(batch_strides=(length * each.strides[1],)) for each in (problem.a, problem.b)
    )
    sliced = problem._replace(a=a, b=b)
    full, rest = divmod(problem.k, length)
    for slices, k in ((range(full), length), (range(full, full + bool(rest)), rest)):
        if slices:
            yield _piece(sliced, slices, m=range(problem.m), n=range(problem.n), k=range(k))


def _load_limits(problem: Problem) -> Limits:
    rows, columns = (
        min(MAX_SIDE, _power_of_two(MAX_BYTES // pitch_bytes(matrix)))
        for matrix in (problem.a, problem.b)
    )
    is_narrow = _has_narrow_batch(problem.a) and _has_narrow_batch(problem.b)
    return Limits(MAX_BATCH if is_narrow else 1, rows, columns)


def _rows_of_c(c: Operand) -> int:
    pitch = max(c.strides[0], min(c.shape[1], MAX_SIDE)) * c.dtype.size
    return _power_of_two(MAX_BYTES // pitch)


def _has_narrow_batch(matrix: Operand) -> bool:
    return all(stride < 2**31 for stride in matrix.batch_strides)


def _power_of_two(most: int) -> int:
    """Pieces of such a size end on tile and vector boundaries. One row always fits."""
    return 1 << max(most.bit_length() - 1, 0)


def _ranges(size: int, step: int) -> list[range]:
    return [range(start, min(start + step, size)) for start in range(0, size, step)]


def _piece(problem: Problem, batch: range, **spans: range) -> Problem:
    """`spans` are along m, n and k. A size of 1 gets a stride of 0, which fits any integer."""

    def part(operand: Operand, axes: str) -> Operand:
        rows, columns = (spans[axis] for axis in axes)
        (batch_stride,) = operand.batch_strides or (0,)
        row_stride, column_stride = operand.strides
        first = batch.start * batch_stride + rows.start * row_stride + columns.start * column_stride
        return operand._replace(
            shape=(len(rows), len(columns)),
            strides=(row_stride * (len(rows) > 1), column_stride * (len(columns) > 1)),
            batch_strides=(batch_stride,) if len(batch) > 1 else (),
            offset=operand.offset + operand.dtype.bytes(first),
        )

    return problem.map(part, (len(batch),) if len(batch) > 1 else ())
