"""Gates, epilogues and groups as plain products and PyTorch's elementwise operations.

The CPU and AMD GPUs run them so. The ends of groups are read on the host.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from ..core import dtypes
from ..core.problem import Problem
from ..core.program import ACTIVATIONS, CASTS
from ..core.roles import GATE, INPUTS, ROLES
from . import operands, reference
from .arrays import Tensors
from .fused import OF_ONE_GROUP

Product = Callable[[Problem, Tensors, complex, complex], Tensor]


def has_parts(problem: Problem) -> bool:
    return bool(problem.epilogue.program or problem.groups)


def gemm(
    problem: Problem,
    tensors: Tensors,
    alpha: complex,
    beta: complex,
    numbers: Sequence,
    product: Product,
) -> Any:
    if not has_parts(problem):
        return product(problem, tensors, alpha, beta)
    new = partial(torch.zeros, problem.result_shape, device=tensors["A"].device)
    results = [new(dtype=each.dtype.torch) for each in problem.results]
    with torch.no_grad():
        if "C" in tensors:
            results[0].copy_(tensors["C"])
        for place, part in _parts(problem, tensors):
            values = _values(problem, part, (alpha, beta), numbers, product)
            for result, value in zip(results, values, strict=True):
                result[place] = value
    program = problem.epilogue.program
    return tuple(results) if program and program.returns_tuple else results[0]


def _parts(problem: Problem, tensors: Tensors) -> list[tuple[Any, Tensors]]:
    """Where in the results each group belongs, and its arrays."""
    if not problem.groups:
        return [(..., tensors)]
    axis = problem.groups.axis
    ends = tensors["groups"].clamp(0, getattr(problem, axis)).tolist()
    parts: list[tuple[Any, Tensors]] = []
    for group, (begin, end) in enumerate(pairwise(accumulate([0, *ends], max))):
        own, span = dict(tensors), slice(begin, end)
        for name, tensor in tensors.items():
            if tensor.ndim - 1 == OF_ONE_GROUP[axis].get(name):
                own[name] = tensor[group % len(tensor)]
            elif axis == "k" and name in ("A", "B"):
                own[name] = tensor[:, span]
            elif axis == "m" and name in ("A", "C", "scale_a", *INPUTS):
                has_rows = tensor.ndim == 2 and len(tensor) == problem.m
                own[name] = tensor[span] if has_rows else tensor
        if axis == "k" or begin < end:
            parts.append((span if axis == "m" else group, own))
    return parts


def _values(
    problem: Problem, tensors: Tensors, scalars: tuple, numbers: Sequence, product: Product
) -> list[Tensor]:
    program = problem.epilogue.program
    wide = torch.float64 if problem.c.dtype == dtypes.FP64 else torch.float32
    output = wide if program else problem.c.dtype.torch

    def multiply(given: Tensors) -> Tensor:
        own: dict = {name: each for name, each in given.items() if name in ROLES and name != "C"}
        own |= {"C": given["C"].to(output, copy=True)} if problem.reads_c else {}
        terms: dict = {"activation": problem.activation, "precision": problem.precision or None}
        terms |= {"reads_product": problem.k > 0, "reads_c": problem.reads_c}
        terms |= {"out_dtype": output, "batch_invariant": problem.batch_invariant}
        return product(operands.describe(**own, **terms), own, *scalars)

    x, gate = multiply(tensors), None
    if not program:
        return [x]
    if problem.gate:
        shared = {name: each for name, each in tensors.items() if name != "bias"}
        gate = multiply(shared | {GATE[name]: tensors[name] for name in GATE if name in tensors})
    constant = partial(torch.full, (), dtype=wide, device=x.device)
    inputs = [tensors[name].to(wide) for name in INPUTS if name in tensors]
    return program.run(_operation, constant, x, gate, inputs, list(map(constant, numbers)))


def _operation(name: str, first: Tensor, *others: Tensor) -> Tensor:
    if name in ACTIVATIONS:
        return reference.ACTIVATIONS[name](first)
    if name == "where":
        return torch.where(first != 0, others[0], others[1])
    if dtype := CASTS.get(name):
        if dtype.size == 1:  # these saturate, as the GPU's conversions do
            limits = (torch.iinfo if dtype == dtypes.INT8 else torch.finfo)(dtype.torch)
            first = first.clamp(limits.min, limits.max)
        return first.to(dtype.torch).to(first.dtype)
    return getattr(torch, name)(first, *others).to(first.dtype)
