"""Fits the network of `selection.refinement` to what a fitted correction still gets wrong."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.nn.utils.rnn import pad_sequence

from ..selection.calibration import Correction
from ..selection.refinement import Refinement, as_table
from .fitting import ABSENT, CASES_PER_ROUND, Sample, loss_of, one_thread

WIDTHS = (80, 40)  # of the hidden layers
EPOCHS = 50  # With more, it learns the noise in the timings.
RATE, DECAY = 6e-3, 0.05
LEAST_SPREAD = 0.1  # of an input, so that one that hardly varies gets no large weights
GAIN = 0.1  # on the output, so that the first guesses leave the estimates nearly as they are


@one_thread()
def refined(samples: Sequence[Sample], correction: Correction) -> Correction:
    """It goes on from the correction's own network, if that has the same inputs."""
    names, tables = zip(*(_inputs(each, correction) for each in samples), strict=True)
    facts, traits = names[0], list(samples[0].survey.pool.traits)
    times = [torch.tensor(each.measured).float() for each in samples]
    inputs, measured = pad_sequence(list(tables), True), pad_sequence(times, True, ABSENT)
    seen = inputs[measured < ABSENT]
    mean, spread = seen.mean(0), seen.std(0).clamp(min=LEAST_SPREAD)
    rate, earlier = RATE, correction.refinement
    with torch.random.fork_rng([]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        layers = [_new_layer(*each) for each in pairwise((len(mean), *WIDTHS, 1))]
        if earlier and [*earlier.facts, *earlier.traits] == facts + traits:
            rate, layers = RATE / 4, [torch.tensor(each) for each in earlier.layers]
            layers = _for_inputs(layers, -mean / spread, 1 / spread, 1 / GAIN)
            seen = torch.vstack(
                [seen, torch.tensor([*(earlier.facts | earlier.traits).values()]).T]
            )
        _train(layers, rate, (inputs - mean) / spread, inputs[..., 0], measured)
    ranges = dict(zip(facts + traits, _rounded(torch.stack(seen.aminmax(dim=0), 1)), strict=True))
    stored = list(map(_rounded, _for_inputs(layers, mean, spread, GAIN)))
    network = Refinement({x: ranges[x] for x in facts}, {x: ranges[x] for x in traits}, stored)
    return replace(correction, refinement=network)


def _inputs(sample: Sample, correction: Correction) -> tuple[list[str], Tensor]:
    """The facts' names, and (candidate, input). The first is the logarithm of the estimate."""
    survey, timed, _ = sample
    facts = survey.facts_of(np.array(timed), survey.busy(correction))
    traits = [each[timed] for each in survey.pool.traits.values()]
    table = np.vstack([np.log(as_table(list(facts.values()), len(timed))), traits])
    return list(facts), torch.tensor(table.T, dtype=torch.float32)


def _new_layer(inputs: int, outputs: int) -> Tensor:
    return (2 * torch.rand(outputs, inputs + 1) - 1) / inputs**0.5


def _for_inputs(layers: list[Tensor], mean: Tensor, spread: Tensor, gain: float) -> list[Tensor]:
    """The network that takes x where this one takes (x - mean) / spread, times `gain`."""
    first, *middle, last = (each.detach() for each in layers)
    weights = first[:, :-1] / spread
    return [torch.column_stack([weights, first[:, -1] - weights @ mean]), *middle, gain * last]


def _train(
    layers: list[Tensor], rate: float, inputs: Tensor, estimated: Tensor, measured: Tensor
) -> None:
    rounds = EPOCHS * len(inputs) // CASES_PER_ROUND
    optimizer = torch.optim.AdamW([each.requires_grad_() for each in layers], weight_decay=DECAY)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=rounds)
    for cases in torch.randint(len(inputs), (rounds, CASES_PER_ROUND)):
        sums = inputs[cases]
        for layer in layers:
            sums = linear(sums if layer is layers[0] else sums.relu(), layer[:, :-1], layer[:, -1])
        optimizer.zero_grad()
        expected = estimated[cases] + GAIN * sums[..., 0]
        loss_of(expected, measured[cases], rivalry=0.15, of_level=0.1).backward()
        optimizer.step()
        schedule.step()


def _rounded(values: Tensor) -> list:
    return values.double().round(decimals=4).tolist()
