"""Each slot of each token becomes a row, and an expert's rows lie together.

A plain call on an NVIDIA GPU takes one launch for each step. Any other takes PyTorch's operations.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core import private_torch
from ...core.device import describe
from ...core.dtypes import BY_TORCH
from ...core.operand import VECTOR_BYTES
from ...frontend.calls import launch_pass
from ...frontend.storage import check_storage
from ...nvidia import slots
from ..product import needs_dispatcher

SUMMED_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
MAX_SLOTS = 32  # of a token: the kernels unroll them
MAX_ITEMS = 2**30  # slots or vectors, which the kernels count in 32 bits


class Sorting(NamedTuple):
    experts: Tensor  # of each row
    order: Tensor  # each row's place among all the slots
    ends: Tensor  # of each expert's rows
    tokens: Tensor  # of each row
    rows: Tensor  # of each token, by slot


def sort_by_expert(chosen: Tensor, count: int) -> Sorting:
    """An idle slot names an expert past the last, with a weight of 0. It gets the last one."""
    if runs_own_kernel(chosen, chosen) and chosen.numel() < MAX_ITEMS:
        experts, order, tokens, rows = chosen.new_empty((4, chosen.numel()), dtype=torch.int64)
        ends = chosen.new_empty(count, dtype=torch.int32)
        sorting = Sorting(experts, order, ends, tokens, rows.view(chosen.shape))
        launch_pass(slots.sort, (*chosen.shape, count), chosen.long().contiguous(), *sorting)
        return sorting
    experts, order = chosen.flatten().clamp(0, count - 1).sort(stable=True)
    numbers = torch.arange(max(count, order.shape[0]), device=chosen.device)
    ends = torch.searchsorted(experts, numbers[:count], right=True, out_int32=True)
    rows = torch.empty_like(order).scatter_(0, order, numbers).view(chosen.shape)
    return Sorting(experts, order, ends, order // chosen.shape[1], rows)


def spread(x: Tensor, tokens: Tensor, rows: Tensor) -> Tensor:
    """Copies each token to its rows."""
    if torch.is_grad_enabled() and x.requires_grad:
        return _Move.apply(spread, x, tokens, rows)
    if not (vectors := _vectors_per_row(x, rows, rows.shape[0])):
        return x.index_select(0, tokens)
    y = x.new_empty((rows.numel(), x.shape[1]))
    launch_pass(slots.move, (*rows.shape, vectors, None), x, y, rows)
    return y


def collect(y: Tensor, tokens: Tensor, rows: Tensor) -> Tensor:
    """Adds each token's rows."""
    if torch.is_grad_enabled() and y.requires_grad:
        return _Move.apply(collect, y, tokens, rows)
    if not (vectors := _vectors_per_row(y, rows, rows.numel())):
        return y.index_select(0, rows.flatten()).unflatten(0, rows.shape).sum(1, dtype=y.dtype)
    x = y.new_empty((rows.shape[0], y.shape[1]))
    launch_pass(slots.move, (*rows.shape, vectors, BY_TORCH[y.dtype]), x, y, rows)
    return x


def runs_own_kernel(x: Tensor, rows: Tensor) -> bool:
    if needs_dispatcher(x, rows, None) or private_torch.count_dispatch_modes():
        return False
    is_plain = type(x) is type(rows) is Tensor and x.device == rows.device and not x.is_neg()
    if not (is_plain and x.is_cuda and x.ndim == 2 and x.numel()) or torch.version.hip:
        return False
    check_storage("the experts' input", x)
    return describe(x.get_device()).capability >= (8, 0)


def _vectors_per_row(x: Tensor, rows: Tensor, height: int) -> int:
    """Or 0, if our kernels cannot move this matrix."""
    if not runs_own_kernel(x, rows) or x.dtype not in SUMMED_TYPES or len(x) != height:
        return 0
    size = x.shape[1] * x.element_size()
    is_dense = x.is_contiguous() and not (size | x.data_ptr()) % VECTOR_BYTES
    fits = 0 < rows.numel() < MAX_ITEMS and len(rows) * size < MAX_ITEMS * VECTOR_BYTES
    return size // VECTOR_BYTES if is_dense and fits and rows.shape[1] <= MAX_SLOTS else 0


class _Move(torch.autograd.Function):
    """Each is the other's derivative. Autograd's own would add rows by atomics, in 16 bits."""

    @staticmethod
    def forward(ctx: Any, move: Callable, x: Tensor, tokens: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(tokens, rows)
        ctx.back = collect if move is spread else spread
        return move(x, tokens, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None, None]:
        return None, ctx.back(grad, *ctx.saved_tensors), None, None
