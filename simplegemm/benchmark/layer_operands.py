"""The tensors of a gated, grouped or quantized product, or of one with a residual."""

from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from ..core.roles import INPUTS
from ..quantized import Quantized


def add_residual(x: Tensor, residual: Tensor, gain: Tensor) -> Tensor:
    return residual + gain * x


class LayerOperands(NamedTuple):
    a: Tensor
    weights: Tensor  # the gate's rows and then B's, so that a peer needs one product for both
    c: Tensor
    bias: Tensor | None
    scale_a: Tensor | None
    weight_scales: Tensor | None
    is_gated: bool
    quantized: tuple[Quantized, ...]  # B and any gate, for which `weights` is the dequantized copy
    epilogue_args: tuple[Tensor, ...]
    ends: Tensor | None

    def clone(self) -> "LayerOperands":
        return LayerOperands._make(map(_cloned, self))

    def b_and_gate(self, stacked: Tensor | None) -> tuple[Any, Any]:
        """The two halves of the weights or of their scales. One scale serves both."""
        if not self.is_gated or stacked is None:
            return stacked, None
        return stacked.chunk(2, -2)[::-1] if stacked.ndim else (stacked, stacked)  # type: ignore[return-value]

    def arguments(self) -> dict[str, Any]:
        """Of `gemm`."""
        b, gate = (*self.quantized, None)[:2] if self.quantized else self.b_and_gate(self.weights)
        scale_b, scale_gate = self.b_and_gate(self.weight_scales)
        return {
            **{"A": self.a, "B": b, "C": self.c, "bias": self.bias, "groups": self.ends},
            **{"scale_a": self.scale_a, "scale_b": scale_b, "gate": gate, "scale_gate": scale_gate},
            "epilogue": add_residual if self.epilogue_args else None,
            "epilogue_args": self.epilogue_args,
        }

    def by_buffer(self) -> dict[str, Any]:
        return self.arguments() | dict(zip(INPUTS, self.epilogue_args, strict=False))


def _cloned(value: Any) -> Any:
    if isinstance(value, Quantized):
        return replace(value, **{name: _cloned(each) for name, each in value.tensors.items()})
    if isinstance(value, tuple):
        return tuple(map(_cloned, value))
    return value.clone() if isinstance(value, Tensor) else value
