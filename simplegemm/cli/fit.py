"""`simplegemm tune --fit`: measure the card at hand, and fit the cost model to it."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from random import Random

from ..benchmark import fitting, sweep
from ..benchmark.cases import Case
from ..benchmark.fitting import Timings
from ..benchmark.refining import refined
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
        inherited = calibration.inherited(device, family, folder)
        # A few timings gain most from going on with a network that has seen many.
        continued, fitted = inherited and refined(seen, inherited), fitting.fit(seen)
        trials = filter(None, (continued, fitted, refined(seen, fitted)))
        best = min(trials, key=partial(fitting.mean_loss, unseen))
        *to_beat, loss = (fitting.mean_loss(unseen, each) for each in (None, inherited, best))
        lines.append((family, count, *(f"{each:.1%}" for each in (*to_beat, loss))))
        if loss < min(to_beat):
            start = inherited if inherited and best is continued else fitting.fit(samples)
            corrections[family] = start if best is fitted else refined(samples, start)
    headers = ["family", "cases", "uncorrected", "shipped costs", "new costs"]
    print_table(
        "How much slower the pick is than the best, on cases left out of the fit", headers, lines
    )
    if not corrections:
        print("The fit picks no better than what ships, so no costs are saved.")
        return
    print(f"Saved the costs in {calibration.save(folder, device, corrections)}")
    api.forget_plans()
