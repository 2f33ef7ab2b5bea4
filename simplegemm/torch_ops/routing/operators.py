"""PyTorch's product operators: the arguments of each, and the calls that it accepts.

A call that breaks a rule here goes to PyTorch's kernel, which raises its own error.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core import dtypes
from ...frontend.operands import broadcasts_to, check_scalar

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32, torch.float64, torch.complex64, torch.complex128)
FP8 = tuple(each.torch for each in dtypes.FP8)
E4M3 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)


class Arrays(NamedTuple):
    """In the places of `gemm`'s arrays, but as PyTorch passes them: `b` is K x N."""

    a: Tensor
    b: Tensor
    out: Tensor | None
    addend: Tensor | None
    scale_a: Tensor | None
    scale_b: Tensor | None


class Terms(NamedTuple):
    """What decides the route of a call, besides its arrays' shapes, strides and types."""

    out_dtype: torch.dtype | None = None
    has_out: bool = False
    reads_product: bool = True
    addend: str | None = None  # "ignored", "added", "scaled" or "in place"
    activation: str | None = None
    is_complex: bool = False  # alpha or beta has an imaginary part
    fast_accumulation: bool = False
    scales_result: bool = False


# Each reader takes an operator's arguments, and gives arrays, alpha, beta and terms. It runs on
# every call, so it builds plain tuples, which take a fifth of the time of named ones.
Reading = tuple[tuple, complex, complex, tuple]


def read_product(a: Tensor, b: Tensor, out_dtype: Any = None, *, out: Any = None) -> Reading:
    return (a, b, out, None, None, None), 1.0, 0.0, (out_dtype, out is not None)


def read_sum(
    addend: Tensor,
    a: Tensor,
    b: Tensor,
    out_dtype: Any = None,
    *,
    beta: complex = 1.0,
    alpha: complex = 1.0,
    out: Any = None,
    activation: str | None = None,
) -> Reading:
    if type(alpha) is not float or type(beta) is not float:
        alpha, beta = check_scalar("alpha", alpha), check_scalar("beta", beta)
    if beta == 0:
        use = "ignored"
    elif addend is out:
        use = "in place"
    else:
        use = "added" if beta == 1 else "scaled"
    is_complex = type(alpha) is complex or type(beta) is complex
    terms = (out_dtype, out is not None, alpha != 0, use, activation, is_complex)
    return (a, b, out, addend, None, None), alpha, beta, terms


def read_in_place(addend: Tensor, a: Tensor, b: Tensor, **coefficients: Any) -> Reading:
    return read_sum(addend, a, b, out=addend, **coefficients)


def read_activated(*matrices: Tensor, use_gelu: bool = False, **others: Any) -> Reading:
    # On a GPU, PyTorch's fused GELU is the tanh approximation.
    return read_sum(*matrices, activation="gelu_tanh" if use_gelu else "relu", **others)


def read_scaled(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: Any = None,
    use_fast_accum: bool = False,
    *,
    out: Any = None,
) -> Reading:
    addend = (None, None, False) if bias is None else ("added", None, False)
    terms = (out_dtype, out is not None, True, *addend, use_fast_accum, scale_result is not None)
    return (a, b, out, bias, scale_a, scale_b), 1.0, 0.0, terms


def result_shape(arrays: Arrays) -> tuple[int, ...]:
    return (*arrays.a.shape[:-1], arrays.b.shape[-1])


def require(condition: Any, reason: str) -> None:
    if not condition:
        raise ValueError(reason)


def _check_matrices(rank: int, arrays: Arrays) -> None:
    a, b, out, *_ = arrays
    agree = a.ndim == b.ndim == rank and (*a.shape[:-2], a.shape[-1]) == b.shape[:-1]
    require(agree, "the shapes do not multiply")
    given = [each for each in arrays if each is not None]
    require(all(each.device == a.device for each in given), "the operands' devices differ")
    require(not any(any(getattr(each, "names", ())) for each in given), "a dimension has a name")
    require(out is None or not out.is_conj(), "the output is a conjugated view")


def _floating_result(rank: int, arrays: Arrays, terms: Terms) -> torch.dtype:
    _check_matrices(rank, arrays)
    a, b, out, addend, *_ = arrays
    require(a.dtype == b.dtype and a.dtype in FLOATS, f"the operands are {a.dtype} and {b.dtype}")
    result = terms.out_dtype or a.dtype
    widens = a.dtype in HALVES and result == torch.float32
    require(result == a.dtype or widens, f"out_dtype is {result}")
    if addend is not None:
        shape = result_shape(arrays)
        require(addend.dtype in (a.dtype, result), f"the addend is {addend.dtype}")
        expands = broadcasts_to(addend.shape, shape)
        # With an out_dtype, some releases of PyTorch broadcast the addend and some refuse to.
        must_match = addend is out or terms.out_dtype is not None
        require(addend.shape == shape or expands and not must_match, "the addend's shape differs")
    return result


def _integer_result(arrays: Arrays, terms: Terms) -> torch.dtype:
    _check_matrices(2, arrays)
    a, b, out, *_ = arrays
    require(a.dtype == b.dtype == torch.int8, f"the operands are {a.dtype} and {b.dtype}")
    require(len(a) > 16 and not any(size % 8 for size in b.shape), "cuBLAS refuses these sizes")
    require(out is None or out.is_contiguous(), "the output is not contiguous")
    require(out is None or out.shape == result_shape(arrays), "the output's shape differs")
    return torch.int32


def _scaled_result(arrays: Arrays, terms: Terms) -> torch.dtype:
    _check_matrices(2, arrays)
    a, b, out, bias, scale_a, scale_b = arrays
    assert scale_a is not None and scale_b is not None
    is_fp8 = a.dtype in FP8 and b.dtype in FP8 and (a.dtype in E4M3 or b.dtype in E4M3)
    require(is_fp8, f"the operands are {a.dtype} and {b.dtype}")
    require(not any(size % 16 for size in b.shape), "cuBLAS refuses these sizes")
    require(a.stride(1) == b.stride(0) == 1, "cuBLAS refuses this layout")
    result = terms.out_dtype or (a if out is None else out).dtype
    require(result in (*HALVES, torch.float32), f"the result is {result}")
    require(not terms.scales_result, "the result has a scale")
    if scale_a.numel() != 1 or scale_b.numel() != 1:
        shapes = (scale_a.shape, scale_b.shape) == ((len(a), 1), (1, b.shape[1]))
        by_row = shapes and scale_a.is_contiguous() and scale_b.is_contiguous()
        require(by_row, "the scales are neither one for each matrix nor one for each row")
    if bias is not None:
        is_plain = bias.shape == b.shape[1:] and bias.dtype == result and result in HALVES
        require(is_plain, "the bias is not a 16-bit vector of the result's type")
    return result


class Operator(NamedTuple):
    read: Callable[..., Reading]
    # Gives the result's type. Raises ValueError for a call that should stay with PyTorch.
    check: Callable[[Arrays, Terms], torch.dtype]


def _forms(name: str, *overloads: str) -> list[str]:
    return [name, *(f"{name}.{overload}" for overload in ("out", *overloads))]


_MATRICES, _BATCHES = partial(_floating_result, 2), partial(_floating_result, 3)
_WIDENING = ("dtype", "dtype_out")
OPERATORS = {
    **dict.fromkeys(_forms("mm", *_WIDENING), Operator(read_product, _MATRICES)),
    **dict.fromkeys(_forms("bmm", *_WIDENING), Operator(read_product, _BATCHES)),
    **dict.fromkeys(_forms("addmm", *_WIDENING), Operator(read_sum, _MATRICES)),
    **dict.fromkeys(_forms("baddbmm", *_WIDENING), Operator(read_sum, _BATCHES)),
    "addmm_": Operator(read_in_place, _MATRICES),
    "baddbmm_": Operator(read_in_place, _BATCHES),
    **dict.fromkeys(_forms("_addmm_activation"), Operator(read_activated, _MATRICES)),
    **dict.fromkeys(_forms("_int_mm"), Operator(read_product, _integer_result)),
    **dict.fromkeys(_forms("_scaled_mm"), Operator(read_scaled, _scaled_result)),
}
