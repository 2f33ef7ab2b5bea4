"""Fits a card's correction of the cost model to timings of many candidates."""

import gzip
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .. import selection
from ..configs import Config, parse
from ..core import dtypes
from ..core.device import Device
from ..core.documents import Format, replacing
from ..selection.calibration import Correction, Pool, Survey, total
from .cases import Case
from .layer_cases import LayerCase, make_case
from .tuning import normalized

FORMAT = Format("simplegemm-timings", 1)
CASE_FIELDS = (
    "m",
    "n",
    "k",
    "batch",
    "layout",
    "beta",
    "bias",
    "activation",
    "scales",
    "precision",
    "gate",
    "epilogue",
)
ROUNDS, CASES_PER_ROUND = 3000, 32
METHOD_WEIGHTS = (3 / 4, 1 / 4)  # flushed and rotating, of which a short burst is only a sample
MIN_CASES = 40
NOISY_MICROSECONDS = 30  # shorter timings are mostly noise among close rivals, and count for less
BLUR = 0.02  # estimates this close are taken to be picked about equally often
ABSENT = 99.0  # the logarithm of the time of a place that no candidate fills
RESTRAINT = 2e-5  # against each weight, so that a price stays rough where the timings say little


class Timings(NamedTuple):
    """Of one case: each candidate's flushed and rotating microseconds."""

    case: Case
    times: dict[Config, tuple[float, float]]


def can_store(case: Case) -> bool:
    return not (isinstance(case, LayerCase) and (case.groups or case.k_groups or case.weights))


def as_stored(case: Case) -> Case:
    return make_case(dtype=case.dtype, config=case.config, **_fields_of(case))


def _fields_of(case: Case) -> dict[str, Any]:
    return {name: value for name in CASE_FIELDS if (value := getattr(case, name, None))}


def write(path: Path, device: Device, timings: Sequence[Timings]) -> None:
    configs = list(dict.fromkeys(config for each in timings for config in each.times))
    places = {config: place for place, config in enumerate(configs)}
    rows = [
        _fields_of(case)
        | {"dtype": case.dtype.name, "family": case.config and repr(case.config)}
        | {"times": [[places[x], *map(_rounded, pair)] for x, pair in times.items()]}
        for case, times in timings
    ]
    body = {"device": vars(device), "configs": list(map(repr, configs)), "rows": rows}
    text = json.dumps(json.loads(FORMAT.dumps(body)), separators=(",", ":"))
    with replacing(path) as draft:
        draft.write_bytes(gzip.compress(text.encode(), mtime=0))


def _rounded(microseconds: float) -> float:
    """To well within the noise, which keeps the file small."""
    return round(microseconds, 2 if microseconds < 10 else 1 if microseconds < 300 else None)


def read(path: Path) -> tuple[Device, list[Timings]]:
    body = FORMAT.loads(gzip.decompress(path.read_bytes()), path)
    configs = list(map(parse, body["configs"]))

    def timings(row: dict[str, Any]) -> Timings:
        fields = {name: row[name] for name in CASE_FIELDS if name in row}
        family = row["family"] and parse(row["family"])
        case = make_case(dtype=dtypes.BY_NAME[row["dtype"]], config=family, **fields)
        return Timings(case, {configs[at]: (first, second) for at, first, second in row["times"]})

    device = Device(**body["device"] | {"capability": tuple(body["device"]["capability"])})
    return device, list(map(timings, body["rows"]))


class Sample(NamedTuple):
    """A case's timed candidates, of those that selection still weighs."""

    survey: Survey
    timed: list[int]  # their places in the survey
    times: np.ndarray  # (candidate, method)

    @property
    def measured(self) -> np.ndarray:
        """The logarithm of each candidate's time, with the methods weighed together."""
        return np.log(self.times) @ METHOD_WEIGHTS


def samples_by_family(timings: Iterable[Timings], device: Device) -> dict[str, list[Sample]]:
    found: dict[str, list[Sample]] = {}
    for case, times in timings:
        family, survey = selection.survey(normalized(case), device, case.config)
        timed = [at for config in times if (at := _places(survey.pool).get(config)) is not None]
        if len(timed) > 1:
            measured = np.array([times[survey.configs[at]] for at in timed])
            found.setdefault(type(family).__name__, []).append(Sample(survey, timed, measured))
    return found


@lru_cache(maxsize=256)
def _places(pool: Pool) -> dict[Config, int]:
    return {config: at for at, config in enumerate(pool.configs)}


@contextmanager
def one_thread() -> Iterator[None]:
    """The arrays are so small that more threads would only wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@one_thread()
def fit(samples: Sequence[Sample], rounds: int = ROUNDS) -> Correction:
    pool, dice = samples[0].survey.pool, Random(0)
    tables = list(map(_table, samples))
    trust = [1 / (1 + NOISY_MICROSECONDS / each.times.min()) for each in samples]
    traits = torch.cat([each for each, _, _ in tables])
    lowest, highest, mean = traits.amin(0), traits.amax(0), traits.mean(0)
    spread = ((highest - lowest) / 3).clamp(min=0.1)
    units = torch.tensor(pool.units, dtype=torch.float32)
    constants = torch.zeros(len(pool.prices), requires_grad=True)
    slopes = torch.zeros(len(pool.traits), len(pool.prices), requires_grad=True)
    optimizer = torch.optim.Adam([{"params": [constants]}, {"params": [slopes]}])
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [3e-2, 3e-3], total_steps=rounds)
    for _ in range(rounds):
        chosen = dice.choices(tables, trust, k=CASES_PER_ROUND)
        traits, rough, _ = (torch.cat(each) for each in zip(*chosen, strict=True))
        measured = pad_sequence([each[2] for each in chosen], True, ABSENT)
        with torch.enable_grad():
            times = rough * torch.exp(constants + (traits - mean) / spread @ slopes)
            expected = measured.masked_scatter(measured < ABSENT, total(units @ times.T).log())
            loss = loss_of(expected, measured, rivalry=0.5, of_level=0.3)
            optimizer.zero_grad()
            (loss + RESTRAINT * (slopes.abs().sum() + constants.square().sum())).backward()
        optimizer.step()
        schedule.step()
    raw = slopes.detach() / spread[:, None]  # for the traits as they are
    weights = torch.vstack([constants.detach() - mean @ raw, raw]).T
    ranges, rows = (
        x.double().round(decimals=4).tolist() for x in (torch.stack([lowest, highest], 1), weights)
    )
    return Correction(
        dict(zip(pool.traits, ranges, strict=True)), dict(zip(pool.prices, rows, strict=True))
    )


def _table(sample: Sample) -> tuple[Tensor, ...]:
    """For each candidate: its traits, its rough times, and the logarithm of its measured time."""
    pool, counts, timed = sample.survey.pool, sample.survey.counts, sample.timed
    traits, prices = (np.array([*x.values()])[:, timed] for x in (pool.traits, pool.prices))
    parts = (traits.T, (prices * counts[:, timed]).T, sample.measured)
    return tuple(torch.tensor(each, dtype=torch.float32) for each in parts)


def loss_of(expected: Tensor, measured: Tensor, rivalry: float, of_level: float) -> Tensor:
    """Both are (case, candidate). Ranking the fast ones matters most, and the level least.

    A candidate that is slower by `rivalry` counts for about a third.
    """
    expected = expected.masked_fill(measured == ABSENT, ABSENT)
    weights, errors = torch.softmax(-measured / rivalry, 1), expected - measured
    level = (weights * errors).sum(1, keepdim=True)
    ranking = weights * (torch.hypot(errors - level, torch.tensor(BLUR)) + of_level * level.abs())
    picking = torch.softmax(-expected / BLUR, 1) * (measured - measured.amin(1, keepdim=True))
    return (ranking + 0.3 * picking).sum(1).mean()


def mean_loss(samples: Sequence[Sample], correction: Correction | None) -> float:
    """0.03 when the pick among the timed candidates takes 3% longer than the best of them.

    Noise in the timings adds to it, since the best of many is partly lucky.
    """
    losses = []
    for sample in samples:
        measured, pick = sample.measured, sample.survey.estimates(correction)[sample.timed].argmin()
        losses.append(measured[pick] - measured.min())
    return float(np.expm1(losses).mean())
