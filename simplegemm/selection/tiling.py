"""Cuts a problem into the work that `kernels.scheduler` hands out."""

import math

from ..configs import Config
from ..core.device import Device
from ..core.problem import Problem, ceil_div
from ..kernels.interface import STREAM_K_FLAG_BYTES
from ..kernels.records import Divisor, Schedule

MAX_SHARERS = 4  # of one stream-K tile: its last worker adds the others' sums one by one


def make_schedule(problem: Problem, config: Config, device: Device) -> Schedule:
    (tile_m, tile_n, tile_k), (blocks_m, blocks_n) = config.blk, config.multicast
    height, width = tile_m * blocks_m, tile_n * blocks_n
    tiles_m, tiles_n = ceil_div(problem.m, height), ceil_div(problem.n, width)
    tiles = tiles_m * tiles_n * problem.batch_count
    steps = ceil_div(problem.k, tile_k)
    steps_per_split = ceil_div(steps, config.split_k or 1)
    splits = ceil_div(steps, steps_per_split)  # so that none is empty
    resident = device.clusters(config.blocks_per_worker)
    workers = tiles * splits
    if config.is_persistent:
        # The fewest that need no extra wave: idle SMs leave power and bandwidth to the others.
        workers = ceil_div(workers, ceil_div(workers, resident))

    shared_tiles, share = 0, 1
    if config.uses_stream_k and tiles % resident and 2 * resident * steps < 2**30:
        shared_tiles = shared_tile_count(tiles, resident)
        share = max(ceil_div(shared_tiles * steps, resident), ceil_div(steps, MAX_SHARERS))
        workers = resident if tiles > resident else ceil_div(shared_tiles * steps, share)
    swizzle = swizzle_height(tiles_m, min(workers, resident), height, width)
    return Schedule(
        workers=Divisor.of(workers),
        tiles_m=tiles_m,
        tiles_n=tiles_n,
        tiles_per_matrix=Divisor.of(tiles_m * tiles_n),
        swizzle=Divisor.of(swizzle),
        last_swizzle=Divisor.of(tiles_m % swizzle or swizzle),
        tiles_per_group=Divisor.of(swizzle * tiles_n),
        batch0=Divisor.of(problem.batch[0] if problem.batch else 1),
        steps=Divisor.of(steps),
        splits=Divisor.of(splits),
        steps_per_split=steps_per_split,
        whole_items=(tiles - shared_tiles) * splits,
        shared_steps=shared_tiles * steps,
        share=Divisor.of(share),
    )


def shared_tile_count(tiles: int, resident: int) -> int:
    # The last full wave joins the partial one, so that no tile has more than two workers.
    return min(tiles, resident + tiles % resident)


def swizzle_height(tiles_m: int, resident: int, height: int, width: int) -> int:
    """A wave loads least when its patch of C is square. Groups are of nearly equal height."""
    square = math.sqrt(resident * width / height)
    return ceil_div(tiles_m, max(1, round(tiles_m / square)))


def stream_k_bytes(config: Config, schedule: Schedule) -> int:
    if not schedule.shared_steps:
        return 0
    blocks = schedule.workers.value * config.blocks_per_worker
    return STREAM_K_FLAG_BYTES + blocks * config.blk[0] * config.blk[1] * 4
