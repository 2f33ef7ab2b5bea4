"""Fits the prices by which selection weighs the direct kernel, to stored timings. Needs no GPU.

python bench/fit_direct.py configs/direct.timings.json.gz

With `--draws 8` it first replaces the timings: those of 8 draws from each seed of `any` in SEEDS.
"""

from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import NamedTuple

import torch
import typer
from torch import Tensor

from simplegemm import selection
from simplegemm.benchmark import fitting, populations, sweep, tuning
from simplegemm.benchmark.fitting import Timings
from simplegemm.configs import Direct
from simplegemm.configs.direct import oriented
from simplegemm.core.device import Device, describe
from simplegemm.nvidia.planner import simplified, weighed
from simplegemm.selection import cost_direct, counts_direct, direct
from simplegemm.selection.cost_direct import SERIAL, SHARPNESS
from simplegemm.selection.cost_mma import rates_of

SEEDS, ENTRANTS = range(100, 200), 24  # Published figures use other seeds.
ROUNDS = 500
BLUR = 0.04  # estimates this close are taken to be picked about equally often
NOISY_MICROSECONDS = 10  # shorter timings are mostly noise among close rivals
FAR = 2.0  # a candidate this much slower than the best needs only to look slow
RESTRAINT = 1e-5  # against a change of each price, where the timings say little
VARIANT_RESTRAINT = 2e-4  # ... and against a variant's price that differs from its kind's

Name = tuple[str, str, str]  # of a price: the kind of kernel, the unit and the work


class Row(NamedTuple):
    model: str
    work: dict[Name, float]
    microseconds: float


def timed(draws: int, device: Device) -> Iterator[Timings]:
    for case in (x for seed in SEEDS for x in populations.draw(populations.ANY, seed, draws)):
        entrants = direct.entrants(simplified(case.problem())[0], device, ENTRANTS)
        entrants |= selection.ranked(tuning.normalized(case), device, count=1)
        yield Timings(case, sweep.medians(case, entrants, device, Random(0)))


def counted(timings: Timings, device: Device) -> Iterator[Row]:
    """Each candidate, with its flushed time."""
    problem = simplified(timings.case.problem())[0]
    for config, (time, _) in timings.times.items():
        if not isinstance(config, Direct):
            seen = weighed(problem)
            estimate = selection.ranked(seen, device, config)[config]
            counts = counts_direct.count_tiled(seen, config, estimate, device)
        else:
            seen = oriented(problem, config.is_staged)
            counts = counts_direct.count(seen, config, device) or {}
        model = cost_direct.model_of(config, seen)
        kind = model.split()[0]
        if work := {(kind, x, y): z for x, own in counts.items() for y, z in own.items()}:
            yield Row(model, work, time)


class Table:
    """One row for each timing, and one column for each price."""

    def __init__(self, cases: list[list[Row]], device: Device) -> None:
        rows = [row for case in cases for row in case]
        self.names = sorted({name for row in rows for name in row.work})
        self.models = sorted({row.model for row in rows})
        self.model_of_row = torch.tensor([self.models.index(row.model) for row in rows])
        units = sorted({SERIAL, *(unit for _, unit, _ in self.names)}, key=SERIAL.__ne__)
        self.units = torch.tensor([[x[1] == unit for unit in units] for x in self.names]).float()
        amounts = [[float(row.work.get(name, 0)) for name in self.names] for row in rows]
        self.amounts = torch.tensor(amounts) / rates_of(device).megahertz
        self.times = torch.tensor([row.microseconds for row in rows]).log()
        self.cases = torch.repeat_interleave(torch.tensor(list(map(len, cases))))
        best, rivals = self.least(self.times), self.cases.bincount()[self.cases]
        self.losses = self.times - best
        self.weights = torch.where(self.losses.exp() > FAR, 0.25, 1) / rivals
        self.trust = 1 / (1 + NOISY_MICROSECONDS / best.exp())
        self.all_trust = (self.trust / rivals).sum()

    def least(self, values: Tensor) -> Tensor:
        """Of each row's case."""
        least = torch.full_like(values, torch.inf).scatter_reduce(0, self.cases, values, "amin")
        return least[self.cases]

    def estimates(self, prices: Tensor) -> Tensor:
        """Their logarithms. `prices` has a row for each model."""
        units = (self.amounts * prices.index_select(0, self.model_of_row)) @ self.units + 1e-6
        return (units[:, 0] + (units[:, 1:] ** SHARPNESS).sum(1) ** (1 / SHARPNESS)).log()

    def objective(self, prices: Tensor) -> Tensor:
        """The estimates' error, and the time that choosing by them would lose."""
        estimates = self.estimates(prices)
        errors = torch.nn.functional.smooth_l1_loss(
            estimates, self.times, reduction="none", beta=0.1
        )
        odds = ((self.least(estimates.detach()) - estimates) / BLUR).exp()
        chances = odds / torch.zeros_like(odds).index_add(0, self.cases, odds)[self.cases]
        lost = chances * self.losses.clamp(max=1)  # A stalled host spoils a timing now and then.
        return (self.trust * (self.weights * errors + lost)).sum() / self.all_trust


def fit(table: Table) -> tuple[Tensor, Tensor]:
    """The prices of the kinds, and a row of them for each model. It starts from the saved ones."""
    old = cost_direct.prices()
    start = torch.tensor([float(old[x].get(y, {}).get(z, 1)) for x, y, z in table.names])
    shared = torch.zeros_like(start, requires_grad=True)
    own = torch.zeros(len(table.models), len(start), requires_grad=True)
    optimizer = torch.optim.Adam([{"params": [shared], "lr": 0.08}, {"params": [own], "lr": 0.02}])
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, ROUNDS)
    for _ in range(ROUNDS):
        optimizer.zero_grad()
        restraint = RESTRAINT * shared.square().sum() + VARIANT_RESTRAINT * own.square().sum()
        (table.objective(start * (shared + own).exp()) + restraint).backward()
        optimizer.step()
        schedule.step()
    return start * shared.detach().exp(), start * (shared + own).detach().exp()


def save(table: Table, of_kinds: Tensor, of_models: Tensor) -> None:
    kinds = {kind: of_kinds for kind, _, _ in table.names}
    nested: dict[str, dict[str, dict[str, float]]] = {}
    for model, prices in (kinds | dict(zip(table.models, of_models, strict=True))).items():
        for (kind, unit, work), price in zip(table.names, prices.tolist(), strict=True):
            if kind == model.split()[0]:
                nested.setdefault(model, {}).setdefault(unit, {})[work] = float(f"{price:.4g}")
    cost_direct.FORMAT.write(cost_direct.PRICES_FILE, {"prices": nested})


def main(timings: Path, draws: int = 0) -> None:
    if draws:
        fitting.write(timings, describe(0), list(timed(draws, describe(0))))
    device, cases = fitting.read(timings)
    table = Table([rows for each in cases if (rows := list(counted(each, device)))], device)
    of_kinds, of_models = fit(table)
    save(table, of_kinds, of_models)
    estimates = table.estimates(of_models)
    lost = table.losses[estimates == table.least(estimates)].mean().exp() - 1
    print(f"{len(estimates)} timings: on average the pick takes {lost:.1%} longer than the fastest")


if __name__ == "__main__":
    typer.run(main)
