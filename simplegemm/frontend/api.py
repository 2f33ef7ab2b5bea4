"""`gemm` and `plan`."""

import operator
from functools import lru_cache
from types import ModuleType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from .. import hip, nvidia
from ..configs import Config
from ..core.device import describe
from ..core.plans import Launcher, Plan
from ..core.problem import Problem
from . import arrays, custom_op, operands, reference
from .calls import Call, check_no_overlap

MAX_REMEMBERED_SHAPES = 16384
MAX_CALLS_PER_SHAPE = 16  # they differ in type, strides or alignment, and are tried in turn

_calls: dict[tuple, tuple[Call, ...]] = {}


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
) -> Any:
    """`C = activation(alpha * (scale_a * A) @ (scale_b * B).T + beta * C + bias)`. Returns C.

    A is M x K and B is N x K, with any strides and any leading batch dimensions. They may be torch
    tensors, DLPack arrays or NumPy arrays. If C is None, it is allocated as `out_dtype`.
    `beta=0` does not read C, and `alpha=0` does not read A or B.
    """
    alpha, beta = operands.check_scalar("alpha", alpha), operands.check_scalar("beta", beta)
    given = (A, B, C, bias, scale_a, scale_b)
    if is_dynamo_compiling() and isinstance(A, torch.Tensor):
        return custom_op.call(given, alpha, beta, activation, out_dtype, precision, config)
    options = (alpha != 0, beta != 0, activation, out_dtype, precision, config)
    key: tuple | None
    try:
        # Each remembered call checks the rest: the other shapes, and types and strides.
        absent = (C is None, bias is None, scale_a is None, scale_b is None)
        key = (A.shape, B.shape, type(alpha + beta), absent, options)
        calls = _calls.get(key, ())
    except (AttributeError, TypeError, RuntimeError):  # a bad argument, which is named below
        key, calls = None, ()
    for call in calls:
        if (result := call.attempt(given, alpha, beta)) is not None:
            return result

    if custom_op.is_needed(given):
        return custom_op.call(given, alpha, beta, activation, out_dtype, precision, config)
    tensors = arrays.as_tensors(*given)
    problem = _describe(tensors, *options)
    operands.check_coefficients(problem.c.dtype, alpha, beta)
    arrays.check_result_type(A, C, problem.c.dtype)
    if tensors.a.is_cuda and key is not None and all(map(operator.is_, tensors, given)):
        return _remember(key, problem, tensors, config).attempt(given, alpha, beta)
    check_no_overlap(tensors)
    if not tensors.a.is_cuda and not torch.cuda.is_available():
        result = reference.gemm(problem, tensors, alpha, beta)
    else:
        result = gemm(
            *(on_gpu := arrays.upload(tensors, problem.reads_c))[:3],
            alpha=alpha,
            beta=beta,
            bias=on_gpu.bias,
            activation=activation,
            scale_a=on_gpu.scale_a,
            scale_b=on_gpu.scale_b,
            out_dtype=problem.c.dtype.torch,
            precision=precision,
            config=config,
        )
    return arrays.deliver(result, A, C, tensors)


custom_op.implement_with(gemm)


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
) -> Plan:
    """What `gemm` would do with these arguments, and why. Nothing is compiled or launched."""
    alpha, beta = operands.check_scalar("alpha", alpha), operands.check_scalar("beta", beta)
    tensors = arrays.as_tensors(A, B, C, bias, scale_a, scale_b)
    options = (alpha != 0, beta != 0, activation, out_dtype, precision, config)
    problem = _describe(tensors, *options)
    operands.check_coefficients(problem.c.dtype, alpha, beta)
    check_no_overlap(tensors)
    if tensors.a.is_cuda:
        return make_plan(problem, tensors.a.get_device(), config)
    if not torch.cuda.is_available():
        return Plan(problem, "CPU", None, "there is no GPU, so the reference path runs")
    problem = _describe(arrays.as_uploaded(tensors), *options)
    return make_plan(problem, torch.cuda.current_device(), config)


def make_plan(problem: Problem, device_index: int, config: Config | None) -> Plan:
    return _back_end().make_plan(problem, describe(device_index), config)


def forget_plans() -> None:
    """Make later calls plan afresh, after a tuning table has changed."""
    _calls.clear()
    _bind.cache_clear()


def _back_end() -> ModuleType:
    return hip if torch.version.hip else nvidia


def _describe(
    tensors: arrays.Tensors,
    reads_product: bool,
    reads_c: bool,
    activation: Any,
    out_dtype: Any,
    precision: Any,
    config: Any,
) -> Problem:
    operands.check_config(config)
    operands.check_placement(tensors)
    return operands.describe(
        *tensors,
        reads_product=reads_product,
        reads_c=reads_c,
        activation=activation,
        out_dtype=out_dtype,
        precision=precision,
    )


def _remember(key: tuple, problem: Problem, tensors: arrays.Tensors, config: Config | None) -> Call:
    call = Call(*_bind(problem, tensors.a.get_device(), config), tensors)
    if len(_calls) >= MAX_REMEMBERED_SHAPES:
        _calls.clear()
    _calls[key] = (call, *_calls.get(key, ()))[:MAX_CALLS_PER_SHAPE]
    return call


@lru_cache(maxsize=MAX_REMEMBERED_SHAPES)
def _bind(problem: Problem, device_index: int, config: Config | None) -> tuple[Plan, Launcher]:
    """Shared by calls that differ only to PyTorch: with and without gradients, for example."""
    made = make_plan(problem, device_index, config)
    return made, made.bind()
