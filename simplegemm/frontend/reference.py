"""Plain PyTorch on the CPU, for machines with no GPU."""

import warnings
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn import functional

from ..core.dtypes import INT8, INT32
from ..core.problem import Problem
from .arrays import Tensors

ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}


@cache
def _warn_once() -> None:
    message = "simplegemm found no GPU, so gemm runs a slow reference path on the CPU"
    warnings.warn(message, RuntimeWarning, stacklevel=4)


def gemm(problem: Problem, tensors: Tensors, alpha: complex, beta: complex) -> Tensor:
    """Every `precision` is served at the type's full accuracy."""
    _warn_once()
    a, b, c, bias, scale_a, scale_b = tensors
    output = problem.c.dtype
    wide = output.torch if output.is_complex else output.sum_type.torch
    if output == INT32:
        wide, alpha, beta = torch.int64, int(alpha.real), int(beta.real)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        total = torch.zeros(*problem.batch, problem.m, problem.n, dtype=wide, device="cpu")
        if problem.k:
            exact = torch.float64 if problem.a.dtype == INT8 else wide
            total = (a.to(exact) @ b.to(exact).mT).to(wide).mul_(alpha)
            for scale in (scale_a, None if scale_b is None else torch.atleast_2d(scale_b).mT):
                if scale is not None:
                    total *= scale.reshape(()) if scale.numel() == 1 else scale
        if c is not None and problem.reads_c:
            total += beta * c.to(wide)
        if bias is not None:
            total += bias
        return ACTIVATIONS[problem.activation](total).to(output.torch)
