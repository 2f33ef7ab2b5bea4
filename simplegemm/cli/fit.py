"""`simplegemm tune --fit`: measure the card at hand, and fit the cost model to it."""

from collections.abc import Sequence
from pathlib import Path
from random import Random

from ..benchmark import fitting, sweep
from ..benchmark.cases import Case
from ..benchmark.fitting import Samples, Timings
from ..benchmark.tuning import normalized
from ..core.device import Device
from ..frontend import api
from ..selection import calibration, tables
from .output import print_table, track
from .prepare import compile_plans

HELD_OUT = 5  # one case in so many checks the fit


def fit_card(cases: Sequence[Case], device: Device, folder: Path) -> None:
    """New timings join those that the folder holds, and replace any of the same case."""
    path = tables.path_in(folder, device, ".timings.json.gz")
    stored = dict(fitting.read(path)[1]) if path.exists() else {}
    generator = Random(0)
    entrants, plans = {}, {}  # the second has one case and config for each kind of kernel
    for case in cases:
        problem = normalized(case)
        entrants[case] = sweep.entrants(problem, device, case.config, generator)
        kind = (case.layout, problem.terms, case.dtype)
        for each in entrants[case]:
            plans[kind, each.compiled, each.splits_through_workspace] = case, each
    compile_plans((case.with_config(each).plan() for case, each in plans.values()), device.target)
    try:
        for case, found in track(entrants.items(), "Timing", len(entrants)):
            launchers = [sweep.launcher(case, each, device) for each in found]
            times = sweep.sweep(case, launchers, min(found.values()))
            stored[fitting.as_stored(case)] = dict(zip(found, times, strict=True))
    finally:  # an interrupted run keeps what it has measured
        timings = [Timings(*each) for each in stored.items()]
        fitting.write(path, device, timings)
    fit_and_save(folder, device, timings)


def fit_and_save(folder: Path, device: Device, timings: Sequence[Timings]) -> None:
    corrections, lines = {}, []
    for family, samples in fitting.samples_by_family(timings, device).items():
        count = len(samples.measured)
        if count < fitting.MIN_CASES:
            raise ValueError(
                f"{family} has timings of {count} cases; a fit needs {fitting.MIN_CASES}"
            )
        unseen = Samples(*(each[::HELD_OUT] for each in samples))
        seen = Samples(*(each[[at for at in range(count) if at % HELD_OUT]] for each in samples))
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
