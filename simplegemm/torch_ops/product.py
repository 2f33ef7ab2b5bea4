"""`a @ b.mT + bias` with derivatives: what `linear` and `matmul` come down to.

A plain eager call goes straight to `gemm`. Tracers and function transforms get the op
`simplegemm::gemm`, whose derivatives and batching rule are here.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..frontend import custom_op
from ..frontend.api import gemm

# A batch of matrices that share a B runs well as it is once each has this many rows. Below the
# first, tiles are mostly padding. Below the second, reading a large B again costs more than a copy.
TILE_ROWS, AMPLE_ROWS = 128, 1024

_OP = torch.ops.simplegemm.gemm.default
_library = torch.library.Library("simplegemm", "IMPL")


def product(a: Tensor, b: Tensor, bias: Tensor | None, precision: str | None) -> Tensor:
    if a.ndim > 2 and _is_worth_folding(a, b):
        a = a.contiguous()
    elif b.ndim > 2 and bias is None and _is_worth_swapping(a, b):
        return product(b, a, None, precision).transpose(-1, -2).contiguous()
    if needs_dispatcher(a, b, bias):
        return _call_op(a, b, bias, precision)
    if needs_grad(a, b, bias):
        return _Product.apply(a, b, bias, precision)
    return _multiply(a, b, bias, precision)


def is_one_gemm(a: Tensor, b: Tensor) -> bool:
    """Whether `product` hands these to `gemm` as they are."""
    return not (_is_worth_folding(a, b) or _is_worth_swapping(a, b))


def _is_worth_swapping(a: Tensor, b: Tensor) -> bool:
    return not _is_shared(b) and _has_thin_matrices(b, a)


def _is_shared(matrices: Tensor) -> bool:
    return all(size == 1 for size in matrices.shape[:-2])


def _has_thin_matrices(batched: Tensor, other: Tensor) -> bool:
    enough = min(max(other.shape[-2], TILE_ROWS), AMPLE_ROWS)
    return _is_shared(other) and batched.shape[-2] < enough


def _is_worth_folding(a: Tensor, b: Tensor) -> bool:
    """Whether to copy `a`, so that `gemm` can read all its rows as one matrix."""
    if a.is_contiguous():
        return False
    steps = [(a.shape[axis], a.stride(axis)) for axis in range(a.ndim - 1) if a.shape[axis] != 1]
    pairs = zip(steps, steps[1:], strict=False)
    folds = all(outer == size * inner for (_, outer), (size, inner) in pairs)
    return not folds and _has_thin_matrices(a, b)


def needs_dispatcher(a: Tensor, b: Tensor, bias: Tensor | None) -> bool:
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or forward_ad._current_level >= 0:
        return True
    has_storage = torch._C._has_storage  # A tensor that a transform has wrapped has none.
    is_wrapped = not (has_storage(a) and has_storage(b) and (bias is None or has_storage(bias)))
    return is_wrapped or torch._C._are_functorch_transforms_active()


def needs_grad(a: Tensor, b: Tensor, bias: Tensor | None) -> bool:
    wanted = a.requires_grad or b.requires_grad or (bias is not None and bias.requires_grad)
    return wanted and torch.is_grad_enabled()


def _call_op(a: Tensor, b: Tensor, bias: Tensor | None, precision: str | None) -> Tensor:
    custom_op.load_sharding()
    return _OP(a, b, None, bias, None, None, None, precision)


def _multiply(a: Tensor, b: Tensor, bias: Tensor | None, precision: str | None) -> Tensor:
    """The product alone, with no gradient recorded."""
    if torch._C._len_torch_dispatch_stack():
        from . import modes  # It rests on private names, which must not decide the import.

        if modes.are_watching():
            return modes.show_as_aten(a, b, bias, partial(_launch, precision=precision))
    return _launch(a, b, bias, precision)


def _launch(a: Tensor, b: Tensor, bias: Tensor | None, precision: str | None) -> Tensor:
    if a.is_meta and b.is_meta:
        return _call_op(a, b, bias, precision)
    return gemm(a, b, bias=bias, precision=precision)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, bias: Tensor | None, precision: Any) -> Tensor:
        _save(ctx, a, b, precision)
        return _multiply(a, b, bias, precision)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        a, b = ctx.saved_tensors
        needs_a, needs_b, needs_bias, _ = ctx.needs_input_grad
        of_a, of_b = ctx.layouts
        return (
            _gradient(grad, b, of_a, ctx.precision) if needs_a else None,
            _gradient(grad.transpose(-1, -2), a, of_b, ctx.precision) if needs_b else None,
            grad.sum(tuple(range(grad.ndim - 1))) if needs_bias else None,
            None,
        )


def _save(ctx: Any, a: Tensor, b: Tensor, precision: str | None) -> None:
    needs_a, needs_b, *_ = ctx.needs_input_grad
    ctx.save_for_backward(a if needs_b else None, b if needs_a else None)
    ctx.layouts = (a.shape, is_transposed(a)), (b.shape, is_transposed(b))
    ctx.precision = precision


def is_transposed(matrix: Tensor) -> bool:
    return matrix.stride(-2) == 1 and matrix.stride(-1) != 1


def _gradient(
    grad: Tensor, other: Tensor, layout: tuple[torch.Size, bool], precision: str | None
) -> Tensor:
    """`grad @ other.conj()`, laid out as the operand whose gradient it is."""
    shape, transposed = layout
    other = other.conj().transpose(-1, -2)
    if shape[:-2] != grad.shape[:-2]:
        # The operand was broadcast. The sum over its uses becomes part of the product's own sum.
        axes = range(-grad.ndim, -2)
        shared = [at for at in axes if (-at > len(shape) or shape[at] == 1) and grad.shape[at] != 1]
        grad, other = (_joined_to_last(each, shared) for each in (grad, other))
    if transposed:
        result = product(other, grad, None, precision).transpose(-1, -2)
    else:
        result = product(grad, other, None, precision)
    return result if result.shape == shape else result.view(shape)


def _joined_to_last(matrices: Tensor, axes: list[int]) -> Tensor:
    """Merge batch `axes`, which count from the end, into the last dimension."""
    kept = [axis for axis in range(-matrices.ndim, -1) if axis not in axes]
    length = math.prod([matrices.shape[axis] for axis in (*axes, -1)])
    return matrices.permute(*kept, *axes, -1).reshape(*(matrices.shape[at] for at in kept), length)


class _ProductOfOp(_Product):
    """Records one level of derivatives, as the autograd kernel of a built-in operator does."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, bias: Tensor | None, precision: Any) -> Tensor:
        _save(ctx, a, b, precision)
        # A Function turns both kinds of derivative off, but enclosing transforms still need them.
        is_nested = torch._C._are_functorch_transforms_active()
        with (
            torch.set_grad_enabled(is_nested),
            forward_ad._set_fwd_grad_enabled(is_nested),
            torch._C._AutoDispatchBelowAutograd(),
        ):
            return _call_op(a, b, bias, precision)


def _plain_terms(others: tuple) -> tuple[Tensor | None, str | None] | None:
    """The op's bias and precision, or None if it was given anything else."""
    options = dict(zip(custom_op.NAMES, others, strict=False))
    terms = options.pop("bias", None), options.pop("precision", None)
    return terms if all(value is None or value is False for value in options.values()) else None


def _autograd_kernel(a: Tensor, b: Tensor, *others: Any) -> Tensor:
    terms = _plain_terms(others)
    if terms is not None and needs_grad(a, b, terms[0]):
        # The operands are saved with their tangents, which a Hessian's backward pass reads.
        with (
            torch._functorch.utils.enable_single_level_autograd_function(),
            forward_ad._set_fwd_grad_enabled(False),
        ):
            result = super(torch.autograd.Function, _ProductOfOp).apply(a, b, *terms)
    else:
        with torch._C._AutoDispatchBelowAutograd():
            result = _OP(a, b, *others)
    if terms is None or forward_ad._current_level < 0:
        return result
    return _with_tangent(result, a, b, *terms)


def _with_tangent(
    result: Tensor, a: Tensor, b: Tensor, bias: Tensor | None, precision: str | None
) -> Tensor:
    """Forward mode, by the product rule."""
    (a, of_a), (b, of_b) = forward_ad.unpack_dual(a), forward_ad.unpack_dual(b)
    of_bias = None if bias is None else forward_ad.unpack_dual(bias).tangent
    parts = [] if of_a is None else [product(of_a, b, None, precision)]
    parts += [] if of_b is None else [product(a, of_b, None, precision)]
    parts += [] if of_bias is None else [of_bias.to(result.dtype).expand_as(result).contiguous()]
    return forward_ad.make_dual(result, sum(parts[1:], parts[0])) if parts else result


def _batching_rule(info: Any, axes: tuple, *arguments: Any) -> tuple[Tensor, int]:
    pairs = list(zip(arguments, axes, strict=False))
    if (terms := _plain_terms(arguments[2:])) is None:
        calls = [
            [each if axis is None else each.select(axis, index) for each, axis in pairs]
            for index in range(info.batch_size)
        ]
        return torch.stack([_OP(*call) for call in calls]), 0
    rank = max(each.ndim - (axis is not None) for each, axis in pairs[:2])

    def batch_first(tensor: Tensor, axis: int | None) -> Tensor:
        if axis is None:
            return tensor
        return tensor.movedim(axis, 0)[(slice(None), *[None] * (rank + 1 - tensor.ndim))]

    a, b = (batch_first(*pair) for pair in pairs[:2])
    bias, precision = terms
    if bias is None or axes[3] is None:
        return product(a, b, bias, precision), 0
    result = product(a, b, None, precision)  # One bias serves all of `gemm`'s batch.
    return (result + batch_first(bias, axes[3])).to(result.dtype), 0


_library.impl("gemm", _autograd_kernel, "Autograd")
torch.library.register_vmap(_OP, _batching_rule, lib=_library)
