"""`simplegemm tune --fit`: measure the card at hand, and fit the cost model to it."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from random import Random

from ..benchmark import fitting, sweep
from ..benchmark.cases import Case
from ..benchmark.fitting import Timings
from ..benchmark.tuning import normalized
from ..configs import Config
from ..core.device import Device
from ..frontend import api
from ..kernels.interface import Spec
from ..nvidia.planner import launches, simplified
from ..selection import calibration, tables
from .output import print_table, track
from .prepare import compile_specs

HELD_OUT = 5  # one case in so many checks the fit


def fit_card(cases: Sequence[Case], device: Device, folder: Path) -> None:
    """New timings join those that the folder holds, and replace any of the same case."""
    path = tables.path_in(folder, device, ".timings.json.gz")
    stored = dict(fitting.read(path)[1]) if path.exists() else {}
    generator = Random(0)
    entrants = {x: sweep.entrants(normalized(x), device, x.config, generator) for x in cases}
    compile_specs(specs_for(entrants, device), device.target)
    try:
        for case, found in track(entrants.items(), "Timing", len(entrants)):
            stored[fitting.as_stored(case)] = sweep.medians(case, found, device, generator)
    finally:  # an interrupted run keeps what it has measured
        timings = [Timings(*each) for each in stored.items()]
        fitting.write(path, device, timings)
    fit_and_save(folder, device, timings)


def specs_for(entrants: Mapping[Case, Iterable[Config]], device: Device) -> set[Spec]:
    specs: set[Spec] = set()
    for case, found in entrants.items():
        problem = simplified(case.problem())[0]
        for each in {(x.compiled, x.splits_through_workspace): x for x in found}.values():
            specs.update(step.spec for step in launches(problem, each, device)[0])
    return specs


def fit_and_save(folder: Path, device: Device, timings: Sequence[Timings]) -> None:
    corrections, lines = {}, []
    for family, samples in fitting.samples_by_family(timings, device).items():
        count = len(samples)
        if count < fitting.MIN_CASES:
            raise ValueError(
                f"{family} has timings of {count} cases; a fit needs {fitting.MIN_CASES}"
            )
        unseen, seen = samples[::HELD_OUT], [x for at, x in enumerate(samples) if at % HELD_OUT]
        trials = (None, calibration.correction_for(device, family), fitting.fit(seen))
        losses = [fitting.mean_loss(unseen, each) for each in trials]
        lines.append((family, count, *(f"{loss:.1%}" for loss in losses)))
        if losses[-1] < losses[0]:
            corrections[family] = fitting.fit(samples)
    headers = ["family", "cases", "uncorrected", "costs in use", "new costs"]
    print_table(
        "How much slower the pick is than the best, on cases left out of the fit", headers, lines
    )
    if not corrections:
        print("The fit picks no better than the uncorrected estimates, so no costs are saved.")
        return
    print(f"Saved the costs in {calibration.save(folder, device, corrections)}")
    api.forget_plans()
