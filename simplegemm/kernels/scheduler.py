"""Turns the number of an item of work into tiles and their K ranges.

The first items are whole: each is a tile, or one split of a tile. With stream-K the remaining
tiles' steps are then laid end to end, and each later item is an equal share of them.
"""

from typing import NamedTuple

import cutlass
from cutlass import Int32, cute

from .common import ceil_div, divide
from .records import Schedule

HANDS_OVER = -1


class Work(NamedTuple):
    tile: Int32
    split: Int32
    first_step: Int32
    steps: Int32
    share: Int32
    # How many of the shares just before this one hold the tile's earlier steps, or HANDS_OVER if a
    # later share ends the tile.
    helpers: Int32


class Position(NamedTuple):
    m: Int32
    n: Int32
    batch0: Int32
    batch1: Int32


def whole_work(schedule: Schedule, item: Int32) -> Work:
    tile, split = divide(item, schedule.splits)
    first_step = split * schedule.steps_per_split
    steps = cutlass.min(schedule.steps_per_split, schedule.steps - first_step)
    return Work(tile, split, first_step, steps, Int32(0), Int32(0))


def _shared_range(schedule: Schedule, item: Int32) -> tuple[Int32, Int32]:
    begin = (item - schedule.whole_items) * schedule.share.value
    return begin, cutlass.min(begin + schedule.share.value, schedule.shared_steps)


@cute.jit
def count_work(schedule: Schedule, item: Int32) -> Int32:
    """How many tiles the item touches."""
    count = Int32(1)
    if item >= schedule.whole_items:
        begin, end = _shared_range(schedule, item)
        count = ceil_div(end, schedule.pitch) - divide(begin, schedule.pitch)[0]
    return count


def _shared_work(schedule: Schedule, item: Int32, index: Int32) -> Work:
    # Last tile first: a worker hands over its partial sum before it waits for any, and waits only
    # for shares that were taken before its own, so no set of resident blocks can deadlock.
    (begin, end), share = _shared_range(schedule, item), item - schedule.whole_items
    tile = divide(end - 1, schedule.pitch)[0] - index
    tile_begin = tile * schedule.pitch.value
    first_step = cutlass.max(begin - tile_begin, 0)
    last_step = cutlass.min(end - tile_begin, schedule.steps)
    helpers = cutlass.max(share - divide(tile_begin, schedule.share)[0], 0)
    return Work(
        tile=schedule.whole_items + tile,
        split=Int32(0),
        first_step=first_step,
        steps=last_step - first_step,
        share=share,
        helpers=Int32(cutlass.select_(last_step == schedule.steps, helpers, HANDS_OVER)),
    )


@cute.jit
def get_work(schedule: Schedule, item: Int32, index: Int32) -> Work:
    work = whole_work(schedule, item)
    if item >= schedule.whole_items:
        work = _shared_work(schedule, item, index)
    return work


@cute.jit
def locate(schedule: Schedule, tile: Int32) -> Position:
    """Tiles run down the columns of a group of rows, so a wave covers a patch and not a strip."""
    batch, tile = divide(tile, schedule.tiles_per_matrix)
    batch1, batch0 = divide(batch, schedule.batch0)
    group, tile = divide(tile, schedule.tiles_per_group)
    top = group * schedule.swizzle.value
    n, m = divide(tile, schedule.swizzle)
    in_last_group = divide(tile, schedule.last_swizzle)  # under the `if`, ptxas spills its result
    if top + schedule.swizzle.value > schedule.tiles_m:
        n, m = in_last_group
    if group & 1 == 1:  # turn back, to start on the columns that are still in L2
        n = schedule.tiles_n - 1 - n
    return Position(top + m, n, batch0, batch1)
