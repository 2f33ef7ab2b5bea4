"""What every switched layer has, and the switched `nn.Linear`."""

from types import MethodType
from typing import Any

from torch import Tensor, nn

from .autograd import linear

# `enable` sets this. Switched layers then call PyTorch's operators, whose routes keep its promise.
batch_invariant = False


class Switched:
    precision: str | None = None

    def __repr__(self) -> str:
        stock = f"simplegemm.{super().__repr__()}"
        return f"{stock[:-1]}, precision={self.precision!r})" if self.precision else stock


class Linear(Switched, nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if batch_invariant:
            return super().forward(input)
        return linear(input, self.weight, self.bias, precision=self.precision)


def change_class(layer: nn.Module, replacement: Any) -> None:
    stock_forward = MethodType(type(layer).forward, layer)
    layer.__class__ = replacement
    # A wrapper, such as accelerate's, keeps the method that it found in an attribute of the layer.
    for name, value in vars(layer).items():
        if isinstance(value, MethodType) and value == stock_forward:
            vars(layer)[name] = MethodType(replacement.forward, layer)
