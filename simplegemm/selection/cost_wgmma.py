"""Counts the work of each wgmma config on a problem, for all candidates at once.

`prices_wgmma` says what each count costs. Every array has a value for each candidate.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ..configs import Sm90
from ..core.device import Device
from ..core.problem import Problem
from ..core.workspace import CACHE_LINE_BYTES, stored_bytes
from . import prices_wgmma
from .calibration import Pool, Survey
from .refinement import as_table
from .tiling import MAX_SHARERS, count_work

SECTOR_BYTES = 32
MAX_KINDS = 1024


class Kind(NamedTuple):
    """What serves the problems that differ only in size."""

    pool: Pool
    fields: prices_wgmma.Fields
    counted: list[str]  # the count of each kind of work
    worker_tile: tuple[np.ndarray, ...]
    streams: np.ndarray  # true for stream-K proper
    # Outside these limits, another candidate plainly does the same work better.
    least_m: np.ndarray
    least_n: np.ndarray
    least_steps: np.ndarray
    most_waves: np.ndarray
    most_tail: np.ndarray


_kinds: dict[tuple, Kind] = {}


def survey(problem: Problem, wanted: Sm90, device: Device) -> Survey:
    a, b = problem.a, problem.b
    types = (a.dtype, b.dtype, problem.c.dtype, problem.precision, problem.batch_invariant)
    placement = (problem.layout, a.is_aligned and b.is_aligned, a.strides[1] == b.strides[1] == 1)
    key = (wanted, device, types, placement, problem.terms, problem.groups and problem.groups.axis)
    if (kind := _kinds.get(key)) is None:
        if len(_kinds) >= MAX_KINDS:
            _kinds.clear()
        kind = _kinds[key] = _make_kind(problem, wanted, device)
    return _count(problem, kind, device)


def _make_kind(problem: Problem, wanted: Sm90, device: Device) -> Kind:
    is_aligned = problem.a.is_aligned and problem.b.is_aligned
    configs = [
        each
        for each in dict.fromkeys(wanted.candidates(problem, device))
        if not (each.unaligned_loads and is_aligned and not wanted.unaligned_loads)
        and each.why_not_at_any_size(problem, device) is None
    ]
    f, ones = prices_wgmma.fields_of(problem, configs, device), np.ones(len(configs))
    units = list(prices_wgmma.prices(problem, f, device).values())
    works = {name: work for unit in units for name, work in unit.items()}
    pool = Pool(
        configs,
        prices={name: price * ones for name, (_, price) in works.items()},
        units=np.array([[name in unit for name in works] for unit in units], np.float32),
        traits={name: each * ones for name, each in prices_wgmma.traits(problem, f).items()},
    )
    has_narrow_boxes = (f.tile_m > 64) & (f.a_boxes > 2) | (f.tile_n > 64) & (f.b_boxes > 2)
    limits = [has_narrow_boxes, f.splits > 1, f.stream_k > 0]
    return Kind(
        pool,
        f,
        counted=[count for count, _ in works.values()],
        worker_tile=(f.tile_m * f.rows, f.tile_n * f.columns, f.tile_k),
        streams=(f.stream_k > 0) & (f.tail_splits == 1),
        least_m=f.tile_m * (f.rows - 1) + 1,
        least_n=f.tile_n * (f.columns - 1) + 1,
        least_steps=np.maximum(f.splits * f.tail_splits, 4 * f.stream_k),
        most_waves=np.select(limits, [0, 1 + 3 * f.cluster_k, 8], np.inf),
        most_tail=np.minimum(f.resident / f.tail_splits, f.resident - f.stream_k),
    )


def _count(problem: Problem, kind: Kind, device: Device) -> Survey:
    f, m, n = kind.fields, problem.m, problem.n
    tiles_m, tiles_n, tiles, steps, own_steps, splits = count_work(
        problem, kind.worker_tile, f.splits, _ceil_div
    )
    items = tiles * splits
    load = items / f.resident
    waves = np.ceil(load)
    later_tiles = waves - 1
    later_steps, tail = later_tiles * own_steps, items - later_tiles * f.resident
    length = np.where(  # the busiest SM's steps
        kind.streams,
        steps * np.maximum(load, 1 / MAX_SHARERS),
        later_steps + own_steps / f.tail_splits,
    )
    sharers = np.where(kind.streams, np.minimum(1 / load, MAX_SHARERS), f.tail_splits)
    spread = np.where(f.cluster_k, f.resident * f.neighbours, np.ceil(items / waves))
    workers = np.minimum(items * sharers, np.where(f.stream_k, f.resident, spread))

    a, b, c = (stored_bytes(each, problem.batch) for each in (problem.a, problem.b, problem.c))
    row_bytes = problem.batch_count * problem.a.dtype.bytes(problem.k)
    a_reads, b_reads = tiles_n * float(m * row_bytes), tiles_m * float(n * row_bytes)

    # TMA makes more requests of L2 for rows that start between lines, or between sectors.
    a_pitch, b_pitch = (x.pitch_bytes * x.is_aligned for x in (problem.a, problem.b))
    off_lines, off_sectors = (
        (a_reads if a_pitch % unit else 0) + (b_reads if b_pitch % unit else 0)
        for unit in (CACHE_LINE_BYTES, SECTOR_BYTES)
    )
    # See `streaming.evicted_first`. What stays in L2 pushes other lines out.
    takes_turns = np.minimum(later_tiles + f.cluster_k + f.through_memory + f.stream_k, 1)
    kept = takes_turns * (float(a) * (tiles_n > 1) + float(b) * (tiles_m > 1))
    unaligned = a * (not problem.a.is_aligned) + b * (not problem.b.is_aligned)
    counts = {
        "launches": 1,
        "blocks": workers * f.rows * f.columns,
        "later blocks": np.ceil(load / f.neighbours) - 1,
        "steps": length,
        "lone steps": length / np.minimum(waves, f.neighbours),
        "later steps": later_steps,
        "later tiles": later_tiles,
        "helpers": np.maximum(sharers - 1, 1),
        "missing rows": length * (np.maximum(f.tile_m - m, 0) + np.maximum(f.tile_n - n, 0)),
        "bytes read": a_reads + b_reads,
        "bytes read off lines": off_lines,
        "bytes read off sectors": off_sectors,
        "bytes written off lines": c * (problem.c.pitch_bytes % CACHE_LINE_BYTES != 0),
        "operand bytes": a + b + c * problem.reads_c,
        "bytes of C": c * c / (c + device.l2_bytes / 2),  # a small C is written after the launch
        "kept bytes": np.minimum(kept, device.l2_bytes),
        "outputs": problem.batch_count * m * n,
        "repacks": unaligned > 0,
        "unaligned bytes": unaligned,
    }
    table = as_table([counts[name] for name in kind.counted], len(items))
    is_useful = (kind.least_m <= m) & (kind.least_n <= n) & (kind.least_steps <= steps)
    is_useful &= (waves <= kind.most_waves) & (tail <= kind.most_tail)
    facts = {
        "tiles_m": tiles_m,
        "tiles_n": tiles_n,
        "steps": own_steps,
        "sharers": sharers,
        "load": load,
        "waves": waves,
        "tail": tail,
        "blocks": counts["blocks"],
        "padded m": tiles_m * kind.worker_tile[0] / m,
        "padded n": tiles_n * kind.worker_tile[1] / n,
        "several waves": np.minimum(waves, 2),
    }
    return Survey(kind.pool, table, is_useful, facts | _facts_of(problem, (a, b, c), device))


def _facts_of(problem: Problem, sizes: tuple[int, ...], device: Device) -> dict[str, Any]:
    facts: dict[str, Any] = {"m": problem.m, "n": problem.n, "k": max(problem.k, 1)}
    facts["batch"] = problem.batch_count
    for name, operand, size in zip("ABC", (problem.a, problem.b, problem.c), sizes, strict=True):
        facts[f"{name} in L2"] = max(size, 1) / device.l2_bytes
        facts[f"{name}'s alignment"] = math.gcd(operand.pitch_bytes, CACHE_LINE_BYTES)
    return facts


def _ceil_div(size: Any, step: np.ndarray) -> np.ndarray:
    return np.ceil(size / step)  # NumPy's floor division takes several times as long
