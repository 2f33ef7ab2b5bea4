"""The scheduler of a grouped product. It reads the groups' ends on the GPU.

The batch coordinates of a tile are (end, group), and its place along the grouped axis is counted so
that the group ends at the matrix's edge: see `core.groups.right_aligned`.
"""

from itertools import accumulate, pairwise

import cutlass
from cutlass import Int32, cute

from .common import ceil_div, divide, pointer, vector_at
from .records import GroupEnds, Schedule
from .scheduler import Position, Work, locate

SWIZZLE = 16  # rows of tiles that a large group is walked in, so that a wave shares its loads
PER_LANE = 4  # groups. Each pass of a search waits for a dozen shuffles, so most need only one.
AT_ONCE = 32 * PER_LANE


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
    # The searches below take some ends at a time, and should wait for memory only once.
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
        group, begin, end, index = _group_of(ends, _rotated(schedule, work.tile), length, across)
        stripe, index = divide(index, SWIZZLE * across)
        height = cutlass.min(ceil_div(end - begin, length) - stripe * SWIZZLE, SWIZZLE)
        other, along = divide(index, cutlass.max(height, 1))
        place = (stripe * SWIZZLE + along, other)[:: 1 if axis == "m" else -1]
        work = work._replace(steps=Int32(cutlass.select_(begin < end, work.steps, 0)))
    origin["mnk".index(axis)] = ends.size - (end - begin)
    return work, Position(*place, end, group), origin


def _rotated(schedule: Schedule, tile: Int32) -> Int32:
    """Workers share the schedule's last tiles, which may not exist. So those mean the first."""
    shared, beyond = divide(schedule.shared_steps, schedule.pitch)[0], tile - schedule.whole_items
    return Int32(cutlass.select_(beyond < 0, tile + shared, beyond))


def _read_bounds(ends: GroupEnds, first: Int32, least: Int32) -> list[Int32]:
    """Where each of this lane's groups begins, and the last ends.

    An end that falls, or passes the size, is moved.
    """
    lane, bounds = cute.arch.lane_idx(), [least]
    for i in range(PER_LANE):
        group = cutlass.min(first + PER_LANE * lane + i, ends.groups - 1)
        end = vector_at(pointer(Int32, ends.address) + group * ends.stride, 1)[0]
        bounds.append(cutlass.min(cutlass.max(end, bounds[-1]), ends.size))
    before = Int32(cutlass.select_(lane == 0, least, _from_lane_before(bounds[-1], 1)))
    for step in range(5):
        before = cutlass.max(before, _from_lane_before(before, 1 << step))
    return [cutlass.max(each, before) for each in bounds]


def _from_lane_before(value: Int32, distance: int) -> Int32:
    """A lane with no neighbour there gets its own value."""
    return cute.arch.shuffle_sync_up(value, distance, mask_and_clamp=0)


def _last_reached(index: Int32, starts: list[Int32], *columns: list[Int32]) -> list[Int32]:
    """From each column, the value for the last of `starts` that is at most `index`."""
    found = [column[0] for column in columns]
    for i in range(1, PER_LANE):
        pairs = zip(columns, found, strict=True)
        found = [Int32(cutlass.select_(starts[i] <= index, new[i], old)) for new, old in pairs]
    return found


@cute.jit
def _range_of(ends: GroupEnds, group: Int32) -> tuple[Int32, Int32]:
    begin, end, least = Int32(0), Int32(0), Int32(0)
    for first in cutlass.range(0, group + 1, AT_ONCE, unroll=1):
        bounds = _read_bounds(ends, first, least)
        begin, end = _last_reached(group % PER_LANE, list(range(PER_LANE)), bounds, bounds[1:])
        least = cute.arch.shuffle_sync(bounds[-1], 31)
    holder = divide(group, PER_LANE)[0] & 31
    return cute.arch.shuffle_sync(begin, holder), cute.arch.shuffle_sync(end, holder)


@cute.jit
def _group_of(
    ends: GroupEnds, index: Int32, length: Int32, across: Int32
) -> tuple[Int32, Int32, Int32, Int32]:
    """The group of tile `index`, its begin and end, and the tile's number within it."""
    group, begin, end, least, first = Int32(0), Int32(0), Int32(0), Int32(0), Int32(0)
    while (first < ends.groups) & (begin == end):
        bounds = _read_bounds(ends, first, least)
        starts = _first_tiles(bounds, length, across)
        holder = cute.arch.popc(cute.arch.vote_ballot_sync(starts[-1] <= index))
        if holder < 32:
            own = _last_reached(index, starts, list(range(PER_LANE)), bounds, bounds[1:], starts)
            place, begin, end, start = [cute.arch.shuffle_sync(Int32(x), holder) for x in own]
            group, index = first + PER_LANE * holder + place, index - start
        else:
            index -= cute.arch.shuffle_sync(starts[-1], 31)
        first, least = first + AT_ONCE, cute.arch.shuffle_sync(bounds[-1], 31)
    return group, begin, end, index


def _first_tiles(bounds: list[Int32], length: Int32, across: Int32) -> list[Int32]:
    """The number of the tile at each of this lane's bounds."""
    counts = [ceil_div(end - begin, length) for begin, end in pairwise(bounds)]
    own = list(accumulate(counts, initial=Int32(0)))
    passed = own[-1]
    for step in range(5):
        earlier = _from_lane_before(passed, 1 << step)
        passed += Int32(cutlass.select_(cute.arch.lane_idx() >= 1 << step, earlier, 0))
    return [(passed - own[-1] + each) * across for each in own]
