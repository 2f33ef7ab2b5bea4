"""Split-K through memory: the product writes partial sums, and a second pass adds them.

Hopper adds those of a small fp32 tile within a cluster, which saves the host a launch.
"""

from dataclasses import replace

from ...configs import Config, Simt
from ...core.problem import Problem, round_up
from ...kernels.interface import FINISH_COLUMNS, ClusterSimtSpec
from ...selection.tiling import make_schedule
from ..arguments import finish_launch, gemm_launch
from ..launch import Context, Launch, Rest


def applies(problem: Problem, config: Config) -> bool:
    return config.splits_through_workspace


def lower(problem: Problem, context: Context, rest: Rest) -> list[Launch]:
    splits = make_schedule(problem, context.config, context.device).splits.value
    if isinstance(context.config, Simt) and context.config.adds_in_cluster(problem, context.device):
        return [_cluster_launch(problem, splits, context)]
    batch = (problem.batch_count, splits)
    padded = (problem.m, round_up(problem.n, FINISH_COLUMNS))  # the second pass reads whole runs
    partials = context.workspace.matrix(problem.a.dtype.sum_type, padded, batch)
    partials = partials._replace(shape=problem.c.shape)
    product = rest(problem.plain_product(problem.a, problem.b, partials), context)
    return [*product, finish_launch(problem, partials, splits, context)]


def _cluster_launch(problem: Problem, splits: int, context: Context) -> Launch:
    launch = gemm_launch(problem, problem.c, context)
    description = f"{launch}, of which each {splits} add their partial sums in order"
    return replace(launch, description=description, spec=ClusterSimtSpec(**vars(launch.spec)))
