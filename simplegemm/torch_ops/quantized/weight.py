"""A `Quantized` as a part of a model: moved, cast, saved and loaded with it."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from ...quantized import Quantized
from ...quantized.weights import FLOATS, TENSORS

STATE_NAMES = ("header", *TENSORS, "orders")


class QuantizedWeight(nn.Module):
    """Its tensors are buffers, so that whatever counts, moves or traces a model's finds them."""

    _buffers: dict[str, Any]
    orders: Tensor | None

    def __init__(self, weight: Quantized, orders: Tensor | None = None) -> None:
        """`orders` is G x K: each expert's act-order, in which its columns already stand."""
        super().__init__()
        self._hold(weight, self._buffers_for(weight) | {"orders": orders})

    @property
    def value(self) -> Any:
        """What a product takes."""
        tensors = [self._buffers[name] for name in TENSORS]
        return Quantized(self.format, self.shape, self.group_size, self.dtype, *tensors)

    def extra_repr(self) -> str:
        return repr(self.value)

    def _buffers_for(self, weight: Quantized) -> dict[str, Tensor | None]:
        return {name: getattr(weight, name) for name in TENSORS}

    def _stored(self) -> Quantized:
        return self.value

    def _hold(self, weight: Quantized, buffers: dict[str, Tensor | None]) -> None:
        self.format, self.shape = weight.format, weight.shape
        self.group_size, self.dtype = weight.group_size, weight.dtype
        self._buffers.update(buffers)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A cast must leave fp8 codes and most scales as they are, so `fn` sees only bytes."""
        buffers = self._buffers
        for name, each in buffers.items():
            if each is not None:
                buffers[name] = fn(each[..., None].view(torch.uint8)).view(each.dtype)[..., 0]
        # Only a cast gives the same type for both.
        casts = {fn(buffers["codes"].new_empty(0, dtype=each)).dtype for each in FLOATS[:2]}
        if len(casts) == 1 and (dtype := casts.pop()) in FLOATS:
            self.dtype = dtype
            if self.format == "int4":
                cast = self.value.to(dtype)
                buffers["scales"], buffers["zeros"] = cast.scales, cast.zeros
        return self

    def _save_to_state_dict(self, destination: dict, prefix: str, keep_vars: bool) -> None:
        state = self._stored().state_dict() | {"orders": self._buffers["orders"]}
        destination |= {prefix + name: each for name, each in state.items() if each is not None}

    def _load_from_state_dict(
        self,
        state_dict: dict,
        prefix: str,
        local_metadata: dict,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        state = {key[len(prefix) :]: x for key, x in state_dict.items() if key.startswith(prefix)}
        unexpected_keys += [prefix + name for name in state if name not in STATE_NAMES]
        if not state:
            missing_keys += self.state_dict(prefix=prefix)
            return
        try:
            weight, orders = from_state(state)
            if weight.shape != self.shape:
                raise ValueError(f"it is {tuple(weight.shape)}; the model's is {tuple(self.shape)}")
            buffers = self._buffers_for(weight) | {"orders": orders}
        except (ValueError, TypeError) as error:
            error_msgs.append(f"{prefix[:-1]}: {error}")
            return
        if local_metadata.get("assign_to_params_buffers"):
            self._hold(weight, buffers)
        else:  # As with parameters, the model keeps its device and its type.
            dtype = self.dtype
            self._hold(weight, {name: self._copy(name, each) for name, each in buffers.items()})
            self.dtype = dtype

    def _copy(self, name: str, saved: Tensor | None) -> Tensor | None:
        """Into the old buffer if that fits, since a CUDA graph may hold its address."""
        old = self._buffers[name]
        if saved is None:
            return None
        if old is not None and (old.shape, old.dtype) == (saved.shape, saved.dtype):
            return old.copy_(saved)
        return saved.to(self._buffers["codes"].device, copy=True)


def from_state(state: dict[str, Tensor]) -> tuple[Quantized, Tensor | None]:
    """The arguments of the `QuantizedWeight` that saved this."""
    weight, orders = Quantized.from_state_dict(state), state.get("orders")
    if orders is not None:
        columns = torch.arange(weight.shape[-1], device=orders.device)
        fits = orders.dtype == torch.int64 and orders.shape == (*weight.shape[:-2], len(columns))
        if weight.ndim != 3 or not fits or not bool((orders.sort().values == columns).all()):
            raise ValueError("orders must hold a permutation of K for each expert, in int64")
    return weight, orders
