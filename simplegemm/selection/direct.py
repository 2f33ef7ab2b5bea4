"""When a product takes the direct kernel in place of its family's tiled ones."""

import math
from contextlib import suppress

from .. import selection
from ..configs import Config, parse
from ..configs.direct import Direct
from ..core.device import Device
from ..core.problem import Problem
from . import cost_direct, tables
from .cost_direct import LAUNCH_MICROSECONDS

# The switch. The direct kernel has not yet run on a GPU, so only `config=Direct()` and the winners
# of `tune --direct` reach it. With True, so do calls that `is_faster` picks, `enable()` takes over
# such products and `mv`, `addmv` and `dot`, and `tune` and `precompile` include the kernel.
AUTOMATIC = False

THIN_SIZE, TINY_SIZE = 16, 64
DECODE_MARGIN = 0.8  # of the tensor cores' estimate for a long K, which is fitted to measurements


def is_chosen(problem: Problem, product: Problem, device: Device, config: Config | None) -> bool:
    """`product` is what the tiled kernels would multiply, after their lowerings."""
    if config is not None:
        return isinstance(config, Direct)
    for text, _ in tables.entries_for(problem, device):
        with suppress(ValueError):  # `selection.choose` warns of an entry that it cannot use
            tuned = parse(text)
            return isinstance(tuned, Direct) and tuned in selection.ranked(problem, device, tuned)
    return AUTOMATIC and is_faster(problem, product, device)


def is_thin(problem: Problem) -> bool:
    """Whether each element takes part in so few terms that memory can set the pace."""
    sizes = (problem.m, problem.n, problem.k)
    return problem.k > 0 and (min(sizes) <= THIN_SIZE or max(sizes) <= TINY_SIZE)


def entrants(problem: Problem, device: Device, count: int | None = None) -> dict[Config, float]:
    """The direct configs that are worth weighing, fastest first."""
    try:
        return cost_direct.ranked(problem, device, Direct(), count) if is_thin(problem) else {}
    except ValueError:
        return {}


def is_faster(problem: Problem, product: Problem, device: Device) -> bool:
    if not is_thin(problem):
        return False
    memory = cost_direct.memory_microseconds(problem, device)
    to_beat = _tiled_microseconds(product, product != problem, memory, device)
    if problem.a.dtype.size <= 2 and problem.k >= TINY_SIZE:
        to_beat *= DECODE_MARGIN
    may_win = LAUNCH_MICROSECONDS + memory < to_beat  # known before any candidate is weighed
    return may_win and min(entrants(problem, device, 1).values(), default=math.inf) < to_beat


def _tiled_microseconds(product: Problem, is_lowered: bool, memory: float, device: Device) -> float:
    """With the passes that expand or copy an operand, which the estimates leave out."""
    try:
        ((config, time),) = selection.ranked(product, device, count=1).items()
    except ValueError:  # too many tiles, say
        return math.inf
    is_unaligned = product.a.dtype.size > 2 and not (product.a.is_aligned and product.b.is_aligned)
    is_copied = is_lowered or is_unaligned or config.required_layout(product) != product.layout
    return time + is_copied * (LAUNCH_MICROSECONDS / 2 + 2 * memory)
