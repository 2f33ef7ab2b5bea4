"""Picks a config for a problem: the caller's, else a tuned one, else the cost model's."""

import math
import warnings
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ..configs import Config, family_of, kernel_family, parse
from ..configs.direct import Direct
from ..core.device import Device
from ..core.problem import Problem, round_up
from . import calibration, cost_direct, cost_mma, cost_simt, cost_weight_only, cost_wgmma, tables
from .calibration import Correction, Survey

# By the folder of `simplegemm.kernels` that a config's kernel is in.
COST_MODELS: dict[str, Callable[[Problem, Any, Device], Survey]] = {
    "wgmma": cost_wgmma.survey,
    "mma": partial(cost_mma.survey, cost_mma.estimate),
    "simt": partial(cost_mma.survey, cost_simt.estimate),
    "weight_only": partial(cost_mma.survey, cost_weight_only.estimate),
}
SHORTLIST = 96  # candidates, by their estimates, that are worth timing
MAX_RANKINGS = 8192
EXACT_ROWS, ROW_STEP = 64, 16
OUTER_PRODUCT_TILE = (64, 128)


def candidates(problem: Problem, device: Device, config: Config | None = None) -> list[Config]:
    """The complete configs that keep the fields of `config` and can run the problem."""
    return list(ranked(problem, device, config))


def ranked(
    problem: Problem, device: Device, config: Config | None = None, count: int | None = None
) -> dict[Config, float]:
    """The candidates and the microseconds that the cost model expects of each, fastest first."""
    if isinstance(config, Direct):
        return cost_direct.ranked(problem, device, config, count)
    wanted = kernel_family(config or family_of(device), problem)
    correction = calibration.correction_for(device, type(wanted).__name__)
    rank = _remembered if count else _fastest_first
    for weighed in (_rounded(problem), problem):  # a config may only just fit
        if found := rank(weighed, device, wanted, correction, count):
            return dict(found)
    reason = next(wanted.candidates(problem, device)).why_not(problem, device)
    raise ValueError(f"config {wanted} cannot run {problem}: {reason}")


def choose(problem: Problem, device: Device, config: Config | None) -> tuple[Config, str]:
    """The config to run, and why."""
    best, *others = two = ranked(problem, device, config, count=2)
    if config is not None and not others:
        return best, "it is the only candidate that keeps the given config"
    if tuned := _tuned(problem, device, config and kernel_family(config, problem)):
        return tuned[0], f"it was tuned for this problem, in {tuned[1]}"
    return best, _expectation(*two.items())


@lru_cache(maxsize=MAX_RANKINGS)  # spelling a config takes a tenth of a plan's time
def _expectation(best: tuple[Config, float], *others: tuple[Config, float]) -> str:
    runner_up = "".join(f"; next is {time:.1f} us for {other}" for other, time in others)
    return f"the cost model expects {best[1]:.1f} us{runner_up}"


def survey(problem: Problem, device: Device, config: Config | None) -> tuple[Config, Survey]:
    """The family's config with the fields that were fixed, and its cost model's survey."""
    wanted = kernel_family(config or family_of(device), problem)
    return wanted, _model_of(wanted)(_rounded(problem), wanted, device)


def _model_of(config: Config) -> Callable[[Problem, Any, Device], Survey]:
    return COST_MODELS.get(config.kernel_class.partition(".")[0], COST_MODELS["mma"])


def _rounded(problem: Problem) -> Problem:
    """Tiles step by ROW_STEP rows, so one ranking serves every M up to the next multiple."""
    if problem.m <= EXACT_ROWS or problem.m % ROW_STEP == 0:
        return problem
    return problem.resized(m=round_up(problem.m, ROW_STEP))


def _fastest_first(
    problem: Problem,
    device: Device,
    wanted: Config,
    correction: Correction | None,
    count: int | None,
) -> list[tuple[Config, float]]:
    surveyed = _model_of(wanted)(problem, wanted, device)
    configs, times = surveyed.configs, surveyed.estimates(correction)

    def runnable(order: np.ndarray) -> Iterator[tuple[Config, float]]:
        return (
            (configs[at], float(times[at]))
            for at in order
            if not configs[at].why_not_at_this_size(problem, device)
        )

    if problem.k == 1:
        # An outer product's operands count as any layout. With one kernel for each, `precompile`
        # can cover them all.
        distances = [math.dist(each.blk[:2], OUTER_PRODUCT_TILE) for each in configs]
        return list(islice(runnable(np.argsort(distances, kind="stable")), 1))
    for group in (surveyed.is_useful, ~surveyed.is_useful):
        (at,) = group.nonzero()
        if found := list(islice(runnable(at[times[at].argsort(kind="stable")]), count)):
            break
    return found


_remembered = lru_cache(maxsize=MAX_RANKINGS)(_fastest_first)


def _tuned(problem: Problem, device: Device, wanted: Config | None) -> tuple[Config, Path] | None:
    for text, path in tables.entries_for(problem, device):
        try:
            tuned = parse(text)
            if tuned not in candidates(problem, device, tuned):
                raise ValueError(f"config {tuned} leaves fields open")
        except ValueError as error:
            warnings.warn(f"simplegemm ignores an entry of {path}: {error}", stacklevel=1)
            continue
        if wanted is None or (
            type(wanted) is type(tuned) and wanted.fixed.items() <= tuned.fixed.items()
        ):
            return tuned, path
    return None
