"""The operator above the routed ones in which PyTorch makes a row depend on its batch."""

import torch
from torch import Tensor

aten = torch.ops.aten


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """PyTorch fuses the bias only for a contiguous input, and else rounds twice.

    The last token of one sequence is contiguous, but the last tokens of two are not.
    """
    if bias is not None and weight.ndim == 2 and (x.ndim == 1 or x.ndim > 2):
        rows = linear(x[None].flatten(0, -2), weight, bias)
        return aten._unsafe_view(rows, (*x.shape[:-1], weight.shape[0]))
    return aten.linear.default._op_dk(torch.DispatchKey.CompositeImplicitAutograd, x, weight, bias)
