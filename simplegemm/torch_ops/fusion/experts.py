"""A mixture of experts: sort the tokens by expert, run one gated MLP, and add each token's rows."""

from torch import Tensor

from .gated import Inputs, gated_mlp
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
    inputs = Inputs(spread(x, tokens, rows), down, gate_and_up, ends=ends, row_weights=row_weights)
    return collect(gated_mlp(inputs, activation, precision), tokens, rows)
