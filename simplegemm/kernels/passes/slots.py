"""Around a mixture's products: sort the tokens' slots by expert, and move rows there and back."""

from functools import reduce
from operator import add

import cutlass
from cutlass import Int32, Int64, cute

from ...core.operand import VECTOR_BYTES
from ..base import Kernel
from ..common import divide, numeric, pointer, vector_at
from .slots_interface import MOVE_THREADS, SORT_THREADS, MoveArguments, SortArguments

WARPS = SORT_THREADS // 32
AT_ONCE = 4  # loads that a thread keeps in flight


def _at(address: Int64, index: Int32, dtype: type[cutlass.Numeric] = Int64) -> cute.Tensor:
    return vector_at(pointer(dtype, address) + index, 1)


class SortKernel(Kernel):
    """A stable counting sort. Each block reads every slot, and places those of one expert."""

    record, threads = SortArguments, SORT_THREADS

    @cute.kernel
    def kernel(self, arguments: SortArguments) -> None:
        expert, lane = cute.arch.block_idx()[0], cute.arch.lane_idx()
        warp = cute.arch.thread_idx()[0] >> 5
        counts = cutlass.memory.SmemAllocator().allocate_tensor(Int32, cute.make_layout((WARPS, 2)))
        first = warp * arguments.slots_per_warp
        end = cutlass.min(first + arguments.slots_per_warp, arguments.slots)
        self.wait_for_prior_grid()

        lower, own = Int32(0), Int32(0)
        for start in cutlass.range(first, end, 32 * AT_ONCE, unroll=1):
            for chosen in _read_choices(arguments, start + lane, end):
                lower, own = lower + Int32(chosen < expert), own + Int32(chosen == expert)
        lower, own = _sum_of_warp(lower), _sum_of_warp(own)
        if lane == 0:
            counts[warp, 0], counts[warp, 1] = lower, own
        cute.arch.sync_threads()
        row = _sum_of_warp(counts[lane, 0] + counts[lane, 1] * Int32(lane < warp))
        if cute.arch.thread_idx()[0] == SORT_THREADS - 1:
            _at(arguments.ends, expert, Int32)[0] = row + own

        for start in cutlass.range(first, end, 32 * AT_ONCE, unroll=1):
            choices = _read_choices(arguments, start + lane, end)
            for i in cutlass.range_constexpr(AT_ONCE):
                slot, holders = (
                    start + 32 * i + lane,
                    cute.arch.vote_ballot_sync(choices[i] == expert),
                )
                place = row + cute.arch.popc(holders & ((Int32(1) << lane) - 1))
                if choices[i] == expert:
                    _at(arguments.experts, place)[0] = Int64(expert)
                    _at(arguments.order, place)[0] = Int64(slot)
                    token = divide(slot, arguments.slots_per_token)[0]
                    _at(arguments.tokens, place)[0] = Int64(token)
                    _at(arguments.rows, slot)[0] = Int64(place)
                row += cute.arch.popc(holders)


def _read_choices(arguments: SortArguments, first: Int32, end: Int32) -> list[Int32]:
    """A choice that names no expert goes to the nearest. A slot past `end` goes to none."""
    choices = []
    for slot in (first + 32 * i for i in range(AT_ONCE)):
        chosen = _at(arguments.chosen, cutlass.min(slot, end - 1))[0]
        chosen = Int32(cutlass.max(cutlass.min(chosen, Int64(arguments.blocks - 1)), Int64(0)))
        choices.append(Int32(cutlass.select_(slot < end, chosen, arguments.blocks)))
    return choices


def _sum_of_warp(value: Int32) -> Int32:
    for step in range(5):
        value += cute.arch.shuffle_sync_bfly(value, 1 << step)
    return value


class SpreadKernel(Kernel):
    """A thread copies one vector of a token to the row of each of its slots."""

    record, threads = MoveArguments, MOVE_THREADS

    @cute.kernel
    def kernel(self, arguments: MoveArguments) -> None:
        index = cute.arch.block_idx()[0] * MOVE_THREADS + cute.arch.thread_idx()[0]
        self.wait_for_prior_grid()
        if index < arguments.vectors:
            values = _vector(Int32, arguments.by_token, Int64(index)).load()
            for place in _places_in_rows(arguments, index, self.spec.slots_per_token):
                _vector(Int32, arguments.by_row, place).store(values)


class CollectKernel(Kernel):
    """A thread adds up one vector of a token's rows, in the order of its slots, and rounds once."""

    record, threads = MoveArguments, MOVE_THREADS

    @cute.kernel
    def kernel(self, arguments: MoveArguments) -> None:
        dtype, wide = numeric(self.spec.dtype), numeric(self.spec.dtype.sum_type)
        index = cute.arch.block_idx()[0] * MOVE_THREADS + cute.arch.thread_idx()[0]
        self.wait_for_prior_grid()
        if index < arguments.vectors:
            places = _places_in_rows(arguments, index, self.spec.slots_per_token)
            terms = [_vector(dtype, arguments.by_row, each).load().to(wide) for each in places]
            _vector(dtype, arguments.by_token, Int64(index)).store(reduce(add, terms).to(dtype))


def _places_in_rows(arguments: MoveArguments, index: Int32, slots: int) -> list[Int64]:
    """Where a token's vector lies for each of its slots."""
    token, column = divide(index, arguments.vectors_per_row)
    rows = [_at(arguments.rows, token * slots + slot)[0] for slot in range(slots)]
    return [row * arguments.vectors_per_row.value + column for row in rows]


def _vector(dtype: type[cutlass.Numeric], address: Int64, index: Int64) -> cute.Tensor:
    start = pointer(dtype, address + index * VECTOR_BYTES)
    return vector_at(start, 8 * VECTOR_BYTES // dtype.width)
