"""Block scales where no kernel applies them: on the CPU and on AMD GPUs."""

from ..core import block_scales
from ..core.dtypes import BF16, FP16
from ..core.problem import Problem
from ..core.roles import role_of
from .arrays import Tensors


def applied(problem: Problem, tensors: Tensors) -> Tensors:
    """With each operand that has block scales in fp32, and without those scales."""
    result = dict(tensors)
    for operand in problem.factors:
        if scale := operand.block_scale:
            height = block_scales.HEIGHTS["n" in role_of(operand.buffer).axes]
            codes, scales = tensors[operand.buffer], result.pop(scale.buffer)
            result[operand.buffer] = block_scales.dequantize(codes, scales, height)
    return result


def in_16_bits(problem: Problem, tensors: Tensors) -> Tensors:
    """Of a type whose product can have C's."""
    dtype, scaled = FP16 if problem.c.dtype == FP16 else BF16, applied(problem, tensors)
    return scaled | {x.buffer: scaled[x.buffer].to(dtype.torch) for x in problem.factors}
