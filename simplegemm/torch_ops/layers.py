"""Switches a model's layers over to our kernels."""

import sys
from types import MethodType
from typing import Any, TypeVar

from torch import Tensor, nn

from .autograd import check_precision, linear
from .switched import Switched

Model = TypeVar("Model", bound=nn.Module)


class Linear(Switched, nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias, precision=self.precision)


def switch_layers(model: Model, *, precision: str | None = None) -> Model:
    """Make the `nn.Linear` and transformers `Conv1D` layers of `model` call `linear`. Returns it.

    Only their class changes, to a subclass, so parameters, hooks and the `state_dict` stay as they
    were. A layer that is already of another subclass is left alone. `precision` is `linear`'s.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; pass a torch.nn.Module")
    check_precision(precision)
    replacements: dict[type, type] = {nn.Linear: Linear}
    if "transformers.pytorch_utils" in sys.modules:
        from .conv1d import Conv1D, pytorch_utils

        replacements[pytorch_utils.Conv1D] = Conv1D
    for layer in model.modules():
        if type(layer) in replacements:
            _switch(layer, replacements[type(layer)])
        if isinstance(layer, Switched):
            layer.precision = precision
    return model


def _switch(layer: nn.Module, replacement: Any) -> None:
    stock_forward = MethodType(type(layer).forward, layer)
    layer.__class__ = replacement
    # A wrapper, such as accelerate's, keeps the method that it found in an attribute of the layer.
    for name, value in vars(layer).items():
        if isinstance(value, MethodType) and value == stock_forward:
            vars(layer)[name] = MethodType(replacement.forward, layer)
