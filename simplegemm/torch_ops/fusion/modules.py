"""The fused modules. One runs its stock `forward` whenever that would do anything more."""

from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils import _python_dispatch as dispatch

from .. import switched
from ..autograd import PRECISIONS, autocast
from ..switched import Linear, Switched
from .experts import mixture
from .gated import Inputs, gated_mlp
from .patterns import activation_of

FUSED_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Fused(Switched):
    """Mixed into a subclass of the module's own class, which `fused_class` makes.

    `fused_forward` gives None for a call that the stock `forward` must run.
    """

    _modules: dict[str, Any]

    def extra_repr(self) -> str:
        return "fused=True"

    def __reduce_ex__(self, protocol: Any) -> tuple:
        return new_fused, type(self).__bases__, self.__getstate__()

    def _options(self: Any, dtype: torch.dtype) -> tuple[Any, str | None]:
        return activation_of(self), self.precision if self.precision in PRECISIONS[dtype] else None


@cache
def fused_class(mixin: Any, stock: Any) -> type:
    """It keeps the name, by which accelerate and FSDP know a module, and the signature."""

    @wraps(stock.forward)
    def forward(self: Any, *arguments: Any, **keywords: Any) -> Tensor:
        y = None if why_unfused(self) else self.fused_forward(*arguments, **keywords)
        return stock.forward(self, *arguments, **keywords) if y is None else y

    return type(stock.__name__, (mixin, stock), {"forward": forward, "__module__": __name__})


def new_fused(mixin: type, stock: type) -> Any:
    """Pickled models name this function and the mixins."""
    return object.__new__(fused_class(mixin, stock))


class FusedMlp(Fused):
    def fused_forward(self: Any, *arguments: Any, **keywords: Any) -> Tensor | None:
        given, layers = (*arguments, *keywords.values()), self._modules
        gate = None if "gate_up_proj" in layers else layers["gate_proj"]
        down, up = layers["down_proj"], layers["gate_up_proj" if gate is None else "up_proj"]
        if hasattr(type(up), "gated_by"):  # It is quantized.
            is_plain = len(given) == 1 and _is_plain_call(given[0])
            hidden = up.gated_by(gate, given[0], activation_of(self)) if is_plain else None
            return None if hidden is None else down(hidden)
        if any(hasattr(type(each), "gated_by") for each in (gate, down) if each is not None):
            return None
        weights: tuple = (down.weight, up.weight, None if gate is None else gate.weight)
        biases = (down.bias, up.bias, None if gate is None else gate.bias)
        if len(given) != 1 or not _is_plain_call(x := given[0], *weights, *biases) or not x.ndim:
            return None
        matrices = [autocast(each) for each in (x, *weights)]
        if not _share_a_type(*matrices):
            return None
        tensors: list = [matrices[0].reshape(-1, x.shape[-1]), *matrices[1:], *biases]
        y = gated_mlp(Inputs(*tensors), *self._options(matrices[0].dtype))
        # FSDP's hook on a view would be lost to a change in place.
        return torch.ops.aten._unsafe_view.default(y, (*x.shape[:-1], y.shape[1]))


class FusedExperts(Fused):
    gate_up_proj: Tensor
    down_proj: Tensor

    def fused_forward(
        self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor | None:
        routing, weights = (top_k_index, top_k_weights), (self.gate_up_proj, self.down_proj)
        if not _is_plain_call(hidden_states, *routing, *weights):
            return None
        gate_and_up, down = autocast(weights[0]), autocast(weights[1])
        if not _share_a_type(gate_and_up, down):
            return None
        x = hidden_states.to(down.dtype)
        return mixture(x, *routing, gate_and_up, down, *self._options(x.dtype)).to(hidden_states)


def why_unfused(module: Any) -> str | None:
    """Asked on every call too, since hooks and adapters may come later."""
    for name, part in module._modules.items():
        if has_hooks(part):
            return f"{name} has hooks"
        is_plain = type(part) is Linear or type(part) is nn.Linear
        if name.endswith("_proj") and not is_plain and not hasattr(type(part), "gated_by"):
            return f"{name} is adapted, or otherwise not a plain linear layer"
    if module.__dict__.get("_is_expert_parallel"):
        return "its experts are divided among GPUs"
    return None if activation_of(module) else "its activation is not SiLU, GELU or ReLU"


def has_hooks(module: nn.Module) -> bool:
    """A wrapper such as accelerate's counts: it puts a `forward` on the instance."""
    forward = module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


def _is_plain_call(*tensors: Any) -> bool:
    for each in tensors:
        if each is not None and (
            (type(each) is not Tensor and type(each) is not nn.Parameter)
            or each.is_nested
            or each.is_meta
            or each.layout != torch.strided
        ):
            return False
    return not (switched.batch_invariant or _is_transformed() or _are_layers_watched())


def _is_transformed() -> bool:
    """By something that needs a derivative or a rule for each operator."""
    # In some releases, `is_exporting()` is true under torch.compile as well.
    is_traced = torch.compiler._is_exporting_flag or torch.jit.is_tracing()
    return (
        is_traced or forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()
    )


def _are_layers_watched() -> bool:
    """By hooks on every module, as `FlopCounterMode` sets, or by selective checkpointing."""
    if nn.modules.module._has_any_global_hook():
        return True
    if torch.compiler.is_compiling() or not torch._C._len_torch_dispatch_stack():
        return False
    modes = dispatch._get_current_dispatch_mode_stack()
    return any(type(mode).__module__ == "torch.utils.checkpoint" for mode in modes)


def _share_a_type(first: Tensor, *others: Tensor | None) -> bool:
    return first.dtype in FUSED_TYPES and all(x is None or x.dtype == first.dtype for x in others)
