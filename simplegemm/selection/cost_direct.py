"""Estimates a direct kernel's time: about the slowest of memory, L2, L1, issue and latency."""

import math
from collections.abc import Iterable
from functools import cache, lru_cache
from itertools import islice
from typing import Any

from ..configs import Config
from ..configs.direct import Direct, oriented
from ..core import shipped
from ..core.device import Device
from ..core.documents import Format
from ..core.dtypes import Precision
from ..core.operand import VECTOR_BYTES, Operand
from ..core.problem import Problem
from . import counts_direct
from .cost_mma import rates_of
from .counts_direct import Counts

FORMAT = Format("simplegemm-prices", 1)
PRICES_FILE = shipped.TABLES / "direct.prices.json"  # which `bench/fit_direct.py` writes
SERIAL = "besides"  # the work that overlaps no other
SHARPNESS = 3  # of the norm that stands for the slowest unit
CORES = 128  # the most that an SM has
SHORTLIST, COARSE_BITS = 4, 4


def ranked(
    problem: Problem, device: Device, wanted: Direct, count: int | None = None
) -> dict[Config, float]:
    """The candidates that can run and their microseconds, fastest first."""
    found = _shortlist(problem, device, wanted) if count and count <= SHORTLIST else None
    if found := found or _fastest_first(problem, device, wanted):
        return dict(islice(found.items(), count))
    reason = next(wanted.candidates(problem, device)).why_not(problem, device)
    reason = reason or "its stages would not fit in shared memory"
    raise ValueError(f"config {wanted} cannot run {problem}: {reason}")


@lru_cache(maxsize=16)
def _shortlist(problem: Problem, device: Device, wanted: Direct) -> dict[Direct, float]:
    """One full ranking serves many sizes, or a growing sequence would pay for one at each token."""
    sizes, batch = _coarse(problem.c.shape + (problem.k,)), _coarse(problem.batch)

    def resized(operand: Operand, axes: str) -> Operand:
        strides = _coarse(operand.strides), _coarse(operand.batch_strides)
        shape = sizes["mnk".index(axes[0])], sizes["mnk".index(axes[1])]
        return operand._replace(shape=shape, strides=strides[0], batch_strides=strides[1])

    best = _fastest_first(problem.map(resized, batch), device, wanted)
    return _priced(problem, device, islice(best, SHORTLIST))


def _coarse(sizes: tuple[int, ...]) -> Any:
    """Each keeps its first few bits, and the vectors that divide it."""
    steps = (1 << max(each.bit_length() - COARSE_BITS, 0) for each in sizes)
    return tuple(
        size
        if step <= VECTOR_BYTES
        else size // step * step + math.gcd(size, VECTOR_BYTES) % VECTOR_BYTES
        for size, step in zip(sizes, steps, strict=True)
    )


@lru_cache(maxsize=1024)
def _fastest_first(problem: Problem, device: Device, wanted: Direct) -> dict[Direct, float]:
    return _priced(problem, device, wanted.candidates(problem, device))


def _priced(problem: Problem, device: Device, configs: Iterable[Direct]) -> dict[Direct, float]:
    times, turned = {}, [oriented(problem, is_staged) for is_staged in (False, True)]
    for config in configs:
        if config.why_not(problem, device):
            continue
        if counts := counts_direct.count(turned[config.is_staged], config, device):
            times[config] = price(model_of(config, problem), counts, device)
    return dict(sorted(times.items(), key=lambda pair: pair[1]))


@cache
def prices() -> dict[str, Counts]:
    """For each model, the cycles that one of each kind of work takes."""
    return FORMAT.read(PRICES_FILE)["prices"]


def model_of(config: Config, problem: Problem) -> str:
    """The kind of kernel, and then the variant."""
    if not isinstance(config, Direct):
        return f"tiled {config.kernel_class.partition('.')[0]} {problem.a.dtype.size}-byte"
    kind, tile = "staged" if config.is_staged else "unstaged", "x".join(map(str, config.blk))
    return f"{kind} {tile} {problem.a.dtype.size}-byte" + " complex" * problem.a.dtype.is_complex


def price(model: str, counts: Counts, device: Device) -> float:
    """In microseconds. A variant that was never timed has the prices of its kind."""
    own = prices().get(model) or prices()[model.split()[0]]
    cycles = {
        unit: sum(own[unit].get(name, 0) * amount for name, amount in work.items())
        for unit, work in counts.items()
    }
    serial = cycles.pop(SERIAL)
    slowest = sum(each**SHARPNESS for each in cycles.values()) ** (1 / SHARPNESS)
    return (serial + slowest) / rates_of(device).megahertz


def least_microseconds(problem: Problem, device: Device) -> float:
    """No candidate multiplies faster."""
    rates, dtype = rates_of(device), problem.a.dtype
    multiply_adds = (
        problem.batch_count * problem.m * problem.n * problem.k * (4 if dtype.is_complex else 1)
    )
    on_tensor_cores = dtype.size == 2 or problem.precision == Precision.TF32
    rate = rates.multiply_adds / 4 if on_tensor_cores else CORES
    return multiply_adds / (rate * device.sms * rates.megahertz)
