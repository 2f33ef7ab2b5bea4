"""Stands in for PyTorch's `_grouped_mm`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...core.device import describe
from ...core.operand import VECTOR_BYTES
from ...frontend.api import gemm, plan
from ...frontend.calls import MAX_REMEMBERED_SHAPES
from ..grouped import as_gemm, check_groups, new_result
from . import policy
from .ledger import LEDGER, Tally
from .operators import HALVES, Terms, require
from .router import FP32_TYPES, NOTHING_TO_MULTIPLY, Router, fp32_setting, refuse, tally_left

NAME = "_grouped_mm"


def kernel_for(router: Router, stock: Callable) -> Callable[..., Tensor]:
    remembered = router.remembered.setdefault(NAME, {})

    def kernel(
        a: Tensor, b: Tensor, ends: Any = None, bias: Any = None, out_dtype: Any = None
    ) -> Tensor:
        setting = a.dtype in FP32_TYPES and fp32_setting()
        key = (_facts(a), _facts(b), _facts(ends), bias is None, out_dtype, setting)
        if (route := remembered.get(key)) is None:
            if len(remembered) >= MAX_REMEMBERED_SHAPES:
                remembered.clear()
            route = remembered[key] = _route(router, a, b, ends, bias, out_dtype)
        options, tally = route
        if tally.reason is None:
            with torch.no_grad():
                gemm(*as_gemm(a, b, result := new_result(a, b, ends)), groups=ends, **options)
        else:
            if router.batch_invariant:
                refuse(stock, (a, b, ends, bias, out_dtype), {}, tally)
            result = stock(a, b, ends, bias, out_dtype)
        tally.calls += 1
        return result

    return kernel


def _facts(tensor: Tensor | None) -> tuple | None:
    if tensor is None:
        return None
    is_aligned = not tensor.data_ptr() % VECTOR_BYTES
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, is_aligned


def _route(
    router: Router, a: Tensor, b: Tensor, ends: Any, bias: Any, out_dtype: Any
) -> tuple[dict, Tally]:
    """`gemm`'s options, and the tally, which has a reason if the call stays with PyTorch."""
    try:
        _check(a, b, ends, bias, out_dtype)
        precision = router.precision_for(a.dtype, Terms())
        options: dict = {"precision": precision, "batch_invariant": router.batch_invariant}
        problem = plan(*as_gemm(a, b, new_result(a, b, ends)), groups=ends, **options).problem
    except (TypeError, ValueError) as error:
        return {}, tally_left(NAME, (a, b), error)
    reason = None if router.batch_invariant else policy.why_not(problem, describe(a.get_device()))
    return options, LEDGER.tally(NAME, str(problem), reason)


def _check(a: Tensor, b: Tensor, ends: Any, bias: Any, out_dtype: Any) -> None:
    """PyTorch's own rules. It raises its own error for a call that breaks one."""
    check_groups(a, b, ends)
    is_offered = a.dtype == b.dtype and a.dtype in (*HALVES, torch.float32)
    require(is_offered, f"the operands are {a.dtype} and {b.dtype}")
    require(bias is None and out_dtype in (None, a.dtype), "it has a bias or an out_dtype")
    require(a.numel() and b.numel(), NOTHING_TO_MULTIPLY)
    require(_has_aligned_lines(a) and _has_aligned_lines(b), "PyTorch refuses this layout")


def _has_aligned_lines(matrix: Tensor) -> bool:
    for along, across in ((-2, -1), (-1, -2)):
        if matrix.stride(along) == 1 and matrix.stride(across) >= matrix.shape[along]:
            step = matrix.stride(across) * matrix.element_size()
            return not (step | matrix.data_ptr()) % VECTOR_BYTES
    return False
