"""Plain PyTorch on the CPU, for machines with no GPU."""

import warnings
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn import functional

from ..core.dtypes import INT8, INT32
from ..core.epilogue import apply
from ..core.problem import Problem
from ..core.roles import ROLES
from . import block_scales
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
    warnings.warn(message, RuntimeWarning, stacklevel=8)


def gemm(problem: Problem, tensors: Tensors, alpha: complex, beta: complex) -> Tensor:
    """Every `precision` is served at the type's full accuracy."""
    _warn_once()
    output, tensors = problem.c.dtype, block_scales.applied(problem, tensors)
    wide = output.torch if output.is_complex else output.sum_type.torch
    if output == INT32:
        wide, alpha, beta = torch.int64, int(alpha.real), int(beta.real)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        sums = torch.zeros(*problem.batch, problem.m, problem.n, dtype=wide, device="cpu")
        if problem.k:
            exact = torch.float64 if problem.a.dtype == INT8 else wide
            sums = (tensors["A"].to(exact) @ tensors["B"].to(exact).mT).to(wide)
        terms = {name: _spread(name, tensors[name]).to(wide) for name in problem.vectors}
        if problem.is_scaled:
            terms = {name: torch.ones(()) for name in ROLES if ROLES[name].scales} | terms
        if problem.reads_c:
            terms["old_c"] = tensors["C"].to(wide)
        activate = ACTIVATIONS[problem.activation]
        total = apply(sums, _fma, activate, alpha=alpha if problem.k else 1, beta=beta, **terms)
        return total.to(output.torch)


def _fma(x: Tensor, y: Tensor, z: Tensor) -> Tensor:
    return x * y + z


def _spread(name: str, vector: Tensor) -> Tensor:
    """In a shape that broadcasts over C."""
    if vector.numel() == 1:
        return vector.reshape(())
    column = vector if ROLES[name].scales else vector[:, None]
    return column if "m" in ROLES[name].axes else column.mT
