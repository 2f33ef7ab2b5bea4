"""Tells whether a module computes a gated MLP, whatever its class is called."""

import sys
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from torch import nn

# By name, so that transformers need not be imported.
ACTIVATIONS = {
    "torch.nn.modules.activation": {"SiLU": "silu", "ReLU": "relu"},
    "transformers.activations": {
        "SiLUActivation": "silu",
        "GELUActivation": "gelu",
        **dict.fromkeys(
            ("GELUTanh", "PytorchGELUTanh", "NewGELUActivation", "AccurateGELUActivation"),
            "gelu_tanh",
        ),
    },
}
# What `use_experts_implementation` says of experts that have two plain weights, N x K each.
PLAIN_EXPERTS = {
    "has_gate": True,
    "has_bias": False,
    "is_transposed": False,
    "is_concatenated": True,
    "has_post_expert_norm": False,
}


def activation_of(module: nn.Module) -> str | None:
    """As `gemm` names it."""
    function: Any = module._modules.get("act_fn", module._modules.get("activation_fn"))
    kind = type(function)
    if kind is nn.GELU:
        return "gelu_tanh" if function.approximate == "tanh" else "gelu"
    return ACTIVATIONS.get(kind.__module__, {}).get(kind.__name__)


@dataclass(frozen=True)
class _Term:
    """Stands for a tensor or a layer, and records the few things that a gated MLP does to one."""

    name: str
    inputs: Any = ()

    def __call__(self, x: "_Term") -> "_Term":
        return _Term(self.name, x)

    def __mul__(self, other: "_Term") -> "_Term":
        return _Term("product", frozenset((self, other)))

    def chunk(self, chunks: int, dim: int = 0) -> list["_Term"]:
        return [_Term("chunk", (self, index, chunks, dim)) for index in range(chunks)]


def is_gated_mlp(module: nn.Module) -> bool:
    """Runs its `forward` on terms. One that reads a setting, such as `training`, fails."""
    x = _Term("x")
    layers = SimpleNamespace(**{name: _Term(name) for name in module._modules})
    try:
        if hasattr(layers, "gate_up_proj"):
            gate, up = layers.gate_up_proj(x).chunk(2, dim=-1)
        else:
            gate, up = layers.gate_proj(x), layers.up_proj(x)
        activate = layers.act_fn if hasattr(layers, "act_fn") else layers.activation_fn
        forward: Any = type(module).forward
        return forward(layers, x) == layers.down_proj(activate(gate) * up)
    except Exception:
        return False


def are_plain_experts(module: nn.Module) -> bool:
    """Whether transformers' own `grouped_mm` implementation would compute what ours does."""
    moe = sys.modules.get("transformers.integrations.moe")
    if moe is None or getattr(type(module).forward, "__globals__", None) is not vars(moe):
        return False
    return (
        getattr(module._apply_gate, "__func__", None) is moe._default_apply_gate
        and all(getattr(module, flag, plain) == plain for flag, plain in PLAIN_EXPERTS.items())
        and module.state_dict(keep_vars=True).keys() == {"gate_up_proj", "down_proj"}
    )
