"""Each lowering turns a problem into passes around an easier one, which `rest` launches.

A lowering is a module with `applies(problem, config)` and `lower(problem, context, rest)`. One that
changes what is multiplied comes before selection, and also has `product(problem)`.
"""

from functools import partial

from ...core.problem import Problem
from .. import weight_only
from ..arguments import gemm_launch
from ..launch import Context, Launch
from . import block_scales, dequantize, direct, fp16x3, ozaki, permute, repack, split_k
from . import complex as complex_

BEFORE_SELECTION = (complex_, fp16x3, ozaki, block_scales)
LOWERINGS = (direct, *BEFORE_SELECTION, permute, dequantize, repack, split_k)


def product_of(problem: Problem) -> Problem:
    """What the main loop multiplies."""
    for lowering in BEFORE_SELECTION:
        if lowering.applies(problem, None):
            problem = lowering.product(problem)
    return problem


def lower(problem: Problem, context: Context, first: int = 0) -> list[Launch]:
    for index, lowering in enumerate(LOWERINGS[first:], first + 1):
        if lowering.applies(problem, context.config):
            return lowering.lower(problem, context, partial(lower, first=index))
    if problem.b.packing:
        return [weight_only.launch(problem, context)]
    aligned_c, copies = repack.aligned_c(problem, context)
    return [*copies, gemm_launch(problem, aligned_c, context)]
