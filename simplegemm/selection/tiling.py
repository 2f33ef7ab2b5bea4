"""Cuts a problem into the work that `kernels.scheduler` hands out."""

import math
from collections.abc import Callable
from typing import Any

from ..configs import Config
from ..configs.base import Partition
from ..core.device import Device
from ..core.problem import Problem, ceil_div
from ..kernels.interface import STREAM_K_FLAG_BYTES
from ..kernels.records import Cluster, Divisor, Schedule
from .streaming import keeps_pace, rounds

MAX_SHARERS = 4  # of one stream-K tile: its last worker adds the others' sums one by one
MAX_DRAWN_ITEMS, MAX_DRAWING_WORKERS = 2**16, 2**8  # what the counter has bits for
MIN_DRAWN_BYTES = 2**17  # that an item loads, which takes longer than drawing the next one
COUNTER_BYTES = 8
# One wave loads the same bytes in any order, but they come sooner if neighbouring SMs share them.
ONE_WAVE_SWIZZLE = 4


def count_work(
    problem: Problem, tile: tuple, splits: Any, divide: Callable[[Any, Any], Any] = ceil_div
) -> tuple:
    """A worker's tiles along M, along N and in all; K's steps, a split's steps, and the splits.

    The cost model counts with this too, for arrays of candidates.
    """
    tiles_m, tiles_n = divide(problem.m, tile[0]), divide(problem.n, tile[1])
    steps = divide(max(problem.k, 1), tile[2])
    steps_per_split = divide(steps, splits)
    tiles = tiles_m * tiles_n * problem.batch_count
    return tiles_m, tiles_n, tiles, steps, steps_per_split, divide(steps, steps_per_split)


def make_schedule(problem: Problem, config: Config, device: Device) -> Schedule:
    """`problem` is as the kernel sees it: swapped, if the partition transposes."""
    partition, split_k = config.partition, config.split_k or 1
    (tile_m, tile_n, tile_k), (blocks_m, blocks_n) = partition.tile, partition.multicast
    height, width = tile_m * blocks_m, tile_n * blocks_n
    wanted_splits = partition.cluster_splits * (1 if partition.stream_k else split_k)
    tiles_m, tiles_n, tiles, steps, steps_per_split, splits = count_work(
        problem, (height, width, tile_k), wanted_splits
    )
    resident = device.clusters(partition.sharers)

    shared_tiles, pitch, share = 0, steps, 1
    if partition.stream_k and tiles % resident and 2 * resident * steps < 2**30:
        shared_tiles, pitch, share = _stream_k(tiles, steps, split_k, resident)
    whole_items = (tiles - shared_tiles) * splits
    workers = items = whole_items + ceil_div(shared_tiles * pitch, share)
    is_dynamic = False
    if partition.is_persistent and partition.cluster_splits == 1:
        if shared_tiles:
            workers = min(items, resident)
        elif (count := rounds(problem, partition, items, device)) > 1:
            workers = count * resident
        else:
            # The fewest that need no extra wave: idle SMs leave power and bandwidth to the others.
            workers = ceil_div(items, ceil_div(items, resident))
        # A producer that could load all of its items at once would draw more than its share.
        is_paced = steps_per_split >= 2 * (config.stages or 0) or items >= 6 * workers
        loaded = problem.a.dtype.bytes((tile_m + tile_n) * tile_k * steps_per_split)
        is_dynamic = workers <= resident < items and is_paced and can_draw(workers, items, loaded)
    swizzle = min(tiles_m, ONE_WAVE_SWIZZLE)
    if items > resident:
        swizzle = swizzle_height(tiles_m, min(workers, resident), height, width)
    return Schedule(
        workers=workers,
        tiles_m=tiles_m,
        tiles_n=tiles_n,
        tiles_per_matrix=Divisor.of(tiles_m * tiles_n),
        swizzle=Divisor.of(swizzle),
        last_swizzle=Divisor.of(tiles_m % swizzle or swizzle),
        tiles_per_group=Divisor.of(swizzle * tiles_n),
        batch0=Divisor.of(problem.batch[0] if problem.batch else 1),
        steps=steps,
        splits=Divisor.of(splits),
        steps_per_split=steps_per_split,
        whole_items=whole_items,
        items=items,
        pitch=Divisor.of(pitch),
        shared_steps=shared_tiles * pitch,
        share=Divisor.of(share),
        is_dynamic=is_dynamic,
        keeps_pace=is_dynamic and keeps_pace(problem, partition, steps_per_split, device),
    )


def can_draw(workers: int, draws: int, loaded: int) -> bool:
    """Whether the counter has the bits, and an item that loads so many bytes is worth a draw."""
    return workers < MAX_DRAWING_WORKERS and draws < MAX_DRAWN_ITEMS and loaded >= MIN_DRAWN_BYTES


def _stream_k(tiles: int, steps: int, split_k: int, resident: int) -> tuple[int, int, int]:
    """How many tiles are shared, their pitch and a share's steps."""
    if split_k > 1:  # the last wave's tiles in equal parts, which keep pace and so share L2
        share = ceil_div(steps, min(split_k, resident // (tiles % resident)))
        return tiles % resident, share * ceil_div(steps, share), share
    # The last full wave joins the partial one, so that no tile has more than two workers.
    shared = min(tiles, resident + tiles % resident)
    return shared, steps, max(ceil_div(shared * steps, resident), ceil_div(steps, MAX_SHARERS))


def make_cluster(problem: Problem, config: Config, schedule: Schedule) -> Cluster:
    partition = config.partition
    rows, columns = partition.multicast
    splits = min(partition.cluster_splits, schedule.splits.value)
    # Further results can make the chunks as narrow as fp32's.
    chunks = config.chunk_count(4 if problem.epilogue.outputs else problem.c.dtype.size)
    return Cluster(
        rows=Divisor.of(rows),
        columns=columns,
        sharers=Divisor.of(rows * columns),
        row_mask=sum(1 << rows * column for column in range(columns)),
        splits=splits,
        chunks=Divisor.of(ceil_div(chunks, splits)),
    )


def swizzle_height(tiles_m: int, resident: int, height: int, width: int) -> int:
    """A wave loads least when its patch of C is square. Groups are of nearly equal height."""
    square = math.sqrt(resident * width / height)
    return ceil_div(tiles_m, max(1, round(tiles_m / square)))


def scheduler_bytes(partition: Partition, schedule: Schedule) -> int:
    """Of workspace, for the counter of items, and stream-K's flags and sums."""
    if not schedule.shared_steps:
        return COUNTER_BYTES * schedule.is_dynamic
    blocks = (schedule.items - schedule.whole_items) * partition.sharers
    return STREAM_K_FLAG_BYTES + blocks * partition.tile[0] * partition.tile[1] * 4
