"""A block's threads go through a tile in the order of global memory.

So their accesses coalesce whatever the strides are. Each moves one element, or a run of them where
both memories have it as a vector.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, Uint32, cute

from ...configs.direct import STAGED_THREADS
from ...core.dtypes import DType
from ...core.operand import VECTOR_BYTES
from ...core.problem import ceil_div
from ..common import divide, vector_at
from ..direct_interface import Loop, Walk, run_of
from .patch import load, times, widen

BATCH, WIDENED_BATCH = 4, 12  # runs that a thread copies in one turn of a loop


class Spot(NamedTuple):
    is_inside: Boolean
    has_room: Boolean  # the same, found another way: there are too few predicates to keep them all
    address: Int64
    shared: Int32  # the same element's address in shared memory
    place: tuple[Int32, Int32, Int32]  # its matrix, row and column in the tile


def in_shared(dtype: type[cutlass.Numeric], address: Int32, length: int) -> cute.Tensor:
    return vector_at(cute.make_ptr(dtype, address, cutlass.AddressSpace.smem), length)


class Cursor(NamedTuple):
    """A thread's first element of a tile."""

    address: Int64
    shared: Int32
    place: tuple[Int32, Int32, Int32]  # along a walk's three axes


def open_cursor(walk: Walk, address: Int64, shared: Int32) -> Cursor:
    """From the tile's addresses. Spare threads get a matrix past the last."""
    rest, fast = divide(cute.arch.thread_idx()[0], walk.fast.threads)
    matrix, slow = divide(rest, walk.slow.threads)
    for index, loop in zip((matrix, fast, slow), walk[:3], strict=True):
        address, shared = address + times(index, loop.step), shared + index * loop.shared_step
    matrix = Int32(cutlass.select_(matrix < walk.matrices.threads.value, matrix, STAGED_THREADS))
    return Cursor(address, shared, (matrix, fast, slow))


@cute.jit
def visit_tile(
    walk: Walk,
    cursor: Cursor,
    sizes: tuple[Int32, Int32, Int32],
    visit: cutlass.Constexpr[Callable[[list[Spot]], None]],
    batch: cutlass.Constexpr[int],
) -> None:
    """`sizes` are the tile's matrices, rows and columns. `visit` gets `batch` spots at a time."""
    fast_size, slow_size = _ordered(walk, sizes[1], sizes[2])
    fast_size >>= walk.run_shift
    address, shared, matrix = cursor.address, cursor.shared, cursor.place[0]
    while matrix < sizes[0]:
        line, shared_line, fast = address, shared, cursor.place[1]
        while fast < fast_size:
            at, own, slow = line, shared_line, cursor.place[2]
            end = own + (slow_size - slow) * walk.slow.shared_step
            while slow < slow_size:
                spots: list[Spot] = []
                for _ in cutlass.range_constexpr(batch):
                    place = (matrix, *_ordered(walk, fast, slow))
                    spots = [*spots, Spot(slow < slow_size, own < end, at, own, place)]
                    at, own, slow = _hop(walk.slow, at, own, slow)
                visit(spots)
            line, shared_line, fast = _hop(walk.fast, line, shared_line, fast)
        address, shared, matrix = _hop(walk.matrices, address, shared, matrix)


def _hop(loop: Loop, address: Int64, shared: Int32, index: Int32) -> tuple[Int64, Int32, Int32]:
    return address + loop.hop, shared + loop.shared_hop, index + loop.threads.value


def _ordered(walk: Walk, first: Int32, second: Int32) -> tuple[Int32, Int32]:
    """From rows and columns to the fast and the slow axis, or back."""
    stays = walk.rows_are_fast != 0
    return Int32(cutlass.select_(stays, first, second)), Int32(
        cutlass.select_(stays, second, first)
    )


@cute.jit
def copy_tile(
    dtype: cutlass.Constexpr[DType], walk: Walk, cursor: Cursor, sizes: tuple, policy: Int64
) -> None:
    """Into shared memory. cp.async moves at least 4 bytes, so narrower numbers become fp32."""
    copy, run = _start_copies if dtype.size >= 4 else _copy_widened, run_of(dtype)
    visit = partial(visit_tile, walk, cursor, sizes)
    if cutlass.Boolean(run > 1) & (walk.run_shift != 0):
        visit(partial(copy, dtype, run, policy), BATCH)
    else:
        visit(partial(copy, dtype, 1, policy), BATCH if dtype.size >= 4 else WIDENED_BATCH)


@cute.jit
def _start_copies(
    dtype: cutlass.Constexpr[DType], run: cutlass.Constexpr[int], policy: Int64, spots: list[Spot]
) -> None:
    """Only a whole vector can go past L1."""
    size = dtype.bytes(run)
    name = f"cp.async.{'cg' if size == VECTOR_BYTES else 'ca'}.shared.global.L2::cache_hint"
    text = f"{name} [{{$r0}}], [{{$r1}}], {size}, {{$r2}};"
    for i in cutlass.range_constexpr(len(spots)):
        is_inside, _, address, shared, _ = spots[i]
        if is_inside:
            cute.arch.inline_ptx(text, read_only_args=[shared, address, policy])


@cute.jit
def _copy_widened(
    dtype: cutlass.Constexpr[DType], run: cutlass.Constexpr[int], policy: Int64, spots: list[Spot]
) -> None:
    words, bits = ceil_div(dtype.bytes(run), 4), min(dtype.bits * run, 32)
    held = cute.make_rmem_tensor((words, len(spots)), Uint32)
    for i in cutlass.range_constexpr(len(spots)):
        if spots[i].is_inside:
            loaded = load(spots[i].address, policy, Uint32, words, bits)
            for word in cutlass.range_constexpr(words):
                held[word, i] = loaded[word]
    values = cute.make_rmem_tensor(run, Float32)
    for i in cutlass.range_constexpr(len(spots)):
        target = in_shared(Float32, spots[i].shared, run)
        for j in cutlass.range_constexpr(run):
            values[j] = widen(dtype, held[j * dtype.bits // 32, i], j * dtype.bits % 32)
        if spots[i].has_room:
            target.store(values.load())
