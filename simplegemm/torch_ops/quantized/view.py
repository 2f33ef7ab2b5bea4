"""What a quantized layer shows as its `weight`, to code that expects a tensor."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from ..quantized_product import Weight

_SAME_VALUES = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)


class WeightView(Tensor):
    """Has a shape, a type and a device for nothing. Any use of its values dequantizes them."""

    source: Weight

    @staticmethod
    def __new__(cls: Any, source: Weight) -> "WeightView":
        view = Tensor._make_wrapper_subclass(
            cls, source.shape, dtype=source.dtype, device=source.device
        )
        view.source = source
        return view

    def __repr__(self) -> str:  # type: ignore[override]
        return f"WeightView(shape={tuple(self.shape)}, dtype={self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op in _SAME_VALUES:
            return cls(args[0].source)
        if op._schema.is_mutable and isinstance(args[0], cls):
            refuse_to_write()
        dense: Any = map_aggregate((args, kwargs or {}), _dense)
        return op(*dense[0], **dense[1])

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        refuse_to_write()


def _dense(value: Any) -> Any:
    return value.source.dequantize() if isinstance(value, WeightView) else value


def refuse_to_write() -> None:
    raise RuntimeError(
        "a quantized layer's weight cannot be written. To merge an adapter, merge it into the "
        "16-bit model, and quantize that."
    )
