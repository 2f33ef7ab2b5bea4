"""A weight that is stored with K in another order meets a copy of A in that order."""

import math

from ...configs import Config
from ...core.problem import Problem, ceil_div
from ...core.workspace import stored_batch
from ...kernels.records import Divisor, Shape, View, address
from ...kernels.weight_only.interface import GATHER_WIDTH, PASS_THREADS, GatherArguments, GatherSpec
from ..launch import Context, Launch, Rest


def applies(problem: Problem, config: Config) -> bool:
    return bool(problem.b.packing and problem.b.packing.is_permuted)


def lower(problem: Problem, context: Context, rest: Rest) -> list[Launch]:
    a, batch = problem.a, stored_batch(problem.a, problem.batch)
    copy = context.workspace.matrix(a.dtype, a.shape, batch)._replace(scale=a.scale)
    across = ceil_div(problem.k, GATHER_WIDTH * PASS_THREADS)
    arguments = GatherArguments(
        shape=Shape.of(a, batch),
        source=View.of(a),
        destination=View.of(copy),
        permutation=address(f"permutation of {problem.b.buffer}", 0),
        across=Divisor.of(across),
        blocks=across * problem.m * math.prod(batch),
    )
    description = f"copy A with its columns in the order of {problem.b.buffer}'s"
    gather = Launch(
        description, GatherSpec(context.config.turing), context.device.target, arguments
    )
    return [gather, *rest(problem._replace(a=copy), context)]
