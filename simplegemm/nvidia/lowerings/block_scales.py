"""Block scales go into a promoting main loop. A family with no fp8 gets exact fp16 copies."""

from ...configs import Config
from ...configs.mma import MmaConfig
from ...core.dtypes import Precision
from ...core.problem import Problem
from ..launch import Context, Launch, Rest
from .repack import in_16_bit_rows


def applies(problem: Problem, config: Config | None) -> bool:
    return problem.has_block_scales


def product(problem: Problem) -> Problem:
    return problem._replace(precision=Precision.BLOCKS)


def lower(problem: Problem, context: Context, rest: Rest) -> list[Launch]:
    config, problem = context.config, product(problem)
    if not isinstance(config, MmaConfig) or problem.a.dtype in config.ATOMS:
        return rest(problem, context)
    copies = [in_16_bit_rows(each, problem.batch, context) for each in problem.factors]
    widened = problem.with_factors([copy for copy, _ in copies])
    return [*(step for _, step in copies), *rest(widened, context)]
