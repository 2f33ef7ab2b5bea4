"""`gemm` and `plan`."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from ..configs import Config
from ..core.plans import Plan
from ..core.private_torch import runs_while_tracing
from ..core.roles import ARRAYS
from ..quantized import Quantized
from . import calls, custom_op, eager, packed, tracing
from .calls import forget_plans, make_plan
from .operands import Options, check_scalar

__all__ = ["forget_plans", "gemm", "make_plan", "plan"]

NO_ARGS, AT_GATE = (), ARRAYS.index("gate")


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
    gate: Any = None,
    gate_bias: Any = None,
    scale_gate: Any = None,
    epilogue: Callable | None = None,
    epilogue_args: Sequence = NO_ARGS,
    groups: Any = None,
) -> Any:
    """`C = activation(alpha * (scale_a * A) @ (scale_b * B).T + beta * C + bias)`. Returns C.

    A is M x K and B is N x K, with any strides and any leading batch dimensions. They may be torch
    tensors, DLPack arrays or NumPy arrays. If C is None, it is allocated as `out_dtype`.
    `beta=0` does not read C, and `alpha=0` does not read A or B. With `batch_invariant`, a row of C
    has the same bits whatever other rows and matrices are multiplied beside it.

    With `gate`, a second weight like B, the activation goes to `A @ gate.T + gate_bias`, and that
    multiplies the rest. `epilogue(x, *epilogue_args)`, in torch's elementwise operations, comes
    before the one rounding; if it returns a tuple, so does `gemm`. `groups` holds the ends of G
    ranges of A's rows, each of which meets one matrix of a G x N x K weight. B and `gate` may
    be `Quantized`.
    """
    arrays: tuple = (A, B, C, bias, scale_a, scale_b)  # in the order of `roles.ARRAYS`
    if type(alpha) is not float:
        alpha = float(alpha) if type(alpha) is int else check_scalar("alpha", alpha)
    if type(beta) is not float:
        beta = float(beta) if type(beta) is int else check_scalar("beta", beta)
    program, numbers, weight = None, (), None
    is_plain = gate is gate_bias is scale_gate is groups is epilogue is None
    if not is_plain or epilogue_args is not NO_ARGS or type(B) is Quantized:
        arrays += (gate, gate_bias, scale_gate, groups)
        arrays, numbers, activation, program, weight = _fuse(
            arrays, activation, epilogue, epilogue_args
        )
    reads, reads_c = alpha != 0.0, beta != 0.0
    terms = (
        reads,
        reads_c,
        activation,
        out_dtype,
        precision,
        config,
        batch_invariant,
        program,
        weight,
    )
    is_compiling = is_dynamo_compiling() and isinstance(A, Tensor)
    if not is_compiling:
        result = calls.repeat(arrays, alpha, beta, terms, numbers, _warn_from_repeat)
        if result is not None:
            return result
    if is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in arrays):
        _warn_of_lost_gradients()
    run = custom_op.call if is_compiling or custom_op.is_needed(arrays) else eager.run
    return run(arrays, alpha, beta, Options(*terms), numbers)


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
    gate: Any = None,
    gate_bias: Any = None,
    scale_gate: Any = None,
    epilogue: Callable | None = None,
    epilogue_args: Sequence = NO_ARGS,
    groups: Any = None,
) -> Plan:
    """What `gemm` would do with these arguments, and why. Nothing is compiled or launched."""
    alpha, beta = check_scalar("alpha", alpha), check_scalar("beta", beta)
    arrays = (A, B, C, bias, scale_a, scale_b, gate, gate_bias, scale_gate, groups)
    every, _, activation, program, weight = _fuse(arrays, activation, epilogue, epilogue_args)
    terms = (activation, out_dtype, precision, config, batch_invariant, program, weight)
    return eager.plan(every, alpha, beta, Options(alpha != 0, beta != 0, *terms))


def _fuse(arrays: tuple, activation: Any, epilogue: Any, arguments: Any) -> tuple:
    """All the arrays, the epilogue's numbers, the activation that is left, the program, and the
    format of a quantized weight.
    """
    inputs, numbers, kinds = tracing.separate(arguments)
    program, is_gated = None, arrays[AT_GATE] is not None
    if is_gated or epilogue is not None or kinds:
        is_fp64 = getattr(getattr(arrays[0], "dtype", None), "itemsize", 0) == 8
        program = tracing.program_of(epilogue, kinds, activation, is_gated, is_fp64)
        activation = None
    arrays, weight = (*arrays, *inputs), None
    if type(arrays[1]) is Quantized or type(arrays[AT_GATE]) is Quantized:
        arrays, weight = packed.spread(arrays)
    return arrays, numbers, activation, program, weight


@runs_while_tracing  # torch.compile would break its graph at a warning.
def _warn_of_lost_gradients(stacklevel: int = 3) -> None:
    warnings.warn(
        "an input of simplegemm.gemm requires a gradient, but gemm records none. Use "
        "simplegemm.linear or simplegemm.matmul, or call gemm under torch.no_grad().",
        stacklevel=stacklevel,
    )


_warn_from_repeat = partial(_warn_of_lost_gradients, 4)
