"""Guesses which kernels a program will need next, from a product whose kernel was missing.

Compiled one after another as calls meet them, a model's kernels would stall it for minutes.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial

from ..configs import Config
from ..core.device import Device
from ..core.epilogue import Epilogue, Scalar
from ..core.operand import Operand
from ..core.plans import Plan
from ..core.problem import Problem, round_up
from ..jit import ahead
from ..kernels.interface import Spec
from .launch import specs_of
from .planner import make_plan, simplified

# The row counts that a server meets, from a single token to a long prompt.
ROWS = (*range(1, 16, 4), *range(16, 256, 16), *range(256, 4097, 32))
# The other widths of a transformer, as multiples of its hidden size.
WIDTHS = (1 / 8, 1 / 4, 1 / 2, 3 / 4, 1, 5 / 4, 3 / 2, 2, 8 / 3, 3, 7 / 2, 4, 16 / 3, 7, 8, 32, 64)
MIN_TRAINING_ROWS = 128


def compile_ahead(plan: Plan, device: Device, config: Config | None) -> None:
    """Returns at once, and does nothing if the plan's kernels are all compiled."""
    if specs := specs_of([plan]):
        predict = partial(likely_specs, plan.problem, device, config)
        ahead.compile_ahead(specs, predict, device.target)


def likely_specs(problem: Problem, device: Device, config: Config | None) -> Iterator[Spec]:
    """The likeliest first: other layers and other row counts, then the backward pass."""
    problem, _ = simplified(problem)
    m, n, k = problem.m, problem.n, problem.k
    if k <= 1:
        return
    hidden = min(n, k)
    widths = [round_up(math.ceil(hidden * factor), 64) for factor in WIDTHS]
    layers = [pair for width in widths for pair in ((width, hidden), (hidden, width))]
    forward = [_resized(problem, m, *layer) for layer in layers]
    forward += [_resized(problem, rows, n, k) for rows in ROWS]
    yield from _by_frequency(forward, device, config)
    may_train = m >= MIN_TRAINING_ROWS and not (
        problem.b.packing or problem.fusion or problem.groups
    )
    if may_train and problem.layout == "kk" and problem.a.dtype == problem.c.dtype:
        plain = problem._replace(epilogue=Epilogue(Scalar.ALPHA))
        of_inputs = [_resized(plain, m, *layer, "kn") for layer in layers]
        of_weights = [_resized(plain, *layer, m, "mn") for layer in layers]
        yield from _by_frequency(of_inputs + of_weights, device, config)


def _resized(problem: Problem, m: int, n: int, k: int, layout: str | None = None) -> Problem:
    """With dense A, B and C. Only the shapes of the other operands matter to a kernel's spec."""
    shaped = problem.resized(m=m, n=n, k=k)
    majors = layout or problem.layout
    a, b = _dense(shaped.a, majors[0] == "k"), _dense(shaped.b, majors[1] == "k")
    return shaped._replace(a=a, b=b, c=_dense(shaped.c, True))


def _dense(operand: Operand, row_major: bool) -> Operand:
    rows, columns = operand.shape
    return operand._replace(strides=(columns, 1) if row_major else (1, rows))


def _by_frequency(problems: Iterable[Problem], device: Device, config: Config | None) -> list[Spec]:
    counts: Counter[Spec] = Counter()
    for problem in problems:
        with suppress(ValueError):  # The caller's config may not run every shape.
            counts.update(specs_of([make_plan(problem, device, config)]))
    return [spec for spec, _ in counts.most_common()]
