"""Where a thread's patch of C lies, and its loads of A and B."""

from itertools import product
from typing import Any, NamedTuple

import cutlass
from cutlass import Float32, Float64, Int32, Int64, Uint8, Uint16, Uint32, cute

from ...core.dtypes import BF16, FP64, DType
from ...core.problem import ceil_div
from ..common import divide, element, numeric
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
    policy: Int64 | None


def open_stream(
    dtype: DType,
    side: Side,
    view: View,
    size: Int32,
    lines: Lines,
    batch: Batch,
    policy: Int64 | None,
) -> Stream:
    """Rows past the edge read the edge."""
    (height, depth), number_bytes = side.load, numeric(dtype).width // 8
    matrix = element(numeric(dtype), view, 0, 0, batch).toint()
    rows = (cutlass.min(lines.at(i, side), size - height) for i in range(0, side.rows, height))
    starts = [matrix + times(row, view.strides.row * number_bytes) for row in rows]
    step = Int64(dtype.size) if depth > 1 else view.strides.column * number_bytes
    return Stream(dtype, side, starts, step, policy)


def times(index: Int32, stride: Int64) -> Int64:
    """For an index that is never negative, which halves the instructions."""
    return Int64(Uint32(index)) * stride


def make_chunk(stream: Stream, chunk: int) -> cute.Tensor:
    """Registers for a chunk, as (word, load along K, load down the rows)."""
    (height, depth), word = stream.side.load, Float64 if stream.dtype.sum_type is FP64 else Uint32
    words = ceil_div(stream.dtype.bytes(height * depth), word.width // 8)
    return cute.make_rmem_tensor((words, chunk // depth, len(stream.starts)), word)


def load_chunk(stream: Stream, offset: Int64, words: cute.Tensor) -> None:
    """Only a vector is known to be aligned."""
    (height, depth), (count, loads, _) = stream.side.load, words.shape
    bits = min(stream.dtype.bits * height * depth, words.element_type.width)
    length = min(count, 128 // bits) if stream.side.is_aligned else 1
    for (i, start), k, first in product(
        enumerate(stream.starts), range(loads), range(0, count, length)
    ):
        address = start + (offset + k * depth * stream.step) + first * bits // 8
        for at, word in enumerate(load(address, stream.policy, words.element_type, length, bits)):
            words[first + at, k, i] = word


def load(address: Int64, policy: Int64 | None, word: type, count: int, bits: int) -> tuple:
    """Written as PTX, because the DSL's loads take no eviction policy for L2."""
    targets, vector = ", ".join(f"{{$w{i}}}" for i in range(count)), f".v{count}" * (count > 1)
    hint, last = ("", "") if policy is None else (".L2::cache_hint", ", {$r1}")
    words = cute.arch.inline_ptx(
        f"ld.global{hint}{vector}.b{bits} {{ {targets} }}, [{{$r0}}]{last};",
        write_only_types=[word] * count,
        read_only_args=[address] if policy is None else [address, policy],
    )
    return words if count > 1 else (words,)


def factors(stream: Stream, words: cute.Tensor, k: int) -> list[list]:
    """For each row, the parts of its term `k`. Widening them late saves registers."""
    dtype, (height, depth), parts = stream.dtype, stream.side.load, 1 + stream.dtype.is_complex

    def number(row: int, part: int) -> cutlass.Numeric:
        index = (row % height + k % depth) * parts + part
        at, shift = divmod(index * numeric(dtype).width, words.element_type.width)
        return widen(dtype, words[at, k // depth, row // height], shift)

    return [[number(row, part) for part in range(parts)] for row in range(stream.side.rows)]


def widen(dtype: DType, word: Any, shift: int) -> cutlass.Numeric:
    """The number whose lowest bit is at `shift`."""
    if dtype.size >= 4:
        return word if dtype.sum_type is FP64 else word.bitcast(Float32)
    if dtype is BF16:  # The compiler would spend two instructions on a high half.
        return Uint32(word & 0xFFFF0000 if shift else word << 16).bitcast(Float32)
    narrow = (Uint16 if dtype.size == 2 else Uint8)(word >> shift)
    return narrow.bitcast(numeric(dtype)).to(numeric(dtype.sum_type))
