"""Checks a result against float64, with a bound derived from the types and K."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.dtypes import BY_TORCH, DType
from ..frontend.reference import ACTIVATIONS
from .bounds import sum_error

BLOCK_ELEMENTS = 2**25  # of float64 at a time, so that the check fits wherever the problem does
OPERAND_BLOCKS, RESULT_BLOCKS = 6, 18  # that the check holds at once
STEEPEST_ACTIVATION = 1.13  # GELU's largest slope
EPILOGUE_ROUNDINGS = 16


class WrongResultError(AssertionError):
    pass


class Error(NamedTuple):
    relative: float  # the norm of the error over the norm of the exact result
    of_bound: float  # the worst element's error over its bound; a pass is 1 or less


def poison(c: Tensor) -> Tensor:
    """Fill C so that an element that was never written cannot pass."""
    return c.fill_(-(2**31) if c.dtype == torch.int32 else math.nan)


def peak_bytes(dtype: DType, operand_block: int, result_block: int | None = None) -> int:
    """The most memory that `check` takes, if its blocks have so many elements."""
    elements = OPERAND_BLOCKS * operand_block + RESULT_BLOCKS * (result_block or operand_block)
    return elements * (16 if dtype.is_complex else 8)


@torch.no_grad()
def check(
    c: Tensor,
    a: Tensor,
    b: Tensor,
    *,
    alpha: complex = 1.0,
    beta: complex = 0.0,
    old_c: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    precision: str | None = None,
    block_elements: int | None = None,
    dtype: DType | None = None,
    then: Callable[[Tensor, Tensor, slice, slice], tuple[Tensor, Tensor]] | None = None,
) -> Error:
    """Raise WrongResultError unless every element of C is within its bound.

    The bound is the error of the sum, that of the epilogue, and one rounding to C's type.
    `dtype` is the type that was multiplied, if A and B are wider copies. `then` carries a block's
    exact values and their bounds through what follows the activation.
    """
    dtype, output = dtype or BY_TORCH[a.dtype], BY_TORCH[c.dtype]
    wide = torch.complex128 if dtype.is_complex else torch.float64
    k = a.shape[-1] if alpha else 0
    if not k:  # with no product, the scales are not read
        scale_a = scale_b = None
    error_squares = exact_squares = worst = 0.0
    budget = max(1, (block_elements or BLOCK_ELEMENTS) // max(1, math.prod(c.shape[:-2])))
    depth = max(1, min(k, budget))
    for rows, columns in blocks(c, depth, budget):
        factors = (a[..., :k], b[..., :k], scale_a, scale_b)
        exact, bound = bounded_product(*factors, rows, columns, dtype, precision, alpha, depth)
        magnitude = exact.abs()
        terms = [] if bias is None else [bias[columns].to(wide)]
        if beta and old_c is not None:
            terms.append(beta * old_c[..., rows, columns].to(wide))
        for term in terms:
            exact, magnitude = exact + term, magnitude + term.abs()
        bound += EPILOGUE_ROUNDINGS * output.sum_type.rounding * magnitude
        if activation:
            exact, bound = ACTIVATIONS[activation](exact), STEEPEST_ACTIVATION * bound
        if then:
            exact, bound = then(exact, bound, rows, columns)
        got = c[..., rows, columns].to(wide)
        if c.is_floating_point():  # an overflow is right where the exact result is too large
            largest = torch.finfo(c.dtype).max
            got, exact = got.clamp(-largest, largest), exact.clamp(-largest, largest)
        if output.rounding:  # among the subnormals, the step stops shrinking
            bound += output.rounding * (exact.abs() + bound + torch.finfo(c.dtype).tiny)
        else:
            bound += 0.5
        error = (got - exact).abs()
        ratios = (error / bound).where(error != 0, 0).nan_to_num(nan=math.inf)
        worst = max(worst, ratios.max().item())
        if worst > 1:
            wrong = (ratios > 1).nonzero()
            *batch, row, column = at = tuple(map(int, wrong[0]))
            raise WrongResultError(
                f"C{[*batch, rows.start + row, columns.start + column]} is {got[at].item():.9g} "
                f"but should be {exact[at].item():.9g} within {bound[at].item():.3g} "
                f"({len(wrong):,} of {got.numel():,} elements near it are wrong)"
            )
        error_squares += error.square().sum().item()
        exact_squares += exact.abs().square().sum().item()
    return Error(math.sqrt(error_squares / exact_squares) if exact_squares else 0.0, worst)


def bounded_product(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor | None,
    scale_b: Tensor | None,
    rows: slice,
    columns: slice,
    dtype: DType,
    precision: str | None,
    alpha: complex = 1.0,
    depth: int = BLOCK_ELEMENTS,
) -> tuple[Tensor, Tensor]:
    """A block of the scaled product in float64, and how far a kernel's sums may be from it."""
    wide = torch.complex128 if dtype.is_complex else torch.float64
    sums, squares = _sums(a[..., rows, :], b[..., columns, :], depth, wide)
    factor = _of_rows(scale_a, rows, a) * _of_rows(scale_b, columns, b).mT * alpha
    exact, norm = factor * sums, abs(factor) * squares.sqrt()
    return exact, sum_error(dtype, precision, a.shape[-1], exact.abs(), norm)


def _sums(a: Tensor, b: Tensor, depth: int, wide: torch.dtype) -> tuple[Tensor, Tensor]:
    """Of the terms, and of their squares. K is taken `depth` terms at a time."""
    sums = squares = torch.zeros((), dtype=torch.float64, device=a.device)
    for a_part, b_part in zip(a.split(depth, -1), b.split(depth, -1), strict=True):
        a_part, b_part = a_part.to(wide), b_part.to(wide).mT
        sums = sums + a_part @ b_part
        squares = squares + a_part.abs().square() @ b_part.abs().square()
    return sums, squares


def _of_rows(scale: Tensor | None, rows: slice, operand: Tensor) -> Tensor:
    """The scales of these rows, as a column."""
    if scale is None:
        return torch.ones(1, 1, dtype=torch.float64, device=operand.device)
    if scale.numel() == 1:
        return scale.reshape(1, 1).double()
    return scale.expand(*scale.shape[:-2], operand.shape[-2], 1)[..., rows, :].double()


def blocks(c: Tensor, k: int, budget: int) -> list[tuple[slice, slice]]:
    """Rows and columns that take at most `budget` elements of each matrix of A, B and C."""
    if c.numel() == 0:
        return []
    m, n = c.shape[-2:]
    height = max(1, min(m, budget // k, max(math.isqrt(budget), budget // n)))
    width = max(1, budget // max(k, height))
    return [
        (slice(top, top + height), slice(left, left + width))
        for top in range(0, m, height)
        for left in range(0, n, width)
    ]
