"""Ranks the weight-only kernel's configs, from data-sheet rates and its main loop's length."""

from ..configs.weight_only import WeightOnly, count_weights
from ..core.device import Device
from ..core.packing import K_STEP, STRIP_ROWS
from ..core.problem import Problem, ceil_div
from .cost_mma import rates_of

WGMMA_MULTIPLY_ADDS = 2048  # of an SM, in a cycle
WIDENING = 18  # instructions for a slice of a strip, with its share of the loop
FULL_WARPS = 8  # on an SM, which hide each other's waits
LATENCY, START, CLUSTER_SUM, SECOND_LAUNCH = 1.5, 1.5, 0.5, 3.0  # microseconds


def estimate(problem: Problem, config: WeightOnly, device: Device) -> float:
    """In microseconds."""
    packing, weights, (tokens, rows, _) = problem.b.packing, count_weights(problem), config.blk
    assert packing and config.split_k and config.warps
    steps = ceil_div(ceil_div(max(problem.k, 1), K_STEP), config.split_k)
    blocks = config.tile_count(problem) * config.split_k
    resident = config.blocks_per_sm(packing, weights, device)
    # A large cluster leaves some SMs out.
    spanned = ceil_div(config.split_k, resident) if config.in_cluster else 1
    usable = device.clusters(spanned) * spanned
    per_sm = ceil_div(blocks, usable)

    slices = rows // STRIP_ROWS * K_STEP // 16
    issue = slices * (WIDENING + (1 if config.uses_wgmma else tokens / 6)) / 4
    rates = rates_of(device)
    rate = WGMMA_MULTIPLY_ADDS if config.uses_wgmma else rates.multiply_adds
    tensor = slices * STRIP_ROWS * 16 * tokens / rate
    loads = config.stage_bytes(packing, weights) / rates.l2_bytes
    step = max(issue, tensor, loads) + 0.15 * (issue + loads)
    if min(per_sm, resident) * config.warps < FULL_WARPS:
        step *= 1.4
    stores = tokens * rows / 8
    on_sms = per_sm * (steps * step + stores) / rates.megahertz

    streamed = problem.n * problem.k * packing.bits / 8
    streamed *= problem.batch_count if any(problem.b.batch_strides) else 1
    in_flight = (
        min(blocks, usable * resident) * min(config.steps_ahead, steps) * 32 * slices * packing.bits
    )
    from_memory = streamed / min(0.9 * device.memory_rate, in_flight / LATENCY)
    time = max(on_sms, from_memory) + 0.2 * min(on_sms, from_memory)
    time += START * ceil_div(per_sm, resident)
    if config.splits_through_workspace:
        partials = 4 * config.split_k * problem.batch_count * problem.m * problem.n
        return time + SECOND_LAUNCH + partials / device.memory_rate
    return time + CLUSTER_SUM * (config.split_k > 1)
