"""Block scales go into a promoting main loop. A family with no fp8 gets exact fp16 copies."""

import math

from ...configs import Config
from ...configs.mma import MmaConfig
from ...core.dtypes import FP16, Precision
from ...core.operand import Operand
from ...core.problem import Problem, ceil_div
from ...core.workspace import stored_batch
from ...kernels.passes.fp8_interface import THREADS, WIDTH, WidenArguments, WidenSpec
from ...kernels.records import Divisor, Shape, View
from ..launch import Context, Launch, Rest


def applies(problem: Problem, config: Config | None) -> bool:
    return problem.has_block_scales


def product(problem: Problem) -> Problem:
    return problem._replace(precision=Precision.BLOCKS)


def lower(problem: Problem, context: Context, rest: Rest) -> list[Launch]:
    config, problem = context.config, product(problem)
    if not isinstance(config, MmaConfig) or problem.a.dtype in config.ATOMS:
        return rest(problem, context)
    copies, steps = zip(
        *(_widened(x, problem.batch, context) for x in problem.factors), strict=True
    )
    return [*steps, *rest(problem.with_factors(list(copies)), context)]


def _widened(source: Operand, batch: tuple[int, ...], context: Context) -> tuple[Operand, Launch]:
    batch, (rows, k) = stored_batch(source, batch), source.shape
    copy, across = context.workspace.matrix(FP16, source.shape, batch), ceil_div(k, WIDTH * THREADS)
    views, blocks = (View.of(source), View.of(copy)), across * rows * math.prod(batch)
    arguments = WidenArguments(Shape.of(source, batch), *views, Divisor.of(across), blocks)
    spec = WidenSpec(source.dtype, context.config.turing)
    step = Launch(f"copy {source.buffer} to fp16", spec, context.device.target, arguments)
    return copy._replace(scale=source.scale), step
