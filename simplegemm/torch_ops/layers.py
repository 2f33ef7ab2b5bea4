"""Switches a model's layers over to our kernels."""

import sys
from typing import TypeVar

from torch import nn

from .autograd import check_precision
from .fusion.finding import fuse_gates
from .quantized.converting import Recipe, quantize_layers
from .switched import Linear, Switched, change_class

Model = TypeVar("Model", bound=nn.Module)


def switch_layers(
    model: Model,
    *,
    fuse: bool = False,
    quantize: str | Recipe | None = None,
    precision: str | None = None,
) -> Model:
    """Make the `nn.Linear` and transformers `Conv1D` layers of `model` call `linear`. Returns it.

    Only their class changes, to a subclass, so parameters, hooks and the `state_dict` stay as they
    were. A layer that is already of another subclass is left alone. `precision` is `linear`'s.
    With `fuse`, gated MLPs and experts run with their gate inside the product; stderr says which.
    `quantize` replaces the weights of layers and experts, in the `state_dict` too. It is a format,
    such as "int4", or a function of a weight's name and the weight that gives a Quantized or None.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; pass a torch.nn.Module")
    if not isinstance(fuse, bool):
        raise TypeError(f"fuse is {fuse!r}; pass True or False")
    check_precision(precision)
    if quantize is not None:
        quantize_layers(model, quantize)
    if fuse:
        fuse_gates(model)
    replacements: dict[type, type] = {nn.Linear: Linear}
    if "transformers.pytorch_utils" in sys.modules:
        from .conv1d import Conv1D, pytorch_utils

        replacements[pytorch_utils.Conv1D] = Conv1D
    for layer in model.modules():
        if type(layer) in replacements:
            change_class(layer, replacements[type(layer)])
        if isinstance(layer, Switched):
            layer.precision = precision
    return model
