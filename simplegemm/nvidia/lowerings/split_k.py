"""Split-K through memory: the product writes partial sums, and a second pass adds them."""

from ...configs import Config
from ...core.problem import Problem
from ...selection.tiling import make_schedule
from ..arguments import finish_launch
from ..launch import Context, Launch, Rest


def applies(problem: Problem, config: Config) -> bool:
    return config.splits_through_workspace


def lower(problem: Problem, context: Context, rest: Rest) -> list[Launch]:
    splits = make_schedule(problem, context.config, context.device).splits.value
    batch = (problem.batch_count, splits)
    partials = context.workspace.matrix(problem.a.dtype.sum_type, problem.c.shape, batch)
    product = rest(problem.plain_product(problem.a, problem.b, partials), context)
    return [*product, finish_launch(problem, partials, splits, context)]
