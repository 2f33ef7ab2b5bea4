"""The quantized linear layer and experts. A stock module becomes one in place, hooks and all."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from .. import switched
from ..autograd import autocast
from ..fusion.modules import Fused
from ..fusion.slots import collect, sort_by_expert, spread
from ..quantized_product import gated_product, quantized_product
from .view import WeightView, refuse_to_write
from .weight import QuantizedWeight

# A module's parameter `p` gives way to a child `quantized_p`. Saved models have these names.
PREFIX = "quantized_"
FALCONS_LINEAR = ("transformers.models.falcon.modeling_falcon", "FalconLinear")


class QuantizedLinear(nn.Linear):
    """An `nn.Linear`, so that adapters such as PEFT's LoRA know how to wrap it."""

    quantized_weight: QuantizedWeight

    def forward(self, input: Tensor) -> Tensor:
        weight, is_invariant = self.quantized_weight.value, switched.batch_invariant
        return quantized_product(autocast(input), weight, self.bias, None, is_invariant)

    def gated_by(self, gate: Any, x: Tensor, activation: str) -> Tensor | None:
        """`activation(gate(x)) * self(x)` in one launch, or None if it takes two."""
        if type(gate) is not QuantizedLinear:
            return None
        weights, biases = (
            (self.quantized_weight.value, gate.quantized_weight.value),
            (self.bias, gate.bias),
        )
        return gated_product(autocast(x), weights, biases, activation)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        weight = self.quantized_weight.value
        return weight.dequantize() if torch.compiler.is_compiling() else WeightView(weight)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            refuse_to_write()
        super().__setattr__(name, value)


class QuantizedExperts:
    """Mixed into a subclass of one of transformers' experts classes, whose gate it keeps."""

    def forward(
        self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        up, down = projections_of(self)
        count = self._modules[PREFIX + down].shape[0]
        experts, order, ends, tokens, rows = sort_by_expert(top_k_index, count)
        x = spread(autocast(hidden_states), tokens, rows)
        x = self._project(up, x, experts, ends)
        x = (self._apply_gate(x) if self.has_gate else self.act_fn(x)).to(x.dtype)
        x = self._project(down, x, experts, ends)
        if getattr(self, "has_post_expert_norm", False):
            x = self._apply_post_expert_norm(x, experts)
        row_weights = top_k_weights.flatten().index_select(0, order)[:, None]
        return collect(x * row_weights, tokens, rows).to(hidden_states.dtype)

    def _project(self: Any, name: str, x: Tensor, experts: Tensor, ends: Tensor) -> Tensor:
        weight = self._modules[PREFIX + name]
        if weight.orders is not None:
            x = x.gather(1, weight.orders[experts])
        bias = getattr(self, f"{name}_bias") if self.has_bias else None
        return quantized_product(x, weight.value, bias, ends, switched.batch_invariant)

    def __reduce_ex__(self, protocol: Any) -> tuple:
        return new_experts, type(self).__bases__[1:], self.__getstate__()


@cache
def _experts_class(stock: type) -> type:
    """It keeps the name, by which accelerate and FSDP know a module."""
    return type(stock.__name__, (QuantizedExperts, stock), {"__module__": __name__})


def new_experts(stock: type) -> Any:
    """Pickled models name this function."""
    return object.__new__(_experts_class(stock))


def is_linear(module: nn.Module) -> bool:
    """Whether it is sure to compute just x @ weight.T + bias. A subclass may do anything."""
    kind = type(module)
    is_falcons = (kind.__module__, kind.__name__) == FALCONS_LINEAR
    return kind in (nn.Linear, switched.Linear) or is_conv1d(module) or is_falcons


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is K x N."""
    homes = ("transformers.pytorch_utils", "simplegemm.torch_ops.conv1d")
    return type(module).__name__ == "Conv1D" and type(module).__module__ in homes


def are_experts(module: nn.Module) -> bool:
    """Whether it has the interface by which transformers lets others run a layer's experts."""
    flags = vars(module)
    if not {"has_gate", "has_bias", "is_transposed"} <= flags.keys():
        return False
    return not flags.get("_is_expert_parallel") and all(
        name in module._parameters or name in flags for name in projections_of(module)
    )


def projections_of(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def as_gemm_takes(module: nn.Module, name: str) -> Tensor:
    """The module's weight, as N x K or G x N x K."""
    is_transposed = is_conv1d(module) or vars(module).get("is_transposed")
    return getattr(module, name).mT if is_transposed else getattr(module, name)


def install(module: Any, weights: dict[str, QuantizedWeight]) -> None:
    """Puts `weights` in place of a linear layer's parameter, or of both of the experts'."""
    for name, weight in weights.items():
        delattr(module, name)
        module.add_module(PREFIX + name, weight.train(module.training))
    if "weight" in weights:
        module.out_features, module.in_features = weights["weight"].shape
        switched.change_class(module, QuantizedLinear)
    else:
        stock = type(module).__bases__[1] if isinstance(module, Fused) else type(module)
        switched.change_class(module, _experts_class(stock))
