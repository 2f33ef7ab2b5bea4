"""The path of a call that has not been seen before: check it, plan it and run it."""

import torch

from ..core.plans import Plan
from ..core.problem import Problem
from ..core.roles import ROLES
from . import calls, operands, reference
from .arrays import Tensors, as_tensors, as_uploaded, check_result_type, deliver, upload
from .operands import Options
from .overlap import check_no_overlap


def run(arrays: tuple, alpha: complex, beta: complex, options: Options) -> object:
    tensors = as_tensors(*arrays)
    problem = checked(tensors, alpha, beta, options)
    check_result_type(arrays[0], arrays[2], problem.c.dtype)
    if tensors["A"].is_cuda:
        result = calls.first(problem, tensors, alpha, beta, options)
        if all(tensors.get(name) is array for name, array in zip(ROLES, arrays, strict=True)):
            return result
    elif torch.cuda.is_available():
        on_gpu = upload(tensors, problem.reads_c)
        result = calls.first(checked(on_gpu, alpha, beta, options), on_gpu, alpha, beta, options)
    else:
        result = reference.gemm(problem, tensors, alpha, beta)
    return deliver(result, arrays, tensors)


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
    terms = options._asdict()
    operands.check_config(terms.pop("config"))
    operands.check_placement(tensors)
    problem = operands.describe(**tensors, **terms)
    operands.check_coefficients(problem.c.dtype, alpha, beta)
    check_no_overlap(tensors)
    return problem
