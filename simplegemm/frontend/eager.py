"""The path of a call that has not been seen before: check it, plan it and run it."""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from ..core.plans import Plan
from ..core.problem import Problem
from ..core.roles import ARRAYS, ROLES
from . import calls, fused, operands, packed, reference, unfused
from .arrays import Tensors, as_tensors, as_uploaded, check_result_type, deliver, upload
from .operands import Options
from .overlap import check_no_overlap


def run(
    arrays: tuple, alpha: complex, beta: complex, options: Options, numbers: Sequence = ()
) -> Any:
    tensors = as_tensors(*arrays)
    problem = checked(tensors, alpha, beta, options)
    check_result_type(arrays[0], arrays[2], problem.c.dtype)
    for output in problem.epilogue.outputs:
        check_result_type(arrays[0], None, output.dtype)
    has_gpu = tensors["A"].is_cuda or torch.cuda.is_available()
    if options.weight and (torch.version.hip or not has_gpu):
        tensors, options = (
            packed.dequantized(tensors, options.weight),
            options._replace(weight=None),
        )
        problem = checked(tensors, alpha, beta, options)
    if not has_gpu:
        result = unfused.gemm(problem, tensors, alpha, beta, numbers, reference.gemm)
    else:
        on_gpu = tensors
        if not tensors["A"].is_cuda:
            on_gpu = upload(tensors, problem.reads_c or bool(problem.groups))
            problem = checked(on_gpu, alpha, beta, options)
        own = tuple(map(on_gpu.get, ARRAYS[: len(arrays)]))
        if torch.version.hip and unfused.has_parts(problem):
            product = partial(_plain_product, options.config)
            result = unfused.gemm(problem, on_gpu, alpha, beta, numbers, product)
        else:
            result = calls.first(problem, own, alpha, beta, options, numbers)
            if all(map(operator.is_, own, arrays)):
                return result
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
    return calls.first(problem, tuple(map(tensors.get, ROLES)), alpha, beta, options)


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
