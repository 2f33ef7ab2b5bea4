"""The path of a call that has not been seen before: check it, plan it and run it."""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from ..core.plans import Plan
from ..core.problem import Problem
from ..core.roles import ARRAYS, ROLES
from . import block_scales, calls, cupy_calls, fused, operands, packed, reference, unfused
from .arrays import Tensors, as_tensors, as_uploaded, check_result_type, deliver, upload
from .operands import Options
from .overlap import check_no_overlap


def run(
    arrays: tuple, alpha: complex, beta: complex, options: Options, numbers: Sequence = ()
) -> Any:
    if (result := cupy_calls.repeat(arrays, alpha, beta, options)) is not None:
        return result
    tensors = as_tensors(*arrays)
    result = _run_on_tensors(arrays, tensors, alpha, beta, options, numbers)
    if cupy_calls.can_remember(arrays, alpha + beta, options) and not (
        options.program or options.weight
    ):
        problem = checked(tensors, alpha, beta, options)
        if not _runs_unfused(problem):
            cupy_calls.remember(arrays, alpha + beta, options, problem, tensors, result)
    return result


def _run_on_tensors(
    arrays: tuple,
    tensors: Tensors,
    alpha: complex,
    beta: complex,
    options: Options,
    numbers: Sequence,
) -> Any:
    own = tuple(map(tensors.get, ARRAYS[: len(arrays)]))
    is_converted = not all(map(operator.is_, own, arrays))
    # Another library's arrays match no remembered call until they are tensors.
    result = calls.repeat(own, alpha, beta, options, numbers) if is_converted else None
    if result is not None:
        return _delivered(result, arrays, tensors)
    problem = checked(tensors, alpha, beta, options)
    check_result_type(arrays[0], arrays[2], problem.c.dtype)
    for output in problem.epilogue.outputs:
        check_result_type(arrays[0], None, output.dtype)
    if tensors["A"].is_cuda and not _runs_unfused(problem):
        result = calls.first(problem, own, alpha, beta, options, numbers)
        return _delivered(result, arrays, tensors) if is_converted else result
    if tensors["A"].is_cuda or not torch.cuda.is_available():
        result = _run_unfused(problem, tensors, alpha, beta, options, numbers)
    else:
        on_gpu = upload(tensors, problem.reads_c or bool(problem.groups))
        own = tuple(map(on_gpu.get, ARRAYS[: len(arrays)]))
        result = launch(own, alpha, beta, options, numbers)
    return _delivered(result, arrays, tensors)


def launch(
    arrays: tuple, alpha: complex, beta: complex, options: Options, numbers: Sequence = ()
) -> Any:
    """As a remembered call if there is one, and else as a new one."""
    result = calls.repeat(arrays, alpha, beta, options, numbers)
    return run(arrays, alpha, beta, options, numbers) if result is None else result


def _runs_unfused(problem: Problem) -> bool:
    is_quantized = problem.b.packing or problem.has_block_scales
    return bool(torch.version.hip and (is_quantized or unfused.has_parts(problem)))


def _run_unfused(
    problem: Problem,
    tensors: Tensors,
    alpha: complex,
    beta: complex,
    options: Options,
    numbers: Sequence,
) -> Any:
    """On an AMD GPU, or with no GPU."""
    if options.weight:
        tensors = packed.dequantized(tensors, options.weight)
        problem = checked(tensors, alpha, beta, options._replace(weight=None))
    if problem.has_block_scales and tensors["A"].is_cuda:
        tensors = block_scales.in_16_bits(problem, tensors)
        problem = checked(tensors, alpha, beta, options._replace(precision=None))
    product = partial(_plain_product, options.config) if tensors["A"].is_cuda else reference.gemm
    return unfused.gemm(problem, tensors, alpha, beta, numbers, product)


def _delivered(result: Any, arrays: tuple, tensors: Tensors) -> Any:
    if isinstance(result, tuple):
        new = (*arrays[:2], None, *arrays[3:])
        others = (deliver(each, new, tensors) for each in result[1:])
        return deliver(result[0], arrays, tensors), *others
    return deliver(result, arrays, tensors)


def _plain_product(
    config: Any, problem: Problem, tensors: Tensors, alpha: complex, beta: complex
) -> torch.Tensor:
    terms = (problem.activation, problem.c.dtype.torch, problem.precision or None)
    options = Options(problem.k > 0, problem.reads_c, *terms, config, problem.batch_invariant)
    return launch(tuple(map(tensors.get, ROLES)), alpha, beta, options)


def plan(arrays: tuple, alpha: complex, beta: complex, options: Options) -> Plan:
    tensors = as_tensors(*arrays)
    problem = checked(tensors, alpha, beta, options)
    if tensors["A"].is_cuda:
        return calls.make_plan(problem, tensors["A"].get_device(), options.config)
    if not torch.cuda.is_available():
        return Plan(problem, "CPU", None, "there is no GPU, so the reference path runs")
    problem = checked(as_uploaded(tensors), alpha, beta, options)
    return calls.make_plan(problem, torch.cuda.current_device(), options.config)


def checked(tensors: Tensors, alpha: complex, beta: complex, options: Options) -> Problem:
    operands.check_config(options.config)
    operands.check_placement(tensors)
    problem = (packed if options.weight else fused).describe(tensors, options)
    operands.check_coefficients(problem.c.dtype, alpha, beta)
    check_no_overlap(tensors)
    return problem
