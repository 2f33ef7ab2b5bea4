"""Estimates how long an mma.sync config takes, from the rates of the GPU's units."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..configs.atom import Atom
from ..configs.base import Config
from ..configs.mma import MmaConfig
from ..core.device import Device
from ..core.dtypes import FP64
from ..core.problem import Problem, ceil_div
from .calibration import Pool, Survey

SHARED_BYTES_PER_CYCLE = 128
L2_HIT_BYTES_PER_CYCLE = 64  # into one SM, of tiles that its neighbours load too
TENSOR_CORES = 4  # in an SM; a warp uses only one
LAUNCH_MICROSECONDS = 3.0
LATENCY_CYCLES = 1000  # of a load from memory
QUEUED_LATENCY_CYCLES = 2000  # ... behind the many that tensor cores need in flight
BARRIER_CYCLES = 50  # that the tensor cores lose at the end of each step
CYCLES_PER_STORED_ROW = 24  # of a warp's sums
TRAITS = ("log tile_m", "log tile_n", "log tile_k", "log split_k", "log tiles")


class Rates(NamedTuple):
    """Of one SM in one cycle. Ratios to the SM count vary little within an architecture."""

    multiply_adds: float  # of 16-bit inputs into fp32, with mma.sync
    fp64_multiply_adds: float
    l2_bytes: float
    memory_bytes: float
    megahertz: int

    def multiply_adds_of(self, atom: Atom) -> float:
        if atom.dtype == FP64:
            return self.fp64_multiply_adds
        products = 1.5 if atom.is_halved else 1  # three for each pair of halves
        return self.multiply_adds * 2 / atom.size / products


# From the data sheets of a typical card. GeForce cards sum in fp32 at half these rates.
RATES = {
    (7, 5): Rates(512, 2, 24, 5.0, 1500),  # T4
    (8, 0): Rates(1024, 64, 32, 11.0, 1400),  # A100
    (8, 6): Rates(512, 2, 24, 5.5, 1700),  # A10
    (8, 9): Rates(512, 2, 24, 2.5, 2400),  # L40S
    (9, 0): Rates(1200, 128, 26, 12.0, 1900),  # H100
    (10, 0): Rates(1024, 64, 32, 24.0, 1900),  # B200
    (12, 0): Rates(512, 2, 24, 3.8, 2400),  # RTX PRO 6000
}


def rates_of(device: Device) -> Rates:
    return RATES[max(known for known in RATES if known <= device.capability)]


def survey(
    estimate: Callable[[Problem, Any, Device], float],
    problem: Problem,
    wanted: Config,
    device: Device,
) -> Survey:
    """For any kernel that has one block for each tile and split."""
    completed = dict.fromkeys(wanted.candidates(problem, device))
    configs = [each for each in completed if each.why_not(problem, device) is None]
    times = np.array([estimate(problem, each, device) for each in configs])
    sizes = [(*each.blk, each.split_k or 1, each.tile_count(problem)) for each in configs]
    logarithms = np.log(np.reshape(sizes, (-1, len(TRAITS)))).T
    pool = Pool(
        configs, {"all": times}, np.ones((1, 1)), dict(zip(TRAITS, logarithms, strict=True))
    )
    facts = {"m": max(problem.m, 1), "n": max(problem.n, 1), "k": max(problem.k, 1)}
    return Survey(pool, np.ones((1, len(configs))), np.full(len(configs), True), facts)


def estimate(problem: Problem, config: MmaConfig, device: Device) -> float:
    """In microseconds."""
    atom = config.atom(problem.a.dtype, problem.precision, device.capability)
    wave_cycles = partial(_wave_cycles, problem, config, atom, rates_of(device))
    return in_waves(problem, config, device, config.blocks_per_sm(atom, device), wave_cycles)


def in_waves(
    problem: Problem,
    config: Config,
    device: Device,
    resident: int,
    wave_cycles: Callable[[int, int], float],
) -> float:
    """The microseconds of any kernel that has one block for each tile and split."""
    rates, size, splits = rates_of(device), problem.a.dtype.size, config.split_k or 1
    steps = ceil_div(ceil_div(problem.k, config.blk[2]), splits)
    blocks = config.tile_count(problem) * splits
    waves, rest = divmod(ceil_div(blocks, device.sms), resident)
    cycles = waves * wave_cycles(resident, steps) + (wave_cycles(rest, steps) if rest else 0)

    outputs = problem.batch_count * problem.m * problem.n
    inputs = problem.batch_count * (problem.m + problem.n) * problem.k
    traffic = inputs * size + outputs * problem.c.dtype.size
    cycles = overlapped(cycles, traffic / (device.sms * rates.memory_bytes))
    if splits == 1:
        return LAUNCH_MICROSECONDS + cycles / rates.megahertz
    # The partial sums are written, and read again by a second launch.
    cycles += 2 * problem.a.dtype.sum_type.size * outputs * splits / (device.sms * rates.l2_bytes)
    return 2 * LAUNCH_MICROSECONDS + cycles / rates.megahertz


def overlapped(*times: float) -> float:
    """Units overlap well but not fully: a norm is a maximum that feels the runners-up."""
    return sum(time**4 for time in times) ** (1 / 4)


def _wave_cycles(
    problem: Problem, config: MmaConfig, atom: Atom, rates: Rates, blocks: int, steps: int
) -> float:
    """The time in which `blocks` blocks that share an SM each make one tile."""
    (m, n, k), size, warps = config.blk, atom.size, config.threads // 32
    busy = min(1, blocks * warps / TENSOR_CORES)
    multiplying = blocks * m * n * k / (rates.multiply_adds_of(atom) * busy)
    fragment_bytes = warps * sum(config.warp_tile) * k * size
    sharing = blocks * (fragment_bytes + config.stage_bytes(atom)) / SHARED_BYTES_PER_CYCLE
    loading = blocks * (min(m, problem.m) + min(n, problem.n)) * k * size / L2_HIT_BYTES_PER_CYCLE
    waiting = QUEUED_LATENCY_CYCLES / ((config.stages or 2) - 1)
    step = overlapped(multiplying, sharing, loading, waiting) + blocks * BARRIER_CYCLES
    storing = CYCLES_PER_STORED_ROW * config.warp_tile[0] * config.warp_tile[1] / 32
    return steps * step + 2 * QUEUED_LATENCY_CYCLES + storing
