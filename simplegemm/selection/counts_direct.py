"""Counts the work of a direct kernel, by the unit that does it. `cost_direct` prices the counts.

Each is for the busiest SM, except those of memory, which are cycles at its peak rate.
"""

import math
from collections import defaultdict

from ..configs import Config
from ..configs.direct import STAGED_THREADS, WARP, Direct
from ..core.device import KIB, Device
from ..core.dtypes import FP32, FP64, DType
from ..core.operand import VECTOR_BYTES, Operand
from ..core.problem import Problem, ceil_div
from ..core.roles import WORKSPACE
from ..core.workspace import CACHE_LINE_BYTES, stored_bytes
from ..kernels.direct.arrangement import Arrangement, arrange
from ..kernels.direct.staging import SHARED_BYTES, is_plain, runs_of, share_out, tile_up
from ..kernels.direct_interface import Side
from . import streaming_direct
from .cost_mma import rates_of

Counts = dict[str, dict[str, float]]

SECTOR_BYTES = 32
SCHEDULERS = 4


def count(problem: Problem, config: Direct, device: Device) -> Counts | None:
    """For an `oriented` problem. None if its stages would not fit in shared memory."""
    counts = (_staged if config.is_staged else _unstaged)(problem, config, device)
    if counts is None:
        return None
    rate, splits = _memory_rate(device), config.split_k or 1
    read, written = traffic(problem)
    counts["memory"]["written"] = written / rate
    partials = splits * written / min(problem.c.dtype.size / 4, 1) / rate if splits > 1 else 0
    counts["besides"] |= {"launch": 1, "split": splits > 1, "partial sums": partials}
    counts["besides"]["memory"] = (read + written) / rate
    return counts


def count_tiled(product: Problem, config: Config, microseconds: float, device: Device) -> Counts:
    """A tiled kernel's own estimate, and what that leaves out: its passes, and very short rows."""
    rate, (read, written) = _memory_rate(device), traffic(product)
    counts: dict[str, float] = defaultdict(float)
    counts |= {"launch": 1, "estimate": microseconds * rates_of(device).megahertz}
    counts |= {"read": read / rate, "written": written / rate}
    counts["tile"] = config.tile_count(product) / device.sms
    counts["ragged write"] = written / rate * (not product.c.has_whole_vectors)
    counts["short write"] = _short_lines(product.c, product.batch) / device.sms
    for operand, major in zip(product.factors, config.required_layout(product), strict=False):
        size = stored_bytes(operand, product.batch)
        transposes = operand.is_row_major != (major == "k")
        counts["short read"] += _short_lines(operand, product.batch) / device.sms
        if operand.buffer == WORKSPACE or transposes or not config.can_read(operand):
            counts["pass"] += 1
            counts["transpose" if transposes else "copy"] += size / rate
            counts["line"] += size / operand.dtype.bytes(min(operand.shape)) / device.sms
        elif not operand.is_aligned:
            counts["ragged"] += size / rate
    return {"besides": counts}


def _short_lines(operand: Operand, batch: tuple[int, ...]) -> float:
    """Its rows or columns, if they are shorter than a cache line."""
    length = operand.dtype.bytes(operand.shape[operand.is_row_major])
    return stored_bytes(operand, batch) / length * (length < CACHE_LINE_BYTES)


def _memory_rate(device: Device) -> float:
    """In bytes a cycle."""
    return device.memory_rate / rates_of(device).megahertz


def traffic(problem: Problem) -> tuple[int, int]:
    """The bytes that are read and written, if each element moves once."""
    a, b, c = (stored_bytes(each, problem.batch) for each in (problem.a, problem.b, problem.c))
    return a + b + c * problem.reads_c, c


def _multiply_adds(dtype: DType, device: Device) -> float:
    """The issue slots of one, on CUDA cores."""
    cores = {FP32: 128 if device.capability > (8, 0) else 64}
    cores[FP64] = min(64, int(rates_of(device).fp64_multiply_adds))
    return SCHEDULERS * WARP / cores.get(dtype.sum_type, 64) * (4 if dtype.is_complex else 1)


def _staged(problem: Problem, config: Direct, device: Device) -> Counts | None:
    tiling, dtype, (m, n, chunk) = tile_up(problem, config), problem.a.dtype, config.blk
    if tiling.shared_bytes > SHARED_BYTES:
        return None
    splits, lanes, matrices, size = config.split_k or 1, tiling.lanes, tiling.matrices, dtype.size
    blocks = ceil_div(tiling.blocks * splits, device.sms)
    resident = min(
        tiling.spec.blocks_per_sm, device.shared_memory * 0.73 // (tiling.shared_bytes + KIB)
    )
    rows, columns = (x / groups for x, groups in zip(problem.c.shape, tiling.groups, strict=True))
    steps, terms = tiling.steps, min(problem.k / splits, tiling.steps * tiling.depth)
    loops = batches = fetched = transposed = cut = copied = 0.0
    runs = runs_of(problem, tiling)
    sides = zip(problem.factors, tiling.shape, (rows, columns), runs[:2], strict=True)
    for operand, side, used, run in sides:
        fast, lines, trips, length = _walked(operand, (matrices, side, tiling.depth), run)
        loops += steps * lines
        batches += steps * lines * ceil_div(trips, 4 if size >= 4 or run > 1 else 12)
        moved = matrices * used * terms * size
        copied += moved / size / run
        fetched += moved * (1 + SECTOR_BYTES / length)
        transposed += moved / size * (fast == 2)
        cut += stored_bytes(operand, problem.batch) * SECTOR_BYTES / length
    fast, lines, trips, length = _walked(problem.c, (matrices, *tiling.shape), runs[2])
    results, plain = matrices * rows * columns, is_plain(problem) or splits > 1
    chunks = ceil_div(math.ceil(terms), lanes * chunk)
    rate, wide = _memory_rate(device), tiling.spec.staged_size
    share = WARP if config.uses_mma else 1
    on_cores, on_tensor_cores = m * n * chunk * chunks * _multiply_adds(dtype, device), 0.0
    if config.uses_mma:
        on_cores, on_tensor_cores = 0, on_cores / WARP
    fragments = chunks * chunk * (m + n) * wide / (VECTOR_BYTES * share)
    issue = {
        "block": 1,
        "step": steps,
        "copy loop": loops,
        "copy": batches * (size >= 4),
        "widening copy": batches * (size < 4),
        "chunk": chunks,
        "multiply-add": on_cores,
        "tf32": on_tensor_cores * (dtype.sum_type is FP32),
        "fp64": on_tensor_cores * (dtype.sum_type is FP64),
        "store loop": lines,
        "store": lines * ceil_div(trips, 4) * (lanes == 1 and plain),
        "finish": lines * trips * (lanes > 1 or not plain) * (1 + 3 * (not plain)),
        "lane": lines * trips * (lanes - 1),
    }
    waves = max(blocks / max(resident, 1), 1)
    waiting = issue | {"fragment": fragments}
    return {
        "besides": {"few blocks": _few(problem, min(blocks, resident), device)},
        "memory": {
            **_reading(problem, tiling.groups, False, device),
            "cut read": cut / rate,
            "cut write": traffic(problem)[1] * SECTOR_BYTES / length / rate,
        },
        "L2": {
            "read": blocks * fetched,
            "written": blocks * results * problem.c.dtype.size * (1 + SECTOR_BYTES / length),
        },
        "L1": {
            "fragment": blocks * fragments,
            "copy": blocks * copied / STAGED_THREADS,
            "transposed": blocks * transposed * wide / STAGED_THREADS,
            "sum": blocks * config.sum_registers(dtype),
            "transposed sum": blocks * results * wide * (fast == 1) / STAGED_THREADS,
        },
        "issue": {name: blocks * each for name, each in issue.items()},
        "latency": {name: waves * each for name, each in waiting.items()},
    }


def _walked(operand: Operand, tile: tuple[int, int, int], run: int) -> tuple[int, int, int, float]:
    """The fast axis, a thread's lines and its elements in each, and the bytes that lie together."""
    fast, sizes, threads = share_out(operand, tile, run)
    outer, along, across = map(ceil_div, sizes, threads)
    length = sizes[1] * run * operand.dtype.size / max(operand.strides[fast - 1], 1)
    if operand.strides[2 - fast] in (0, sizes[1] * run):  # the lines join up
        length = math.inf
    return fast, outer * along, across, length


def _unstaged(problem: Problem, config: Direct, device: Device) -> Counts:
    laid, splits, dtype = arrange(problem, config), config.split_k or 1, problem.a.dtype
    spec, (rows, columns, _) = laid.spec, config.blk
    blocks = ceil_div(laid.blocks * splits, device.sms)
    warps = blocks * spec.threads // WARP
    chunks = ceil_div(problem.k, spec.chunk * laid.lanes * splits)  # of one thread

    lanes = min(laid.lanes, WARP) if laid.lanes_are_neighbours else max(WARP // laid.patches, 1)
    lines = _traffic(problem, laid, WARP // lanes, lanes, CACHE_LINE_BYTES)
    sectors = _traffic(problem, laid, WARP // lanes, lanes, SECTOR_BYTES)
    fetched = _traffic(problem, laid, laid.patches, laid.lanes, SECTOR_BYTES)
    stores, scattered = _stores(problem, laid)
    steps = chunks if config.uses_mma else ceil_div(chunks, spec.chunks_in_flight)
    misses = min(steps, chunks * fetched * SECTOR_BYTES / (64 * spec.threads) + 1)
    loads = chunks * (8 if config.uses_mma else sum(_loads(x, spec.chunk) for x in spec.sides))
    terms, halvings = chunks * spec.chunk * (not config.uses_mma), laid.lanes.bit_length() - 1
    skipped = 0 if config.uses_mma else steps * spec.chunks_in_flight - chunks
    folded = config.sum_registers(dtype) * (laid.lanes > 1)
    issue = {
        "thread": 1,
        "address": rows + columns,
        "step": steps,
        "skipped load": skipped * loads / chunks,
        "load": loads,
        "widening": terms * (rows + columns) * (dtype.size < 4),
        "multiply-add": terms * rows * columns * _multiply_adds(dtype, device),
        "mma": chunks * config.uses_mma,
        "fold": folded,
        "halving": max(halvings - 3, 0),
        "halved": folded * max(halvings - 3, 0),
        "lane": stores * min(laid.lanes - 1, 8),
        "store": stores * laid.is_plain,
        "finish": stores * (not laid.is_plain),
        "finished": stores * (not laid.is_plain) * spec.sides[1].run,
    }
    waves = max(blocks / spec.blocks_per_sm, 1)
    waiting, cut = issue | {"miss": misses}, _cut_bytes(problem, laid) / _memory_rate(device)
    if reads_ahead := _reads_ahead(problem, laid, splits, device):
        waiting |= {"step": 0, "miss": 0, "step in L2": steps}
    return {
        "besides": {
            "finish": not laid.is_plain,
            "cut read": cut,
            "few blocks": _few(problem, min(blocks, spec.blocks_per_sm), device),
            "code": rows * columns * spec.chunk * spec.chunks_in_flight,
        },
        "memory": _reading(problem, laid.groups, reads_ahead, device) | {"cut read": cut},
        "L2": {"read": blocks * chunks * fetched, "written": warps * scattered},
        "L1": {
            "load": warps * loads,
            "line": warps * chunks * lines,
            "sector": warps * chunks * sectors,
            "store": warps * scattered,
            "fold": warps * folded,
        },
        "issue": {name: warps / SCHEDULERS * each for name, each in issue.items()},
        "latency": {name: waves * each for name, each in waiting.items()},
    }


def _reading(
    problem: Problem, groups: tuple[int, int], reads_ahead: bool, device: Device
) -> dict[str, float]:
    is_evicted = any(streaming_direct.evicted_first(problem, groups, device))
    name = "read ahead" if reads_ahead else "read once" if is_evicted else "read"
    return {name: traffic(problem)[0] / _memory_rate(device)}


def _few(problem: Problem, resident: float, device: Device) -> float:
    """The fewer blocks share an SM, the more of the time none of them has a load in flight."""
    return sum(traffic(problem)) / _memory_rate(device) / max(resident, 1)


def _reads_ahead(problem: Problem, laid: Arrangement, splits: int, device: Device) -> bool:
    plans = streaming_direct.read_ahead(problem, laid.groups, laid.blocks, splits, device)
    return 2 * sum(each.end for each in plans) > traffic(problem)[0]


def _cut_bytes(problem: Problem, laid: Arrangement) -> float:
    """The rest of the cache lines of which a block reads only a part, in the larger operand."""
    at = int(problem.m <= problem.n)
    operand = problem.factors[at]
    if laid.lanes_are_neighbours or laid.groups[at] == 1:
        return 0.0
    length = operand.dtype.bytes(laid.members[at] * laid.spec.sides[at].rows)
    return stored_bytes(operand, problem.batch) * max(CACHE_LINE_BYTES / length - 1, 0)


def _loads(side: Side, chunk: int) -> int:
    return side.rows * chunk // math.prod(side.load)


def _traffic(problem: Problem, laid: Arrangement, patches: int, lanes: int, unit: int) -> float:
    """The pieces of `unit` bytes that so many neighbouring threads touch, for a chunk each."""
    spec, total = laid.spec, 0.0
    across = min(laid.members[1], patches)
    down = min(laid.members[0], patches / across)
    counts = spec.config.patch_counts(problem)
    matrices = max(patches / math.prod((*laid.members, *laid.groups)), 1)
    for operand, side, sharers, count in zip(
        (problem.a, problem.b), spec.sides, (across, down), counts, strict=True
    ):
        distinct = min(patches / sharers, count * (matrices if any(operand.batch_strides) else 1))
        if unit == SECTOR_BYTES:  # L1 keeps a sector for the loads that follow
            rows = min(distinct * side.rows, operand.shape[0] * matrices)
            total += _pieces(operand, rows, lanes * spec.chunk, unit, is_reused=True)
        elif spec.config.uses_mma:
            total += 4 * _pieces(operand, 8, spec.chunk, unit) * side.run**0.5
        else:
            height, depth = side.load
            # The rows of a run lie between those of neighbouring threads.
            rows = distinct * side.run if side.run > height else distinct * height
            pieces = _pieces(operand, rows, lanes * depth, unit)
            pieces = min(pieces, distinct * lanes)
            least = WARP * operand.dtype.bytes(height * depth) / unit
            total += _loads(side, spec.chunk) * max(pieces, least, 1)
    return total


def _pieces(operand: Operand, rows: float, terms: int, unit: int, is_reused: bool = False) -> float:
    """Of `unit` bytes, under a block of the operand. A long batch continues its rows."""
    size, (between_rows, between_terms) = operand.dtype.size, operand.strides
    if between_terms == 1 or (not between_rows and between_terms):
        span: float = min(terms, operand.shape[1]) * size * min(between_terms, unit // size)
        pitch = size * (between_rows or operand.shape[1] * between_terms)
        # The rest of a sector along K serves a later step, if L1 still has it.
        least = unit / 2 if is_reused else unit
        return rows * min(max(span, least), max(pitch, span)) / unit
    span = rows * size * min(between_rows or 1, unit // size)
    return terms * max(span, min(unit, size * between_terms or unit)) / unit


def _stores(problem: Problem, laid: Arrangement) -> tuple[int, float]:
    """The runs that one thread finishes, and the sectors that its warp writes."""
    (rows, columns), c = laid.spec.sides, problem.c
    runs = rows.rows * columns.rows // columns.run
    adjacent = laid.members[1] * columns.run if c.strides[1] == 1 else 1
    if not laid.is_plain and columns.run > 1 and not c.is_aligned_by_rows:
        adjacent = 1
    # Short rows share sectors with the rows of neighbouring threads.
    pitch = c.dtype.bytes(c.strides[0]) if laid.members[0] > 1 else SECTOR_BYTES
    spread = max(min(pitch, SECTOR_BYTES) / min(adjacent, problem.n), c.dtype.size)
    per_element = spread / SECTOR_BYTES
    elements = min(rows.rows, problem.m) * min(columns.rows, problem.n) * WARP / laid.lanes
    return ceil_div(runs, laid.lanes), elements * per_element
