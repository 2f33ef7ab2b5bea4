"""Counts what each wgmma config asks of each unit of the GPU, for all candidates at once.

Every array has a value for each candidate. The counts follow `tiling.make_schedule`. The rates are
rough, and an H100's: a card's calibration corrects them.
"""

import math
from typing import NamedTuple

import numpy as np

from ..configs import Sm90
from ..core.device import Device
from ..core.dtypes import Precision, promotes
from ..core.operand import Operand
from ..core.problem import Problem
from ..core.workspace import CACHE_LINE_BYTES, stored_bytes
from .calibration import Survey
from .tiling import MAX_SHARERS

# Bytes in a microsecond, for the whole GPU and then for one SM.
L2_RATE = 6.5e6
SHARED_RATE, LOAD_RATE, STORE_RATE, EXCHANGE_RATE = 2.2e5, 1.1e5, 3e4, 4e4
MULTIPLY_RATE = 7e6  # of one SM: bytes of K, times the tile's rows and columns
LAUNCH, LATENCY, EXTRA_LAUNCH = 4.0, 0.8, 2.0  # microseconds
REGISTER_LOAD_RATE = 2e4  # without TMA
# How much longer these make a main loop or an epilogue.
PROMOTION, ACTIVATION, UNALIGNED_C, OLD_C = 1.1, 4.5, 2.5, 1.5
MEMORY_EFFICIENCY = 0.85
SECTOR_BYTES = 32
MAX_POOLS = 1024


class Fields(NamedTuple):
    """What does not depend on the problem's sizes."""

    tile_m: np.ndarray
    tile_n: np.ndarray
    tile_k: np.ndarray
    rows: np.ndarray  # of blocks that share loads
    columns: np.ndarray
    splits: np.ndarray  # of every tile
    tail_splits: np.ndarray  # of the last wave's tiles
    streams: np.ndarray  # 1 for stream-K proper
    resident: np.ndarray  # workers that run at once
    neighbours: np.ndarray  # blocks that fit on an SM
    is_persistent: np.ndarray
    multiplying: np.ndarray  # this and the next three are the microseconds of a step
    sharing: np.ndarray
    loading: np.ndarray
    waiting: np.ndarray
    storing: np.ndarray  # this and the next are the microseconds of a tile
    exchanging: np.ndarray
    through_memory: np.ndarray  # 1 if a second launch adds the splits
    is_narrow: np.ndarray  # 1 if TMA must cut a wide tile into very narrow boxes
    repacks: np.ndarray  # 1 if unaligned operands are copied first


class Pool(NamedTuple):
    configs: list[Sm90]
    fields: Fields
    traits: np.ndarray  # (trait, candidate): features for the calibration


_pools: dict[tuple, Pool] = {}


def survey(problem: Problem, wanted: Sm90, device: Device) -> Survey:
    a, b = problem.a, problem.b
    kind = (a.dtype, b.dtype, problem.c.dtype, problem.precision, problem.batch_invariant)
    placement = (problem.layout, a.is_aligned and b.is_aligned, a.strides[1] == b.strides[1] == 1)
    key = (wanted, device, kind, placement, problem.terms)
    if (pool := _pools.get(key)) is None:
        if len(_pools) >= MAX_POOLS:
            _pools.clear()
        pool = _pools[key] = _make_pool(problem, wanted, device)
    return _count(problem, pool, device)


def _make_pool(problem: Problem, wanted: Sm90, device: Device) -> Pool:
    is_aligned = problem.a.is_aligned and problem.b.is_aligned
    configs = [
        each
        for each in dict.fromkeys(wanted.candidates(problem, device))
        if not (each.unaligned_loads and is_aligned and not wanted.unaligned_loads)
        and each.why_not_at_any_size(problem, device) is None
    ]
    fields = np.array([_fields(problem, each, device) for each in configs], float)
    traits = np.array([_traits(problem, each) for each in configs], np.float32)
    return Pool(configs, Fields(*fields.reshape(-1, len(Fields._fields)).T.copy()), traits.T.copy())


def _fields(problem: Problem, config: Sm90, device: Device) -> tuple[float, ...]:
    (m, n, k), (rows, columns, *_) = config.mma_tile, config.cluster or (1, 1)
    depth, split_k = problem.a.dtype.bytes(k), config.split_k or 1
    products = 1.5 if problem.precision == Precision.FP16X3 else 1  # three for every two slices
    in_cluster = config.partition.cluster_splits if config.is_persistent else split_k
    splits = in_cluster * (split_k if config.splits_through_workspace else 1)
    output_size = 4 if config.splits_through_workspace else problem.c.dtype.size
    slowdown = PROMOTION if promotes(problem.a.dtype, problem.precision) else 1
    effort = (OLD_C if problem.reads_c else 1) * (1 if problem.c.has_whole_vectors else UNALIGNED_C)
    effort += (ACTIVATION - 1) * (problem.activation not in (None, "relu"))
    return (
        *config.blk,
        rows,
        columns,
        splits,
        split_k if config.stream_k else 1,
        bool(config.stream_k) and split_k == 1,
        device.clusters(rows * columns * in_cluster) * in_cluster,
        config.blocks_per_sm(problem.a.dtype, problem.b.dtype),
        config.is_persistent,
        slowdown * products * m * n * depth / MULTIPLY_RATE,
        (products * m / 64 * (64 + n) + m + n) * depth / SHARED_RATE,
        (m + n) * depth / LOAD_RATE,
        LATENCY / ((config.stages or 2) - 1)
        + bool(config.unaligned_loads) * (m + n) * depth / REGISTER_LOAD_RATE,
        effort * m * n * output_size / STORE_RATE / config.groups_per_tile / in_cluster,
        4 * m * n / EXCHANGE_RATE * (1 if config.stream_k else 1 - 1 / in_cluster),
        config.splits_through_workspace,
        any(
            side > 64 and boxes > 2
            for side, boxes in zip(config.blk, _boxes(problem, config), strict=False)
        ),
        not config.unaligned_loads,
    )


def _boxes(problem: Problem, config: Sm90) -> list[float]:
    """To a cache line: an M- or N-major tile that is not whole lines is cut into narrow boxes."""
    line = CACHE_LINE_BYTES // problem.a.dtype.size
    majors = zip(config.blk, config.required_layout(problem), strict=False)
    return [line / math.gcd(side, line) if major != "k" else 1 for side, major in majors]


def _traits(problem: Problem, config: Sm90) -> tuple[float, ...]:
    (rows, columns, *_), terms = config.cluster or (1, 1), problem.terms
    line = CACHE_LINE_BYTES // problem.a.dtype.size
    boxes = _boxes(problem, config)
    chunk = 64 if config.is_swapped else config.chunk_shape(problem.c.dtype.size)[1]
    sizes = (
        *config.blk[:2],
        config.blk[2] / line,
        rows,
        columns,
        *boxes,
        chunk,
        config.stages or 2,
    )
    return (
        *map(math.log, sizes),
        config.schedule == "pingpong",
        config.schedule == "cluster_k",
        config.is_swapped,
        bool(config.stream_k),
        bool(config.stream_k) and config.split_k == 1,
        bool(config.unaligned_loads),
        config.accumulators > 128,
        config.consumers - 1,
        config.blocks_per_sm(problem.a.dtype, problem.b.dtype) - 1,
        promotes(problem.a.dtype, problem.precision),
        terms.unaligned_c,
        terms.reads_c,
        terms.activation not in (None, "relu"),
        *(major != "k" for major in config.required_layout(problem)),
    )


def _count(problem: Problem, pool: Pool, device: Device) -> Survey:
    f, (m, n, k), batch = (
        pool.fields,
        (problem.m, problem.n, max(problem.k, 1)),
        problem.batch_count,
    )
    down, across = np.ceil(m / f.tile_m), np.ceil(n / f.tile_n)
    tiles_m, tiles_n = np.ceil(down / f.rows), np.ceil(across / f.columns)
    tiles, steps = tiles_m * tiles_n * batch, np.ceil(k / f.tile_k)
    items = tiles * f.splits
    waves = np.ceil(items / f.resident)
    tail = items - (waves - 1) * f.resident
    # The busiest SM's steps.
    own_steps = np.ceil(steps / f.splits)
    length = (waves - 1) * own_steps + np.ceil(own_steps / f.tail_splits)
    streamed = np.maximum(items * steps / f.resident, steps / MAX_SHARERS)
    length += f.streams * (streamed - length)
    blocks = np.minimum(items * (f.tail_splits + f.streams * (MAX_SHARERS - 1)), f.resident)
    sharers = f.rows * f.columns

    size, memory_rate = problem.a.dtype.bits / 8, MEMORY_EFFICIENCY * device.memory_rate
    a, b, c = (stored_bytes(each, problem.batch) for each in (problem.a, problem.b, problem.c))
    a_reads, b_reads = tiles_n * (batch * m * k * size), tiles_m * (batch * n * k * size)
    off_line, off_sector = (
        (a_reads * _is_off(problem.a, unit) + b_reads * _is_off(problem.b, unit)) / L2_RATE
        for unit in (CACHE_LINE_BYTES, SECTOR_BYTES)
    )
    unaligned = a * (not problem.a.is_aligned) + b * (not problem.b.is_aligned)
    padding = np.maximum(f.tile_m - m, 0) + np.maximum(f.tile_n - n, 0)
    times = np.array(
        [
            length * f.multiplying,
            length * f.sharing,
            length * f.loading,
            length * f.waiting / np.minimum(waves, f.neighbours),
            (a_reads + b_reads + 0.5 * off_line * L2_RATE) / L2_RATE,
            np.full_like(waves, (a + b + c * (1 + problem.reads_c)) / memory_rate),
            waves * f.storing,
            # The times above overlap, and the next three follow them.
            f.storing,
            f.exchanging * np.maximum(f.tail_splits - 1, 1),
            f.through_memory * (EXTRA_LAUNCH + f.splits * (8 * batch * m * n / L2_RATE))
            + f.repacks * (bool(unaligned) * EXTRA_LAUNCH + 2 * unaligned / memory_rate),
            # These are left to the calibration.
            off_line,
            off_sector,
            length * padding * f.tile_k * (size / LOAD_RATE),
            np.full_like(waves, c / memory_rate),
            (waves - 1) * (1 - f.is_persistent),
        ],
        np.float32,
    )
    overlapped = np.square(np.square(times[:7].astype(float))).sum(0)
    prior = LAUNCH + np.sqrt(np.sqrt(overlapped)) + times[7:10].sum(0)
    counts = [prior, waves, own_steps, f.splits * f.tail_splits, down, across]
    features = np.concatenate(
        [
            times / prior,
            np.log(counts),
            [blocks * sharers / device.sms, tail / f.resident, steps - k / f.tile_k],
            pool.traits.reshape(-1, len(prior)) if len(prior) else np.empty((0, 0)),
        ],
        dtype=np.float32,
    )
    is_pointless = (
        (f.is_narrow > 0)
        | (f.rows > down)
        | (f.columns > across)
        | (f.splits * f.tail_splits > steps)
        | ((f.splits > 1) & (waves > 4 - 3 * f.is_persistent))
        | ((f.tail_splits > 1) & (tail * f.tail_splits > f.resident))
        | ((f.streams + f.tail_splits > 1) & ((waves > 8) | (tail == f.resident) | (steps < 4)))
    )
    return Survey(pool.configs, prior, features, ~is_pointless)


def _is_off(operand: Operand, unit: int) -> bool:
    """Whether its rows start between such units, so that TMA makes more requests of L2."""
    return operand.is_aligned and operand.pitch_bytes % unit != 0
