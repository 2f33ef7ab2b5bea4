"""When a product takes the direct kernel in place of its family's tiled ones."""

import math
from contextlib import suppress

from .. import selection
from ..configs import Config, parse
from ..configs.direct import LONG_K, Direct
from ..core.device import Device
from ..core.dtypes import Precision
from ..core.problem import Problem
from . import cost_direct, counts_direct, tables

LEAST_LAYER = 128  # rows of a layer's larger operand
FULL_TILE = 64
THICK = 256  # in every size. Nothing is left to gain, and the prices were fitted to thinner ones.


def is_chosen(problem: Problem, product: Problem, device: Device, config: Config | None) -> bool:
    """`product` is what the tiled kernels would multiply, after their lowerings."""
    if config is not None:
        return isinstance(config, Direct)
    for text, _ in tables.entries_for(problem, device):
        with suppress(ValueError):  # `selection.choose` warns of an entry that it cannot use
            tuned = parse(text)
            return isinstance(tuned, Direct) and tuned in selection.ranked(problem, device, tuned)
    return is_faster(problem, product, device)


def may_win(problem: Problem) -> bool:
    """A quick test, which spares the layers of models the time of a second estimate."""
    if problem.k == 0 or problem.precision == Precision.OZAKI or Direct.why_never(problem):
        return False
    sides = sorted(problem.c.shape)
    if min(sides[0], problem.k) >= THICK:
        return False
    is_layer = sides[0] >= FULL_TILE if problem.batch else sides[1] >= LEAST_LAYER
    is_ready = problem.a.dtype.size <= 2 and problem.a.is_aligned and problem.b.is_aligned
    return not (is_layer and is_ready and problem.k >= LONG_K)


def entrants(problem: Problem, device: Device, count: int | None = None) -> dict[Config, float]:
    """The direct configs that are worth weighing, fastest first."""
    try:
        return cost_direct.ranked(problem, device, Direct(), count) if may_win(problem) else {}
    except ValueError:
        return {}


def is_faster(problem: Problem, product: Problem, device: Device) -> bool:
    if not may_win(problem):
        return False
    to_beat = tiled_microseconds(product, device)
    if to_beat <= cost_direct.least_microseconds(problem, device):
        return False
    return min(entrants(problem, device, 1).values(), default=math.inf) < to_beat


def tiled_microseconds(product: Problem, device: Device) -> float:
    """With none that can run, the direct kernel steps in, unless the GPU lacks the precision."""
    try:
        config, time = next(iter(selection.ranked(product, device, count=2).items()))
    except ValueError:  # too many tiles, say
        return 0.0 if product.precision in (Precision.TF32, Precision.FP16X3) else math.inf
    counts = counts_direct.count_tiled(product, config, time, device)
    return cost_direct.price(cost_direct.model_of(config, product), counts, device)
