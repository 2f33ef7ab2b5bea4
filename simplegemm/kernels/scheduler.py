"""Hands each worker its tiles and their K ranges.

Whole items, each a tile or one split of a tile, are dealt round the workers. With stream-K the
remaining tiles' steps are then laid end to end, and every worker takes an equal share of them.
"""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, cute

from .common import ceil_div, divide
from .records import Schedule


class Work(NamedTuple):
    tile: Int32
    split: Int32
    first_step: Int32
    steps: Int32
    finishes: Boolean  # False: hand the partial sum to the worker that ends this tile
    first_helper: Int32  # workers from this one to just below ours hold the tile's earlier steps


class Position(NamedTuple):
    m: Int32
    n: Int32
    batch0: Int32
    batch1: Int32


def _whole_count(schedule: Schedule, worker: Int32) -> Int32:
    return ceil_div(schedule.whole_items - worker, schedule.workers)


def _shared_range(schedule: Schedule, worker: Int32) -> tuple[Int32, Int32]:
    begin = cutlass.min(worker * schedule.share.value, schedule.shared_steps)
    return begin, cutlass.min(begin + schedule.share.value, schedule.shared_steps)


@cute.jit
def count_work(schedule: Schedule, worker: Int32) -> Int32:
    count = _whole_count(schedule, worker)
    begin, end = _shared_range(schedule, worker)
    if begin < end:
        count += ceil_div(end, schedule.steps) - divide(begin, schedule.steps)[0]
    return count


def whole_work(schedule: Schedule, item: Int32, worker: Int32) -> Work:
    tile, split = divide(item, schedule.splits)
    first_step = split * schedule.steps_per_split
    steps = cutlass.min(schedule.steps_per_split, schedule.steps.value - first_step)
    return Work(tile, split, first_step, steps, Boolean(True), worker)


def _shared_work(schedule: Schedule, worker: Int32, index: Int32) -> Work:
    # Last tile first: a worker hands over its partial sum before it waits for any, and waits
    # only for workers launched before it, so no set of resident blocks can deadlock.
    begin, end = _shared_range(schedule, worker)
    tile = divide(end - 1, schedule.steps)[0] - index
    tile_begin = tile * schedule.steps.value
    first_step = cutlass.max(begin - tile_begin, 0)
    last_step = cutlass.min(end - tile_begin, schedule.steps.value)
    return Work(
        tile=schedule.whole_items + tile,
        split=Int32(0),
        first_step=first_step,
        steps=last_step - first_step,
        finishes=last_step == schedule.steps.value,
        first_helper=cutlass.min(divide(tile_begin, schedule.share)[0], worker),
    )


@cute.jit
def get_work(schedule: Schedule, worker: Int32, index: Int32) -> Work:
    item = worker + index * schedule.workers.value
    work = whole_work(schedule, item, worker)
    if item >= schedule.whole_items:
        work = _shared_work(schedule, worker, index - _whole_count(schedule, worker))
    return work


@cute.jit
def locate(schedule: Schedule, tile: Int32) -> Position:
    """Tiles run down the columns of a group of rows, so a wave covers a patch and not a strip."""
    batch, tile = divide(schedule.first_tile + tile, schedule.tiles_per_matrix)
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
