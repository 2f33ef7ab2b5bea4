"""The scheduler of a grouped product. It reads the groups' ends on the GPU.

The batch coordinates of a tile are (end, group), and its place along the grouped axis is counted so
that the group ends at the matrix's edge: see `core.groups.right_aligned`.
"""

import cutlass
from cutlass import Int32, cute

from .common import ceil_div, divide, pointer, vector_at
from .records import GroupEnds, Schedule
from .scheduler import Position, Work, locate

SWIZZLE = 16  # rows of tiles that a large group is walked in, so that a wave shares its loads


def find_tile(
    axis: str | None, all_ends: tuple, schedule: Schedule, work: Work, tile: tuple
) -> tuple[Work, Position, list[Int32]]:
    """The work, its tile, and where the group begins along M, N and K. A whole warp must call this.

    The host launches for the most tiles that any ends could need. Work past the last has no steps.
    """
    origin: list = [0, 0, 0]
    if axis is None:
        return work, locate(schedule, work.tile), origin
    (ends,) = all_ends
    # The searches below take 32 ends at a time, and should wait for memory only once.
    ahead = cutlass.min(32 * cute.arch.lane_idx(), ends.groups - 1) * ends.stride
    # Spelled out, because the DSL's own prefetch does not compile before Hopper.
    cute.arch.inline_ptx("prefetch.global.L1 [{$r0}];", read_only_args=[ends.address + 4 * ahead])
    if axis == "k":
        at = locate(schedule, work.tile)
        group = at.batch0
        begin, end = _range_of(ends, group)
        # An empty group takes one step, wholly past the edge, which gives sums of zero.
        work = work._replace(steps=cutlass.max(ceil_div(end - begin, tile[2]), 1))
        place = at[:2]
    else:
        length, across = (tile[0], schedule.tiles_n) if axis == "m" else (tile[1], schedule.tiles_m)
        group, begin, end, index = _group_of(ends, work.tile, length, across)
        stripe, index = divide(index, SWIZZLE * across)
        height = cutlass.min(ceil_div(end - begin, length) - stripe * SWIZZLE, SWIZZLE)
        other, along = divide(index, cutlass.max(height, 1))
        place = (stripe * SWIZZLE + along, other)[:: 1 if axis == "m" else -1]
        work = work._replace(steps=Int32(cutlass.select_(begin < end, work.steps, 0)))
    origin["mnk".index(axis)] = ends.size - (end - begin)
    return work, Position(*place, end, group), origin


@cute.jit
def _read_ends(ends: GroupEnds, first: Int32, least: Int32) -> Int32:
    """Lane l gets the end of group `first + l`. An end that falls, or passes the size, is moved."""
    lane = cute.arch.lane_idx()
    group = cutlass.min(first + lane, ends.groups - 1)
    end = vector_at(pointer(Int32, ends.address) + group * ends.stride, 1)[0]
    end = cutlass.min(cutlass.max(end, least), ends.size)
    for step in cutlass.range_constexpr(5):  # a lane with no neighbour there gets its own value
        end = cutlass.max(end, cute.arch.shuffle_sync_up(end, 1 << step, mask_and_clamp=0))
    return end


def _begins(end: Int32, least: Int32) -> Int32:
    before = cute.arch.shuffle_sync_up(end, 1, mask_and_clamp=0)
    return Int32(cutlass.select_(cute.arch.lane_idx() == 0, least, before))


@cute.jit
def _range_of(ends: GroupEnds, group: Int32) -> tuple[Int32, Int32]:
    begin, end, least = Int32(0), Int32(0), Int32(0)
    for first in cutlass.range(0, group + 1, 32, unroll=1):
        end = _read_ends(ends, first, least)
        begin, least = _begins(end, least), cute.arch.shuffle_sync(end, 31)
    return cute.arch.shuffle_sync(begin, group & 31), cute.arch.shuffle_sync(end, group & 31)


@cute.jit
def _group_of(
    ends: GroupEnds, index: Int32, length: Int32, across: Int32
) -> tuple[Int32, Int32, Int32, Int32]:
    """The group of tile `index`, its begin and end, and the tile's number within it."""
    lane = cute.arch.lane_idx()
    group, begin, end, least, first = Int32(0), Int32(0), Int32(0), Int32(0), Int32(0)
    while (first < ends.groups) & (begin == end):
        own_end = _read_ends(ends, first, least)
        own_begin = _begins(own_end, least)
        own_tiles = ceil_div(own_end - own_begin, length) * across
        passed = own_tiles  # the tiles up to and with this lane's group
        for step in cutlass.range_constexpr(5):
            earlier = cute.arch.shuffle_sync_up(passed, 1 << step, mask_and_clamp=0)
            passed += Int32(cutlass.select_(lane >= 1 << step, earlier, 0))
        holder = cute.arch.popc(cute.arch.vote_ballot_sync(passed <= index))
        if holder < 32:
            group, end = first + holder, cute.arch.shuffle_sync(own_end, holder)
            begin = cute.arch.shuffle_sync(own_begin, holder)
            index -= cute.arch.shuffle_sync(passed - own_tiles, holder)
        else:
            index -= cute.arch.shuffle_sync(passed, 31)
        first, least = first + 32, cute.arch.shuffle_sync(own_end, 31)
    return group, begin, end, index
