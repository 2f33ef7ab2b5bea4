"""Estimates how long the direct kernel takes: the slowest of memory, L2, L1, issue and latency."""

import math
from functools import lru_cache
from itertools import islice

from ..configs import Config
from ..configs.direct import Direct, oriented
from ..core.device import Device
from ..core.dtypes import FP32, FP64
from ..core.operand import Operand
from ..core.problem import Problem, ceil_div
from ..core.workspace import CACHE_LINE_BYTES, stored_bytes
from ..kernels.direct.arrangement import WARP, Arrangement, arrange
from ..kernels.direct_interface import Side
from .cost_mma import LATENCY_CYCLES, rates_of

LAUNCH_MICROSECONDS = 4.0  # about what the fitted costs of other kernels hold for it
SECTOR_BYTES = 32
SCHEDULERS = 4
# Instructions of one thread, as counted in the machine code.
SETUP, SETUP_PER_LOAD, PER_LOAD, PER_STORE, PER_FINISH = 110, 6, 3, 16, 90
HIT_CYCLES = 250  # of a step whose lines the step before it has brought near
FOLD_CYCLES = 100
FINISH_CYCLES = 600  # for each 16 splits, in the second launch


def ranked(
    problem: Problem, device: Device, wanted: Direct, count: int | None = None
) -> dict[Config, float]:
    """The candidates that can run and their microseconds, fastest first."""
    if found := _fastest_first(problem, device, wanted):
        return dict(islice(found.items(), count))
    reason = next(wanted.candidates(problem, device)).why_not(problem, device)
    raise ValueError(f"config {wanted} cannot run {problem}: {reason}")


@lru_cache(maxsize=1024)
def _fastest_first(problem: Problem, device: Device, wanted: Direct) -> dict[Config, float]:
    problem = oriented(problem)
    configs = (x for x in wanted.candidates(problem, device) if not x.why_not(problem, device))
    times = [(each, estimate(problem, each, device)) for each in configs]
    return dict(sorted(times, key=lambda pair: pair[1]))


def memory_microseconds(problem: Problem, device: Device) -> float:
    """To move each element once."""
    rates, operands = rates_of(device), (problem.a, problem.b, *[problem.c] * (1 + problem.reads_c))
    size = sum(stored_bytes(each, problem.batch) for each in operands)
    return size / (device.sms * rates.memory_bytes * rates.megahertz)


def estimate(problem: Problem, config: Direct, device: Device) -> float:
    """In microseconds, for an `oriented` problem."""
    laid, rates, splits = arrange(problem, config), rates_of(device), config.split_k or 1
    spec, warps = laid.spec, laid.spec.threads // WARP
    blocks = ceil_div(laid.blocks * splits, device.sms)  # on the busiest SM
    chunks = ceil_div(problem.k, spec.chunk * laid.lanes * splits)  # of one thread

    lanes = min(laid.lanes, WARP) if laid.lanes_are_neighbours else max(WARP // laid.patches, 1)
    in_warp = _traffic(problem, laid, WARP // lanes, lanes, CACHE_LINE_BYTES)
    in_block = _traffic(problem, laid, laid.patches, laid.lanes, SECTOR_BYTES)
    stores, scattered = _stores(problem, laid)
    folding = 2 * config.sum_registers(spec.a) * (laid.lanes > 1) * (1 + (laid.lanes > 8))
    steps = sum(divmod(chunks, spec.chunks_in_flight))
    misses = min(steps, chunks * in_block * SECTOR_BYTES / (64 * spec.threads) + 1)
    waiting = misses * LATENCY_CYCLES + (steps - misses) * HIT_CYCLES
    waiting += FOLD_CYCLES * (laid.lanes.bit_length() - 1)
    own = _instructions(problem, laid, chunks, stores, device)
    cycles = (
        memory_microseconds(problem, device) * rates.megahertz,
        blocks * (chunks * in_block + warps * scattered) * SECTOR_BYTES / rates.l2_bytes,
        blocks * warps * (chunks * in_warp + scattered / 2 + folding),
        blocks * warps * own / SCHEDULERS,
        max(blocks / spec.blocks_per_sm, 1) * (waiting + own),
    )
    time = LAUNCH_MICROSECONDS + sum(part**4 for part in cycles) ** (1 / 4) / rates.megahertz
    if splits == 1:
        return time
    partials = splits * stored_bytes(problem.c, problem.batch) / (device.sms * rates.l2_bytes)
    finishing = (FINISH_CYCLES * ceil_div(splits, 16) + partials) / rates.megahertz
    return time + finishing + LAUNCH_MICROSECONDS * (1 + problem.a.dtype.is_complex) / 2


def _instructions(
    problem: Problem, laid: Arrangement, chunks: int, stores: int, device: Device
) -> float:
    """The issue slots of one thread."""
    spec, dtype = laid.spec, problem.a.dtype
    (rows, columns, _), loads = spec.config.blk, sum(_loads(x, spec.chunk) for x in spec.sides)
    cores = {FP32: 128 if device.capability > (8, 0) else 64}
    cores[FP64] = min(64, int(rates_of(device).fp64_multiply_adds))
    slots = SCHEDULERS * WARP / cores.get(dtype.sum_type, 64) * (4 if dtype.is_complex else 1)
    step = spec.chunk * (rows * columns * slots + (rows + columns) * (dtype.size < 4))
    if spec.config.uses_mma:
        step, loads = 64, 8
    folding = spec.config.sum_registers(dtype) * 2 * (laid.lanes > 1)
    ending = folding + stores * (PER_STORE if laid.is_plain else PER_FINISH)
    return SETUP + SETUP_PER_LOAD * (rows + columns) + chunks * (step + PER_LOAD * loads) + ending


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
