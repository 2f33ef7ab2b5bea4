"""Counts what a wgmma config asks of each unit of the GPU. `cost` turns the counts into a time."""

import math
from typing import NamedTuple

from ..configs import Sm90
from ..core.device import Device
from ..core.dtypes import promotes
from ..core.operand import Operand
from ..core.problem import Problem, ceil_div
from ..core.workspace import CACHE_LINE_BYTES, stored_bytes
from ..kernels.records import Schedule
from .streaming import evicted_first
from .tiling import make_schedule

MEGA = 1e6
SECTOR_BYTES = 32
MANY_ACCUMULATORS = 160
# How much longer these make a main loop or an epilogue. They are not fitted.
PROMOTION, MULTICAST = 1.1, 1.05
ACTIVATION, UNALIGNED_C, OLD_C = 4.5, 2.5, 1.5


class Step(NamedTuple):
    """One K tile on the busiest SM. Bytes and multiply-adds are in millions."""

    multiply_adds: float  # of 16-bit inputs, or their equal
    shared_bytes: float
    loaded_bytes: float  # asked of L2
    received_bytes: float  # with what other blocks multicast, and zeros past the edges
    padding_bytes: float  # zeros past the edges, which TMA is slow to fill
    off_sector_bytes: float  # loaded from rows that do not all start on a sector
    narrow_bytes: float  # extra requests, where a box is narrower than a cache line
    ragged: float  # 1 if the last K tile is cut short, which slows the others' loads too
    register_bytes: float  # loaded without TMA, by one block
    waits: float  # the part of a load's latency that falls on each step
    multicasts: float  # 1 if blocks share their loads
    crowd: float  # the part of the SMs that work


class Ending(NamedTuple):
    """The epilogues of the busiest block. Outputs are in millions."""

    outputs: float = 0  # that one warpgroup stores for a tile
    hidden: float = 0  # tiles stored beside the other warpgroup's main loop
    exposed: float = 0  # tiles stored between main loops
    together: float = 0  # outputs of a last tile that two warpgroups store at once
    gathered: float = 0  # outputs that pass through a cluster's shared memory
    gathers: float = 0  # 1 for the kernel that does so
    widest: float = 0  # 1 if a thread holds more than MANY_ACCUMULATORS
    hollow: float = 0  # 1 if three quarters of a persistent tile's rows are past the edge
    restarts: float = 0  # waves after the first, of a kernel that is not persistent
    streams: float = 0  # 1 with stream-K
    handed_over: float = 0  # outputs that stream-K passes between blocks


class Traffic(NamedTuple):
    """Of the whole GPU, in millions of bytes."""

    read: float
    read_by_line: float  # where a K tile is a single cache line of each longer row
    displaced: float  # from L2, by lines that are kept
    written: float
    written_narrow: float  # extra requests, where a chunk is narrower than a cache line
    from_l2: float
    reread: float  # because the blocks that share it do not run together
    reread_by_stream_k: float
    partial_sums: float
    repacked: float


class Workload(NamedTuple):
    steps: float
    step: Step
    ending: Ending
    traffic: Traffic


class _Load(NamedTuple):
    """What one block asks of L2 in a step, from one operand."""

    operand: Operand
    tile_rows: int
    size: float

    @property
    def is_off_sector(self) -> bool:
        return self.operand.is_aligned and self.operand.pitch_bytes % SECTOR_BYTES != 0

    @property
    def extra_requests(self) -> float:
        """An M- or N-major tile that is not whole cache lines is cut into narrow boxes."""
        if self.operand.is_row_major or self.operand.dtype.size != 2:  # others are transposed first
            return 0
        return CACHE_LINE_BYTES / math.gcd(2 * self.tile_rows, CACHE_LINE_BYTES) - 1


def count(problem: Problem, config: Sm90, device: Device) -> Workload:
    schedule = make_schedule(problem, config, device)
    if config.is_persistent:
        neighbours, waves = 1, ceil_div(schedule.whole_items, schedule.workers.value)
        steps = waves * schedule.steps_per_split
        steps += schedule.share.value if schedule.shared_steps else 0
        ending = _persistent_ending(problem, config, schedule, steps / schedule.steps_per_split)
    else:
        splits = schedule.splits.value
        on_busiest = ceil_div(schedule.whole_items // splits, device.clusters(splits))
        neighbours = min(on_busiest, config.blocks_per_sm(problem.a.dtype.size))
        waves = ceil_div(on_busiest, neighbours)
        steps = waves * schedule.steps_per_split
        gathered = waves * problem.m / schedule.tiles_m * config.blk[1] / MEGA
        ending = Ending(gathered=gathered, gathers=1, restarts=waves - 1)
    step = _step(problem, config, schedule, device, neighbours)
    loaded = step.loaded_bytes / neighbours * config.blocks_per_worker
    return Workload(steps, step, ending, _traffic(problem, config, schedule, device, loaded))


def _step(
    problem: Problem, config: Sm90, schedule: Schedule, device: Device, neighbours: int
) -> Step:
    (m, n, k), size = config.mma_tile, problem.a.dtype.size
    depth = neighbours * k * size / MEGA
    products = 1.5 if problem.precision == "fp16x3" else 1  # three for every two slices
    slowdown = PROMOTION if promotes(problem.a.dtype, problem.precision) else 1
    slowdown *= MULTICAST if config.blocks_per_worker > 1 else 1
    down, across = config.multicast
    loads = (
        _Load(problem.a, config.blk[0], min(problem.m, config.blk[0]) / across * depth),
        _Load(problem.b, config.blk[1], min(problem.n, config.blk[1]) / down * depth),
    )
    return Step(
        multiply_adds=products * slowdown * m * n * depth / 2,
        shared_bytes=(products * m / 64 * (64 + n) + m + n) * depth,
        loaded_bytes=sum(load.size for load in loads),
        received_bytes=(m + n) * depth,
        padding_bytes=_padding(problem, config) * depth,
        off_sector_bytes=sum(load.size for load in loads if load.is_off_sector),
        narrow_bytes=sum(load.size * load.extra_requests for load in loads),
        ragged=problem.k % k != 0,
        register_bytes=(m + n) * depth / neighbours * config.loads_unaligned,
        waits=1 / ((config.stages or 2) - 1),
        multicasts=config.blocks_per_worker > 1,
        crowd=min(1, schedule.workers.value * config.blocks_per_worker / device.sms),
    )


def _padding(problem: Problem, config: Sm90) -> int:
    """Rows that stay past the edges once the tile is pulled back."""
    if config.loads_unaligned:
        return 0
    units = (16, config.chunk_columns(problem.c.dtype.size)) if config.is_persistent else (8, 8)
    sides = zip(problem.c.shape, config.blk, units, strict=False)
    return sum(max(tile - size, -size % unit) for size, tile, unit in sides)


def _persistent_ending(problem: Problem, config: Sm90, schedule: Schedule, tiles: float) -> Ending:
    outputs, later = config.blk[0] * config.blk[1] / MEGA, max(0, tiles - 1)
    effort = problem.c.dtype.size / 2 * (OLD_C if problem.reads_c else 1)
    effort *= 1 if problem.c.has_whole_vectors else UNALIGNED_C
    effort += ACTIVATION - 1 if problem.activation not in (None, "relu") else 0
    is_pingpong, streams = config.schedule == "pingpong", bool(schedule.shared_steps)
    return Ending(
        outputs / config.groups_per_tile * (2 if config.splits_through_workspace else effort),
        hidden=later * is_pingpong,
        exposed=later * (not is_pingpong),
        together=outputs * (config.groups_per_tile - 1),
        widest=config.accumulators > MANY_ACCUMULATORS,
        hollow=4 * problem.m <= config.blk[0],
        streams=streams,
        handed_over=streams * outputs * max(1, schedule.steps.value / schedule.share.value),
    )


def _traffic(
    problem: Problem, config: Sm90, schedule: Schedule, device: Device, loaded: float
) -> Traffic:
    """`loaded` is what one worker asks of L2 in a step."""
    a, b, c = (
        stored_bytes(each, problem.batch) / MEGA for each in (problem.a, problem.b, problem.c)
    )
    tiles = schedule.tiles_per_matrix.value * problem.batch_count
    waves = ceil_div(schedule.whole_items, schedule.workers.value)
    a_once, b_once, _ = evicted_first(problem, config, schedule, device)
    overflow = min(1, (a + b) * MEGA / device.l2_bytes)
    bands = ceil_div(schedule.tiles_m, schedule.swizzle.value)
    waves_per_band = waves / (bands * problem.batch_count)
    reread = (bands - 1) * b + max(0, waves_per_band - 1) * a if waves > 1 else 0
    sums = 4 * problem.batch_count * problem.m * problem.n * schedule.splits.value / MEGA
    repacked = a * (not problem.a.is_aligned) + b * (not problem.b.is_aligned)
    chunk_bytes = config.chunk_columns(problem.c.dtype.size) * problem.c.dtype.size
    line = CACHE_LINE_BYTES // problem.a.dtype.size
    return Traffic(
        read=a + b + c * problem.reads_c,
        read_by_line=(a + b) * (config.blk[2] <= line < problem.k),
        displaced=min(a * (not a_once) + b * (not b_once), device.l2_bytes / MEGA),
        written=c,
        written_narrow=c * (CACHE_LINE_BYTES / chunk_bytes - 1) * config.is_persistent,
        from_l2=tiles * schedule.steps.value * loaded,
        reread=reread * overflow,
        reread_by_stream_k=max(0, schedule.shared_steps * loaded - a - b) * overflow,
        partial_sums=sums * config.splits_through_workspace,
        repacked=repacked * (not config.loads_unaligned),
    )
