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
from ..core.device import Device
from ..core.operand import Operand
from ..core.problem import Problem, round_up
from . import calibration, cost_mma, cost_simt, cost_wgmma, tables
from .calibration import Correction, Survey

# By the folder of `simplegemm.kernels` that a config's kernel is in.
COST_MODELS: dict[str, Callable[[Problem, Any, Device], Survey]] = {
    "wgmma": cost_wgmma.survey,
    "mma": partial(cost_mma.survey, cost_mma.estimate),
    "simt": partial(cost_mma.survey, cost_simt.estimate),
}
SHORTLIST = 96  # candidates, by their rough estimates, that `choose` corrects
EXACT_ROWS, ROW_STEP = 64, 16
OUTER_PRODUCT_TILE = (64, 128)


def candidates(problem: Problem, device: Device, config: Config | None = None) -> list[Config]:
    """The complete configs that keep the fields of `config` and can run the problem."""
    return list(ranked(problem, device, config))


def ranked(
    problem: Problem, device: Device, config: Config | None = None, shortlist: bool = False
) -> dict[Config, float]:
    """The candidates and the microseconds that the cost model expects of each, fastest first."""
    fastest_first = _fastest_first(*_question(problem, device, config))
    return dict(islice(fastest_first, SHORTLIST if shortlist else None))


def choose(problem: Problem, device: Device, config: Config | None) -> tuple[Config, str]:
    """The config to run, and why."""
    (best, time), *others = _best_two(*_question(problem, device, config))
    if config is not None and not others:
        return best, "it is the only candidate that keeps the given config"
    if tuned := _tuned(problem, device, config and kernel_family(config, problem)):
        return tuned[0], f"it was tuned for this problem, in {tuned[1]}"
    runner_up = "".join(f"; next is {time:.1f} us for {other}" for other, time in others)
    return best, f"the cost model expects {time:.1f} us{runner_up}"


def survey(problem: Problem, device: Device, config: Config | None) -> tuple[Config, Survey]:
    """The family's config with the fields that were fixed, and its cost model's survey."""
    problem, _, wanted, _ = _question(problem, device, config)
    return wanted, _model_of(wanted)(problem, wanted, device)


def _model_of(config: Config) -> Callable[[Problem, Any, Device], Survey]:
    return COST_MODELS.get(config.kernel_class.partition(".")[0], COST_MODELS["mma"])


def _question(
    problem: Problem, device: Device, config: Config | None
) -> tuple[Problem, Device, Config, Correction | None]:
    """All that a ranking depends on. Tiles step by ROW_STEP rows, so M is rounded up to that."""
    wanted = kernel_family(config or family_of(device), problem)
    if problem.m > EXACT_ROWS and problem.m % ROW_STEP:
        problem = problem.map(partial(_with_rows, round_up(problem.m, ROW_STEP)), problem.batch)
    return problem, device, wanted, calibration.correction_for(device, type(wanted).__name__)


def _with_rows(rows: int, operand: Operand, axes: str) -> Operand:
    return operand._replace(shape=(rows, operand.shape[1])) if "m" in axes else operand


@lru_cache(maxsize=8192)
def _best_two(*question: Any) -> tuple[tuple[Config, float], ...]:
    return tuple(islice(_fastest_first(*question), 2))


def _fastest_first(
    problem: Problem, device: Device, wanted: Config, correction: Correction | None
) -> Iterator[tuple[Config, float]]:
    configs, estimates, features, is_useful = _model_of(wanted)(problem, wanted, device)
    if problem.k == 1:
        # An outer product's operands count as any layout. With one kernel for each, `precompile`
        # can cover them all.
        distances = [math.dist(each.blk[:2], OUTER_PRODUCT_TILE) for each in configs]
        groups = np.argsort(distances, kind="stable")[:, None].tolist()
    else:
        useful = np.flatnonzero(is_useful)
        useful = useful[estimates[useful].argsort(kind="stable")]
        groups = [useful[:SHORTLIST], useful[SHORTLIST:], np.flatnonzero(~is_useful)]
    found = False
    for place, group in enumerate(groups):
        if found and (problem.k == 1 or place == 2):
            return
        times = estimates[group]
        if correction and len(group):
            times = times * correction.factors(features[:, group])
        for index in times.argsort(kind="stable"):
            if (candidate := configs[group[index]]).why_not(problem, device) is None:
                found = True
                yield candidate, float(times[index])
    if found:
        return
    reason = next(wanted.candidates(problem, device)).why_not(problem, device)
    raise ValueError(f"config {wanted} cannot run {problem}: {reason}")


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
