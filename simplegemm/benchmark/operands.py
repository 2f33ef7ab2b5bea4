"""The tensors of one measured call."""

from typing import NamedTuple

from torch import Tensor

from ..core.roles import ROLES


class Operands(NamedTuple):
    a: Tensor
    b: Tensor
    c: Tensor
    bias: Tensor | None = None
    scale_a: Tensor | None = None
    scale_b: Tensor | None = None

    def clone(self) -> "Operands":
        return Operands._make(None if tensor is None else tensor.clone() for tensor in self)

    def by_buffer(self) -> dict[str, Tensor | None]:
        return dict(zip(ROLES, self, strict=True))
