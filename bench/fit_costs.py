"""Fits the Hopper cost model to what `simplegemm tune --json` measured, and prints the constants.

python -m simplegemm tune --random 400 --seed 1 --no-save --json times.json
python bench/fit_costs.py times.json    # needs SciPy; paste the output into selection/cost.py
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import typer
from scipy.optimize import least_squares

from simplegemm import configs
from simplegemm.benchmark.cases import Case
from simplegemm.benchmark.tuning import normalized
from simplegemm.cli.tune import FORMAT
from simplegemm.core import dtypes
from simplegemm.core.device import for_target
from simplegemm.core.problem import Problem
from simplegemm.selection.cost import COSTS, Costs, duration
from simplegemm.selection.workload import Ending, Step, Traffic, Workload, count

HOPPER = for_target("sm_90")
BLUR = 0.02  # estimates this close are taken to be picked about equally often
LEVEL, LOSS, PRIOR = 0.5, 4.0, 0.1  # weights of the residuals
STEP = 1e-4


class Race(NamedTuple):
    problem: Problem
    configs: list[configs.Sm90]
    times: np.ndarray


def read(path: Path) -> list[Race]:
    races = []
    for row in FORMAT.read(path)["rows"]:
        if row["dtype"] not in ("fp16", "bf16") or row["beta"] or row["bias"] or row["activation"]:
            continue  # other types and epilogues have factors of their own, in `workload`
        sizes = (row[name] for name in ("m", "n", "k", "batch", "layout"))
        problem = normalized(Case(dtypes.BY_NAME[row["dtype"]], *sizes))
        times = {configs.parse(each["config"]): each["screened_us"] for each in row["candidates"]}
        races.append(Race(problem, list(times), np.array(list(times.values()))))
    return races


class Table:
    """Every candidate of every race, one to a row. Columns are trials of the constants."""

    def __init__(self, races: list[Race]) -> None:
        counts = [count(race.problem, each, HOPPER) for race in races for each in race.configs]
        steps, *parts = (np.array(part, float).T[..., None] for part in zip(*counts, strict=True))
        self.work = Workload(steps, Step(*parts[0]), Ending(*parts[1]), Traffic(*parts[2]))
        self.times = np.log(np.concatenate([race.times for race in races]))[:, None]
        self.sizes = [len(race.times) for race in races]
        self.slowdowns = self.times - self.spread(self.by_race(np.minimum, self.times))

    def by_race(self, reduction: np.ufunc, rows: np.ndarray) -> np.ndarray:
        return reduction.reduceat(rows, np.cumsum([0, *self.sizes[:-1]]))

    def spread(self, races: np.ndarray) -> np.ndarray:
        return np.repeat(races, self.sizes, axis=0)

    def mean(self, rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return self.by_race(np.add, weights * rows) / self.by_race(np.add, weights)

    def losses(self, estimates: np.ndarray, blur: float) -> np.ndarray:
        behind = estimates - self.spread(self.by_race(np.minimum, estimates))
        return self.mean(self.slowdowns, np.exp(-behind / blur))

    def estimates(self, trials: np.ndarray) -> np.ndarray:
        """Times and constants are logarithms throughout, which keeps them positive."""
        return np.log(duration(self.work, Costs(*np.exp(trials))))

    def residuals(self, trials: np.ndarray) -> np.ndarray:
        """Ranking the fast candidates matters most, and the level of all the times least."""
        estimates, weights = self.estimates(trials), np.exp(-3 * self.slowdowns)
        level = self.mean(estimates - self.times, weights)
        ranking = weights * (estimates - self.times - self.spread(level))
        drift = trials - np.log(COSTS)[:, None]
        loss = self.losses(estimates, BLUR)
        return np.concatenate([ranking, LEVEL * level, LOSS * loss, PRIOR * drift])


def fit(table: Table) -> np.ndarray:
    def slopes(point: np.ndarray) -> np.ndarray:
        values = table.residuals(point[:, None] + STEP * np.eye(len(point), len(point) + 1))
        return (values[:, :-1] - values[:, -1:]) / STEP

    def values(point: np.ndarray) -> np.ndarray:
        return table.residuals(point[:, None])[:, 0]

    return least_squares(values, np.log(COSTS), slopes, loss="soft_l1", f_scale=0.03, max_nfev=30).x


def main(paths: list[Path]) -> None:
    table = Table([race for path in paths for race in read(path)])
    best = fit(table)
    for name, value in zip(Costs._fields, np.exp(best), strict=True):
        print(f"{name}: float = {value:.3g}")
    loss = np.expm1(table.losses(table.estimates(best[:, None]), blur=1e-9)).mean()
    print(f"On these problems the pick is {loss:.1%} slower than the best.")


if __name__ == "__main__":
    typer.run(main)
