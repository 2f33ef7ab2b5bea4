"""Where a thread's patch of C lies, and its loads of A and B."""

from itertools import product
from typing import Any, NamedTuple

import cutlass
from cutlass import Float32, Int32, Int64, Uint32

from ...core.dtypes import BF16, DType
from ..common import divide, element, numeric, pointer, vector_at
from ..direct_interface import Axis, Product, Side
from ..records import View

Batch = tuple[Int32, Int32]


class Lines(NamedTuple):
    """A patch's rows, or its columns. Those past the edge are summed, but never stored."""

    first: Int32
    pitch: Int32  # from one run to the next

    def at(self, index: Int32 | int, side: Side) -> Int32:
        return (
            self.first + (index >> side.run.bit_length() - 1) * self.pitch + (index & side.run - 1)
        )


class Patch(NamedTuple):
    rows: Lines
    columns: Lines
    batch: Batch


def locate(shared: Product, index: Int32, sides: tuple[Side, Side]) -> Patch:
    """Neighbouring threads get neighbouring runs, so that together they touch whole cache lines."""
    index, across = divide(index, shared.across.members)
    index, down = divide(index, shared.down.members)
    index, group_across = divide(index, shared.across.groups)
    index, group_down = divide(index, shared.down.groups)
    batch1, batch0 = divide(index, shared.batch0)
    # The last block's spare threads get rows past the edge of the last matrix.
    group_down = Int32(
        cutlass.select_(batch1 < shared.shape.batch1, group_down, shared.down.groups.value)
    )

    def lines(axis: Axis, group: Int32, member: Int32, side: Side) -> Lines:
        members = axis.members.value
        return Lines(group * members * side.rows + member * side.run, members * side.run)

    return Patch(
        lines(shared.down, group_down, down, sides[0]),
        lines(shared.across, group_across, across, sides[1]),
        (batch0, cutlass.min(batch1, shared.shape.batch1 - 1)),
    )


class Stream(NamedTuple):
    """A thread's reading of A or of B. Addresses and steps count bytes."""

    dtype: DType
    side: Side
    starts: list[Int64]  # of each load, at the start of K
    step: Int64  # from one term to the next


def open_stream(
    dtype: DType, side: Side, view: View, size: Int32, lines: Lines, batch: Batch
) -> Stream:
    """Rows past the edge read the edge."""
    (height, depth), number_bytes = side.load, numeric(dtype).width // 8
    matrix = element(numeric(dtype), view, 0, 0, batch).toint()
    rows = (cutlass.min(lines.at(i, side), size - height) for i in range(0, side.rows, height))
    starts = [matrix + times(row, view.strides.row * number_bytes) for row in rows]
    step = Int64(dtype.size) if depth > 1 else view.strides.column * number_bytes
    return Stream(dtype, side, starts, step)


def times(index: Int32, stride: Int64) -> Int64:
    """For an index that is never negative, which halves the instructions."""
    return Int64(Uint32(index)) * stride


def load_chunk(stream: Stream, chunk: int, offset: Int64) -> dict[tuple[int, int], Any]:
    """What each load brings, by its first row and term. Only a vector is known to be aligned."""
    (dtype, side, starts, step), loaded = stream, {}
    (height, depth), parts = side.load, 1 + dtype.is_complex
    for (i, start), k in product(enumerate(starts), range(0, chunk, depth)):
        at, count = pointer(numeric(dtype), start + (offset + k * step)), height * depth * parts
        if count == 1 or not side.is_aligned:
            loaded[i * height, k] = [vector_at(at + part, 1)[0] for part in range(parts)]
        elif dtype is BF16:
            loaded[i * height, k] = vector_at(pointer(Uint32, at.toint()), count // 2).load()
        else:
            loaded[i * height, k] = vector_at(at, count).load()
    return loaded


def factors(stream: Stream, loaded: dict, k: int) -> list[list]:
    """For each row, the parts of its term `k`. Widening them late saves registers."""
    (height, depth), parts = stream.side.load, 1 + stream.dtype.is_complex

    def number(row: int, part: int) -> cutlass.Numeric:
        source = loaded[row - row % height, k - k % depth]
        index = (row % height + k % depth) * parts + part
        if stream.dtype is not BF16 or height * depth == 1:
            return source[index].to(numeric(stream.dtype.sum_type))
        word = source[index // 2]  # The compiler would spend two instructions on a high half.
        return Uint32(word & 0xFFFF0000 if index % 2 else word << 16).bitcast(Float32)

    return [[number(row, part) for part in range(parts)] for row in range(stream.side.rows)]
