"""A mixture of experts: sort the tokens by expert, run one gated MLP, and add each token's rows."""

import torch
from torch import Tensor

from ...frontend.api import gemm
from .gated import Inputs, gated_mlp
from .gathering import gathered_hidden
from .slots import collect, sort_by_expert, spread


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
    given = (x, gate_and_up, down, row_weights)
    if not (torch.is_grad_enabled() and any(each.requires_grad for each in given)):
        hidden = gathered_hidden(x, tokens, gate_and_up, ends, row_weights, activation)
        if hidden is not None:
            return collect(gemm(hidden, down, groups=ends), tokens, rows)
    # The weights' gradient needs the sorted copy.
    inputs = Inputs(spread(x, tokens, rows), down, gate_and_up, ends=ends, row_weights=row_weights)
    return collect(gated_mlp(inputs, activation, precision), tokens, rows)
