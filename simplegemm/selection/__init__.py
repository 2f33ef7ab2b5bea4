"""Picks a config for a problem: the caller's, else a tuned one, else the cost model's."""

import warnings
from pathlib import Path

from ..configs import Config, Simt, Sm90, family_of, kernel_family, parse
from ..configs.mma import MmaConfig
from ..core.device import Device
from ..core.problem import Problem
from . import cost, cost_mma, cost_simt, tables


def candidates(problem: Problem, device: Device, config: Config | None = None) -> list[Config]:
    """The complete configs that keep the fields of `config` and can run the problem."""
    wanted = kernel_family(config or family_of(device), problem)
    completed = dict.fromkeys(wanted.candidates(problem, device))
    reasons = {each: each.why_not(problem, device) for each in completed}
    runnable = [each for each, reason in reasons.items() if reason is None]
    if not runnable:
        raise ValueError(f"config {wanted} cannot run {problem}: {next(iter(reasons.values()))}")
    return runnable


def estimate(problem: Problem, config: Config, device: Device) -> float:
    """In microseconds."""
    if isinstance(config, Simt):
        return cost_simt.estimate(problem, config, device)
    if isinstance(config, MmaConfig):
        return cost_mma.estimate(problem, config, device)
    assert isinstance(config, Sm90)
    return cost.estimate(problem, config, device)


def ranked(problem: Problem, device: Device, config: Config | None = None) -> dict[Config, float]:
    """The candidates and the microseconds that the cost model expects of each, fastest first."""
    runnable = candidates(problem, device, config)
    times = {each: estimate(problem, each, device) for each in runnable}
    return dict(sorted(times.items(), key=lambda item: item[1]))


def choose(problem: Problem, device: Device, config: Config | None) -> tuple[Config, str]:
    """The config to run, and why."""
    times = ranked(problem, device, config)
    best, *others = times
    if config is not None and not others:
        return best, "it is the only candidate that keeps the given config"
    if tuned := _tuned(problem, device, config and kernel_family(config, problem)):
        return tuned[0], f"it was tuned for this problem, in {tuned[1]}"
    reason = f"the cost model expects {times[best]:.1f} us, the least of {len(times)} candidates"
    return best, reason + (f"; next is {times[others[0]]:.1f} us for {others[0]}" if others else "")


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
