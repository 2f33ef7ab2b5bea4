"""`gemm` and `plan`."""

import warnings
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from ..configs import Config
from ..core.plans import Plan
from ..core.private_torch import runs_while_tracing
from . import calls, custom_op, eager
from .calls import forget_plans, make_plan
from .operands import Options, check_scalar

__all__ = ["forget_plans", "gemm", "make_plan", "plan"]


def gemm(
    A: Any,
    B: Any,
    C: Any = None,
    *,
    alpha: complex = 1,
    beta: complex = 0,
    bias: Any = None,
    activation: str | None = None,
    scale_a: Any = None,
    scale_b: Any = None,
    out_dtype: Any = None,
    precision: str | None = None,
    config: Config | None = None,
    batch_invariant: bool = False,
) -> Any:
    """`C = activation(alpha * (scale_a * A) @ (scale_b * B).T + beta * C + bias)`. Returns C.

    A is M x K and B is N x K, with any strides and any leading batch dimensions. They may be torch
    tensors, DLPack arrays or NumPy arrays. If C is None, it is allocated as `out_dtype`.
    `beta=0` does not read C, and `alpha=0` does not read A or B. With `batch_invariant`, a row of C
    has the same bits whatever other rows and matrices are multiplied beside it.
    """
    arrays = (A, B, C, bias, scale_a, scale_b)  # in the order of `roles.ROLES`
    alpha = float(alpha) if type(alpha) is int else check_scalar("alpha", alpha)
    beta = float(beta) if type(beta) is int else check_scalar("beta", beta)
    options = (alpha != 0, beta != 0, activation, out_dtype, precision, config, batch_invariant)
    if is_grad_enabled():
        for array in arrays:
            if array is not None and getattr(array, "requires_grad", False):
                _warn_of_lost_gradients()
                break
    if is_dynamo_compiling() and isinstance(A, Tensor):
        return custom_op.call(arrays, alpha, beta, Options(*options))
    if (result := calls.repeat(arrays, alpha, beta, options)) is not None:
        return result
    run = custom_op.call if custom_op.is_needed(arrays) else eager.run
    return run(arrays, alpha, beta, Options(*options))


def plan(
    A: Any,
    B: Any,
    C: Any = None,
    *,
    alpha: complex = 1,
    beta: complex = 0,
    bias: Any = None,
    activation: str | None = None,
    scale_a: Any = None,
    scale_b: Any = None,
    out_dtype: Any = None,
    precision: str | None = None,
    config: Config | None = None,
    batch_invariant: bool = False,
) -> Plan:
    """What `gemm` would do with these arguments, and why. Nothing is compiled or launched."""
    alpha, beta = check_scalar("alpha", alpha), check_scalar("beta", beta)
    options = (alpha != 0, beta != 0, activation, out_dtype, precision, config, batch_invariant)
    return eager.plan((A, B, C, bias, scale_a, scale_b), alpha, beta, Options(*options))


@runs_while_tracing  # torch.compile would break its graph at a warning.
def _warn_of_lost_gradients() -> None:
    warnings.warn(
        "an input of simplegemm.gemm requires a gradient, but gemm records none. Use "
        "simplegemm.linear or simplegemm.matmul, or call gemm under torch.no_grad().",
        stacklevel=3,
    )
