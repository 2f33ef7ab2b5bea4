"""Split-K through memory: the product writes partial sums, and a second pass adds them."""

from ...configs import Config
from ...core.problem import Problem, round_up
from ...kernels.interface import FINISH_COLUMNS
from ...selection.tiling import make_schedule
from ..arguments import finish_launch
from ..launch import Context, Launch, Rest


def applies(problem: Problem, config: Config) -> bool:
    return config.splits_through_workspace


def lower(problem: Problem, context: Context, rest: Rest) -> list[Launch]:
    splits = make_schedule(problem, context.config, context.device).splits.value
    batch = (problem.batch_count, splits)
    padded = (problem.m, round_up(problem.n, FINISH_COLUMNS))  # the second pass reads whole runs
    partials = context.workspace.matrix(problem.a.dtype.sum_type, padded, batch)
    partials = partials._replace(shape=problem.c.shape)
    product = rest(problem.plain_product(problem.a, problem.b, partials), context)
    return [*product, finish_launch(problem, partials, splits, context)]
