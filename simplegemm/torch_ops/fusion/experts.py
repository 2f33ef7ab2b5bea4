"""A mixture of experts: sort the tokens by expert, run one gated MLP, and add each token's rows."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .gated import Inputs, gated_mlp


class Sorting(NamedTuple):
    """Each slot of each token becomes a row, and an expert's rows lie together."""

    experts: Tensor  # of each row
    order: Tensor  # each row's place among all the slots
    ends: Tensor  # of each expert's rows
    tokens: Tensor  # of each row
    rows: Tensor  # of each token, by slot


def mixture(
    x: Tensor,
    chosen: Tensor,
    routing_weights: Tensor,
    gate_and_up: Tensor,
    down: Tensor,
    activation: str,
    precision: str | None,
) -> Tensor:
    """`chosen` and `routing_weights` are tokens x slots. Nothing is read back to the host."""
    _, order, ends, tokens, rows = sort_by_expert(chosen, down.shape[0])
    row_weights = routing_weights.flatten().index_select(0, order)[:, None]
    inputs = Inputs(spread(x, tokens, rows), down, gate_and_up, ends=ends, row_weights=row_weights)
    return collect(gated_mlp(inputs, activation, precision), tokens, rows)


def sort_by_expert(chosen: Tensor, count: int) -> Sorting:
    # An idle slot names an expert past the last, with a weight of 0. Its row must still be written.
    experts, order = chosen.flatten().clamp(max=count - 1).sort(stable=True)
    numbers = torch.arange(max(count, order.shape[0]), device=chosen.device)
    ends = torch.searchsorted(experts, numbers[:count], right=True, out_int32=True)
    rows = torch.empty_like(order).scatter_(0, order, numbers).view(chosen.shape)
    return Sorting(experts, order, ends, order // chosen.shape[1], rows)


def spread(x: Tensor, tokens: Tensor, rows: Tensor) -> Tensor:
    if torch.is_grad_enabled() and x.requires_grad:
        return _Spread.apply(x, tokens, rows)
    return x.index_select(0, tokens)


def collect(y: Tensor, tokens: Tensor, rows: Tensor) -> Tensor:
    if torch.is_grad_enabled() and y.requires_grad:
        return _Collect.apply(y, tokens, rows)
    return y.index_select(0, rows.flatten()).unflatten(0, rows.shape).sum(1, dtype=y.dtype)


# Each of these is the other's derivative. Autograd's own would add rows by atomics, in 16 bits.
class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, tokens: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(tokens, rows)
        return spread(x, tokens, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return collect(grad, *ctx.saved_tensors), None, None


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, tokens: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(tokens, rows)
        return collect(y, tokens, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return spread(grad, *ctx.saved_tensors), None, None
