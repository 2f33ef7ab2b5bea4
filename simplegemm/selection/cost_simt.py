"""Estimates how long a CUDA-core config takes, from the instructions that it issues."""

from functools import partial

from ..configs.simt import Simt
from ..core.device import Device
from ..core.dtypes import FP64
from ..core.problem import VECTOR_BYTES, Problem
from .cost_mma import LATENCY_CYCLES, in_waves, overlapped, rates_of

SCHEDULERS = 4  # in an SM; each issues one instruction of one warp in a cycle
LOOP_INSTRUCTIONS = 12  # for each step: the barrier, counters and addresses
COPY_INSTRUCTIONS = 8  # for each vector: its load, its address and the stores that transpose it
CYCLES_PER_FRAGMENT_LOAD = 2  # of shared memory's time
CYCLES_PER_STORED_RUN = 250
# Adding splits in a cluster saves the host a launch, which is worth so much of the GPU's time.
CLUSTER_MICROSECONDS = 2.0


def estimate(problem: Problem, config: Simt, device: Device) -> float:
    """In microseconds."""
    resident = config.blocks_per_sm(problem.a.dtype.size, device.shared_memory)
    wave_cycles = partial(_wave_cycles, problem, config, device)
    saved = CLUSTER_MICROSECONDS * config.adds_in_cluster(problem, device)
    return in_waves(problem, config, device, resident, wave_cycles) - saved


def _wave_cycles(problem: Problem, config: Simt, device: Device, blocks: int, steps: int) -> float:
    """The time in which `blocks` blocks that share an SM each make one tile."""
    (m, n, k), (rows, columns), size = config.blk, config.patch, problem.a.dtype.size
    rates, vector = rates_of(device), VECTOR_BYTES // size
    cores = 64 if device.capability <= (8, 0) else 128
    if problem.a.dtype == FP64:
        cores = min(cores // 2, int(rates.fp64_multiply_adds))
    warps = blocks * config.threads // 32
    fragment_loads = k * (rows + columns) / vector
    copies = (m + n) * k / (vector * config.threads)
    others = fragment_loads + COPY_INSTRUCTIONS * copies + LOOP_INSTRUCTIONS
    issuing = max(warps / SCHEDULERS, 1) * (k * rows * columns * 32 * SCHEDULERS / cores + others)
    sharing = warps * (CYCLES_PER_FRAGMENT_LOAD * fragment_loads + COPY_INSTRUCTIONS * copies)
    loading = blocks * (min(m, problem.m) + min(n, problem.n)) * k * size / rates.l2_bytes
    step = overlapped(issuing, sharing, loading, LATENCY_CYCLES)
    return steps * step + 2 * LATENCY_CYCLES + CYCLES_PER_STORED_RUN * rows * columns / vector
