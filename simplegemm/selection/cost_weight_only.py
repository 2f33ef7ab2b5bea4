"""Ranks the weight-only kernel's configs. The constants are fitted to an H200."""

from functools import partial

from ..configs.weight_only import WeightOnly, count_weights
from ..core.device import Device
from ..core.packing import K_STEP, STRIP_ROWS
from ..core.problem import Problem, ceil_div
from .cost_mma import TENSOR_CORES, overlapped, rates_of
from .tiling import MAX_SHARERS

WGMMA_MULTIPLY_ADDS = 2048  # of an SM, in a cycle
WGMMA_SHARE = 0.85  # of that rate, under load
MEMORY_SHARE = 0.85  # of the peak
# Cycles.
WIDENING = 20  # of one scheduler, for 16 x 16 weights
STEP_LATENCY = 40  # that a warp waits in each step
WEIGHT_BYTE, TOKEN_BYTE, STEP_LOADED = 0.051, 0.01, 14  # to load into one SM
SUM_IN_CLUSTER, SUM_HANDED_OVER = 0.38, 0.11  # for each of a tile's sums
# Microseconds.
LATENCY, START, SHARED_STORE = 1.0, 3.0, 0.25
CLUSTER_SUM, CLUSTER_BLOCK, HAND_OVER, SECOND_LAUNCH = 0.38, 0.13, 2.2, 3.0


def estimate(problem: Problem, config: WeightOnly, device: Device) -> float:
    """In microseconds."""
    packing, splits = problem.b.packing, config.split_k or 1
    assert packing
    resident = config.blocks_per_sm(packing, count_weights(problem), device)
    tiles, steps = config.tile_count(problem), ceil_div(max(problem.k, 1), K_STEP)
    wave = partial(_wave_cycles, problem, config, device)
    if config.stream_k:
        blocks, splits, steps = _stream_k(tiles, steps, splits, device.sms * resident)
        per_sm = ceil_div(blocks, device.sms)
        waves, cycles = 1, wave(per_sm, steps)
    else:
        blocks, steps = tiles * splits, ceil_div(steps, splits)
        spanned = splits if config.in_cluster else 1  # A large cluster leaves some SMs out.
        per_sm = ceil_div(blocks, device.clusters(spanned) * spanned)
        whole, rest = divmod(per_sm, resident)
        waves, cycles = whole + bool(rest), whole * wave(resident, steps) + wave(rest, steps)
    megahertz = rates_of(device).megahertz

    streamed = problem.n * problem.k * packing.bits / 8
    streamed *= problem.batch_count if any(problem.b.batch_strides) else 1
    loading = min(blocks, device.sms * resident) * min(config.all_stages, steps)
    in_flight = loading * config.blk[1] * K_STEP * packing.bits / 8
    from_memory = overlapped(
        streamed / (MEMORY_SHARE * device.memory_rate), streamed * LATENCY / in_flight
    )
    time = START + overlapped(cycles / megahertz, from_memory)
    sums = min(config.blk[0], problem.m) * config.blk[1] / megahertz
    if config.stream_k:
        return time + HAND_OVER + (splits - 1) * sums * SUM_HANDED_OVER
    ending = 0 if config.stores_registers(problem) else SHARED_STORE
    if config.splits_through_workspace:
        partials = 4 * splits * problem.batch_count * problem.m * problem.n
        time += SECOND_LAUNCH + 2 * partials / device.memory_rate
    elif splits > 1:
        ending += CLUSTER_SUM + CLUSTER_BLOCK * splits + sums * SUM_IN_CLUSTER
    return time + waves * ending


def _stream_k(tiles: int, steps: int, splits: int, resident: int) -> tuple[int, int, int]:
    """The blocks, how many share a tile, and the steps of the one that has most."""
    whole, rest = divmod(tiles, resident)
    if splits > 1 and rest:
        splits = min(splits, resident // rest)
        return resident if whole else rest * splits, splits, whole * steps + ceil_div(steps, splits)
    share = max(ceil_div(tiles * steps, resident), ceil_div(steps, MAX_SHARERS))
    return ceil_div(tiles * steps, share), 1 + ceil_div(steps, share), share


def _wave_cycles(
    problem: Problem, config: WeightOnly, device: Device, blocks: int, steps: int
) -> float:
    """Of so many blocks that share an SM."""
    packing, (tokens, rows, _) = problem.b.packing, config.blk
    assert packing
    rate = WGMMA_MULTIPLY_ADDS * WGMMA_SHARE
    rate = rate if config.uses_wgmma else rates_of(device).multiply_adds
    widening = rows // STRIP_ROWS * K_STEP // 16 * WIDENING / TENSOR_CORES
    multiplying = tokens * rows * K_STEP / rate
    loading = rows * K_STEP * packing.bits / 8 * WEIGHT_BYTE + 2 * tokens * K_STEP * TOKEN_BYTE
    loading += STEP_LOADED
    # A team of warps does one thing after another, and only other teams fill its gaps.
    alone = STEP_LATENCY + (widening + multiplying) * TENSOR_CORES / config.team_warps
    busy = (blocks * steps * each for each in (widening, multiplying, loading))
    return overlapped(*busy, bool(blocks) * ceil_div(steps, config.slices) * alone)
