"""`matmul` and `linear`: PyTorch's conventions, with both passes on our kernels."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..frontend.api import gemm


def matmul(A: Tensor, B: Tensor) -> Tensor:
    """`A @ B`, as `torch.matmul`: B is K x N, batches broadcast, and either may be a vector."""
    _check_operands(A=A, B=B)
    if A.shape[-1] != B.shape[-2 if B.ndim > 1 else 0]:
        raise ValueError(
            f"A has shape {tuple(A.shape)} and B has shape {tuple(B.shape)}; "
            "matmul takes A as M x K and B as K x N"
        )
    return _with_vectors(A, B.mT if B.ndim > 1 else B, None)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, as `torch.nn.functional.linear`: the weight is N x K."""
    _check_operands(x=x, weight=weight)
    if weight.ndim > 2 or x.shape[-1] != weight.shape[-1]:
        raise ValueError(
            f"x has shape {tuple(x.shape)} and weight has shape {tuple(weight.shape)}; "
            "linear takes x as ... x K and weight as N x K"
        )
    if bias is not None:
        if not isinstance(bias, Tensor):
            raise TypeError(f"bias is a {type(bias).__name__}; pass a torch tensor or None")
        if bias.numel() == 1:
            bias = bias.reshape(1).expand(weight.shape[0] if weight.ndim > 1 else 1)
    return _with_vectors(x, weight, bias)


def _check_operands(**operands: Any) -> None:
    for name, operand in operands.items():
        if not isinstance(operand, Tensor):
            kind = type(operand).__name__
            raise TypeError(f"{name} is a {kind}; pass a torch tensor, or call gemm")
        if operand.ndim == 0:
            raise ValueError(f"{name} has no dimensions; pass a vector or a matrix")


def _with_vectors(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    if b.ndim == 1:
        return _with_vectors(a, b[None], bias).squeeze(-1)
    if a.ndim == 1:
        return _with_vectors(a[None], b, bias).squeeze(-2)
    place = a.device.type
    if not a.is_meta and torch.is_autocast_enabled(place):
        dtype = torch.get_autocast_dtype(place)
        a, b = _autocast(a, dtype), _autocast(b, dtype)  # the epilogue reads an fp32 bias as it is
    return _product(a, b, bias)


def _autocast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    is_eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(dtype) if is_eligible else tensor


def _product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """`a @ b.mT + bias`."""
    needs_grad = a.requires_grad or b.requires_grad or (bias is not None and bias.requires_grad)
    may_have_tangents = forward_ad._current_level >= 0  # the Function refuses them; gemm drops them
    if (needs_grad and torch.is_grad_enabled()) or may_have_tangents:
        # torch.compile refuses one tensor as two inputs of a Function.
        return _Product.apply(a, b.view_as(b) if a is b else b, bias)
    return gemm(a, b, bias=bias)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
        needs_a, needs_b, _ = ctx.needs_input_grad
        ctx.save_for_backward(a if needs_b else None, b if needs_a else None)
        ctx.shapes = a.shape, b.shape
        ctx.transposed = _is_transposed(a), _is_transposed(b)
        return gemm(a, b, bias=bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        a, b = ctx.saved_tensors
        needs_a, needs_b, needs_bias = ctx.needs_input_grad
        return (
            _gradient(grad, b, ctx.shapes[0], ctx.transposed[0]) if needs_a else None,
            _gradient(grad.mT, a, ctx.shapes[1], ctx.transposed[1]) if needs_b else None,
            grad.sum(tuple(range(grad.ndim - 1))) if needs_bias else None,
        )


def _is_transposed(matrix: Tensor) -> bool:
    return matrix.stride(-2) == 1 and matrix.stride(-1) != 1


def _gradient(grad: Tensor, other: Tensor, shape: torch.Size, transposed: bool) -> Tensor:
    """`grad @ other.conj()`, for an operand of `shape`, laid out as that operand is."""
    if len(shape) == 2 and grad.ndim > 2:  # one matrix served the batch: sum over it as part of K
        grad, other = grad.mT.flatten(0, -2).mT, other.flatten(0, -2)
    other = other.conj().mT
    product = _product(other, grad).mT if transposed else _product(grad, other)
    return product.sum_to_size(shape)
