"""A weight that is stored with K in another order meets a copy of A in that order."""

from ...configs import Config
from ...core.dtypes import FP32
from ...core.problem import Problem
from ...core.program import Program
from ...kernels.records import address
from ..launch import Context, Launch, Rest
from .repack import in_16_bit_rows


def applies(problem: Problem, config: Config) -> bool:
    return any(each.packing and each.packing.is_permuted for each in problem.factors)


def lower(problem: Problem, context: Context, rest: Rest) -> list[Launch]:
    products = _gate_apart(problem, context) if problem.gate else [problem]
    return [step for each in products for step in _in_order(each, context, rest)]


def _gate_apart(problem: Problem, context: Context) -> list[Problem]:
    """The gate has an order of its own, so its product goes first, and the program reads that."""
    own, batch = problem.epilogue, (1,) if problem.groups else problem.batch
    assert own.program
    sums = context.workspace.matrix(FP32, problem.c.shape, batch)
    steps = (f"input {len(own.arrays)}" if x == "gate" else x for x in own.program.split("; "))
    reading = own._replace(
        program=Program("; ".join(steps)), arrays=(*own.arrays, sums), gate_bias=None
    )
    return [problem.gate_product._replace(c=sums), problem._replace(gate=None, epilogue=reading)]


def _in_order(problem: Problem, context: Context, rest: Rest) -> list[Launch]:
    if not applies(problem, context.config):
        return rest(problem, context)
    order = address(f"permutation of {problem.b.buffer}", 0)
    copy, gather = in_16_bit_rows(problem.a, problem.batch, context, order)
    return [gather, *rest(problem._replace(a=copy), context)]
