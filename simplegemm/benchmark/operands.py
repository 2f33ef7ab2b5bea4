"""The tensors of one measured call."""

from typing import NamedTuple

from torch import Tensor


class Operands(NamedTuple):
    a: Tensor
    b: Tensor
    c: Tensor
    bias: Tensor | None = None
    scale_a: Tensor | None = None
    scale_b: Tensor | None = None

    def clone(self) -> "Operands":
        return Operands._make(None if tensor is None else tensor.clone() for tensor in self)
