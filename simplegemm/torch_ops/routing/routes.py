"""Turns one call of a PyTorch operator into a launch that calls like it can repeat."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core.problem import Problem
from ...core.roles import ROLES
from ...frontend import calls, eager
from ...frontend.operands import Options
from .operators import Arrays, Terms, result_shape

# Takes the arrays, alpha and beta. Gives None unless the arrays are like those it was made for.
Attempt = Callable[[tuple, Any, Any], Any]


class Request(NamedTuple):
    """A call as `gemm` would take it."""

    problem: Problem
    arrays: Arrays  # those that the launch reads, still as PyTorch passes them


def translate(
    arrays: Arrays,
    coefficients: tuple[complex, complex],
    terms: Terms,
    result: torch.dtype,
    precision: str | None,
    batch_invariant: bool,
) -> Request:
    """Raises ValueError or TypeError if `gemm` would refuse it."""
    a, b, out, addend, _, scale_b = arrays
    is_bias = terms.addend == "added" and addend is not None and _is_one_row(addend, b.shape[-1])
    reads_c = terms.addend not in (None, "ignored") and not is_bias
    if reads_c and out is None:
        out = a.new_empty(result_shape(arrays), dtype=result)
    read = arrays._replace(out=out, addend=addend if is_bias else None)
    tensors = _by_role(read) | {"B": b.mT}
    if (bias := read.addend) is not None:
        tensors["bias"] = bias[(0,) * (bias.ndim - 1)]
    if scale_b is not None and scale_b.ndim == 2:
        tensors["scale_b"] = scale_b.mT
    options = Options(
        terms.reads_product, reads_c, terms.activation, result, precision, None, batch_invariant
    )
    return Request(eager.checked(tensors, *coefficients, options), read)


def _is_one_row(addend: Tensor, n: int) -> bool:
    """Inductor passes a bias already expanded to the result's shape."""
    steps = zip(addend.shape[:-1], addend.stride()[:-1], strict=True)
    return addend.shape[-1:] == (n,) and all(size == 1 or not step for size, step in steps)


def _by_role(arrays: Arrays) -> dict[str, Tensor]:
    return {role: each for role, each in zip(ROLES, arrays, strict=False) if each is not None}


def on_our_kernels(request: Request, arrays: Arrays) -> Attempt:
    """The launch takes only addresses, so a repeated call needs no transposed view of B."""
    problem, read = request
    call = calls.Call(*calls.bind(problem, arrays.a.get_device(), None), _by_role(read))
    if arrays.addend is None or arrays.addend is read.addend:
        return call.attempt
    matches, shape = guard(arrays), result_shape(arrays)
    reads_c, result = problem.reads_c, problem.c.dtype.torch

    def attempt_with_addend(given: tuple, alpha: complex, beta: complex) -> Tensor | None:
        if not matches(given):
            return None
        a, b, c, addend, *scales = given
        if reads_c and c is not addend:
            c = (a.new_empty(shape, dtype=result) if c is None else c).copy_(addend)
        return call.attempt((a, b, c, None, *scales), alpha, beta)

    return attempt_with_addend


def guard(example: Arrays) -> Callable[[tuple], bool]:
    """Tests arrays for the example's shapes, strides, types and devices."""
    pick = itemgetter(*[at for at, each in enumerate(example) if each is not None])
    matches = calls.guard(*pick(example))
    return lambda given: matches(*pick(given))
