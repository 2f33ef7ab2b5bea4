"""Fits a card's correction of the cost model to timings of many candidates."""

import gzip
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .. import selection
from ..configs import Config, parse
from ..core import dtypes
from ..core.device import Device
from ..core.documents import Format, replacing
from ..selection.calibration import Correction
from .cases import Case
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
)
WIDTHS = (48, 32)  # of the hidden layers: small enough to run for every new shape
ROUNDS, CASES_PER_ROUND = 4000, 48
METHOD_WEIGHTS = (2 / 3, 1 / 3)  # flushed and rotating, of which a short burst is only a sample
MIN_CASES = 40
BLUR = 0.02  # estimates this close are taken to be picked about equally often


class Timings(NamedTuple):
    """Of one case: each candidate's flushed and rotating microseconds."""

    case: Case
    times: dict[Config, tuple[float, float]]


def as_stored(case: Case) -> Case:
    return Case(case.dtype, config=case.config, **{x: getattr(case, x) for x in CASE_FIELDS})


def write(path: Path, device: Device, timings: Sequence[Timings]) -> None:
    configs = list(dict.fromkeys(config for each in timings for config in each.times))
    places = {config: place for place, config in enumerate(configs)}
    rows = [
        {name: getattr(case, name) for name in CASE_FIELDS}
        | {"dtype": case.dtype.name, "family": case.config and repr(case.config)}
        | {"times": [[places[x], *(round(t, 2) for t in pair)] for x, pair in times.items()]}
        for case, times in timings
    ]
    body = {"device": vars(device), "configs": list(map(repr, configs)), "rows": rows}
    text = json.dumps(json.loads(FORMAT.dumps(body)), separators=(",", ":"))
    with replacing(path) as draft:
        draft.write_bytes(gzip.compress(text.encode(), mtime=0))


def read(path: Path) -> tuple[Device, list[Timings]]:
    body = FORMAT.loads(gzip.decompress(path.read_bytes()), path)
    configs = list(map(parse, body["configs"]))

    def timings(row: dict[str, Any]) -> Timings:
        fields = {name: row[name] for name in CASE_FIELDS}
        family = row["family"] and parse(row["family"])
        case = Case(dtypes.BY_NAME[row["dtype"]], config=family, **fields)
        return Timings(case, {configs[at]: (first, second) for at, first, second in row["times"]})

    device = Device(**body["device"] | {"capability": tuple(body["device"]["capability"])})
    return device, list(map(timings, body["rows"]))


class Samples(NamedTuple):
    """(case, candidate), padded. Times are logarithms."""

    features: Tensor
    estimated: Tensor
    measured: Tensor
    is_real: Tensor


def samples_by_family(timings: Iterable[Timings], device: Device) -> dict[str, Samples]:
    """Of those candidates that selection still weighs."""
    found: dict[str, list[tuple[Tensor, ...]]] = {}
    for case, times in timings:
        family, survey = selection.survey(normalized(case), device, case.config)
        timed = [at for at, config in enumerate(survey.configs) if config in times]
        if len(timed) > 1:
            measured = np.log([times[survey.configs[at]] for at in timed]) @ METHOD_WEIGHTS
            parts = (survey.features[:, timed].T, np.log(survey.estimates[timed]), measured)
            row = (*(torch.tensor(x, dtype=torch.float32) for x in parts), torch.ones(len(timed)))
            found.setdefault(type(family).__name__, []).append(row)
    return {
        name: Samples(*(nn.utils.rnn.pad_sequence(list(x), True) for x in zip(*rows, strict=True)))
        for name, rows in found.items()
    }


@contextmanager
def _one_thread() -> Iterator[None]:
    """The network is so small that more threads would only wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@_one_thread()
def fit(samples: Samples, rounds: int = ROUNDS) -> Correction:
    real = samples.features[samples.is_real > 0]
    mean, spread = real.mean(0), real.std(0).clamp(min=0.05)
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        sizes = (len(mean), *WIDTHS, 1)
        layers = [nn.Linear(*pair) for pair in zip(sizes, sizes[1:], strict=False)]
        network = nn.Sequential(*(each for layer in layers for each in (nn.ReLU(), layer)))[1:]
        optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.1)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=rounds)
        for _ in range(rounds):
            chosen = torch.randint(len(samples.measured), (CASES_PER_ROUND,))
            features, estimated, measured, is_real = (each[chosen] for each in samples)
            expected = estimated + network((features - mean) / spread)[..., 0]
            optimizer.zero_grad()
            _loss(expected, measured, is_real).backward()
            optimizer.step()
            schedule.step()
    weights = [(each.weight.detach(), each.bias.detach()) for each in layers]
    first = weights[0][0] / spread  # so that the network takes the features as they are
    weights[0] = first, weights[0][1] - first @ mean
    return Correction(
        real.amin(0).numpy()[:, None],
        real.amax(0).numpy()[:, None],
        [(matrix.numpy(), bias.numpy()[:, None]) for matrix, bias in weights],
    )


def _loss(expected: Tensor, measured: Tensor, is_real: Tensor) -> Tensor:
    """Ranking the fast candidates matters most, and the level of all the times least."""
    slowdowns = _slowdowns(measured, is_real)
    weights = is_real * torch.exp(-2 * slowdowns)
    weights = weights / weights.sum(1, keepdim=True)
    errors = expected - measured
    level = (weights * errors).sum(1, keepdim=True)
    ranking = (weights * torch.hypot(errors - level, torch.tensor(BLUR))).sum(1)
    picks = torch.softmax(-expected / BLUR + is_real.log(), 1)
    return (ranking + 0.3 * level[:, 0].abs() + 0.3 * (picks * slowdowns).sum(1)).mean()


def _slowdowns(measured: Tensor, is_real: Tensor) -> Tensor:
    return is_real * (measured - (measured - is_real.log()).amin(1, keepdim=True))


def mean_loss(samples: Samples, correction: Correction | None) -> float:
    """0.03 when the pick among the timed candidates takes 3% longer than the best of them."""
    expected = samples.estimated - samples.is_real.log()
    if correction:
        factors = correction.factors(samples.features.flatten(0, 1).numpy().T)
        expected = expected + torch.tensor(factors).log().view_as(expected)
    picks = expected.argmin(1, keepdim=True)
    return _slowdowns(samples.measured, samples.is_real).gather(1, picks).expm1().mean().item()
