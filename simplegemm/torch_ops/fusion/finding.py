"""Finds a model's gated MLPs and experts, fuses them, and says what it did."""

import sys
from collections import Counter, defaultdict
from typing import Any

from torch import nn

from .modules import Fused, FusedExperts, FusedMlp, fused_class, has_hooks, why_unfused
from .patterns import are_plain_experts, is_gated_mlp


def fuse_gates(model: nn.Module) -> None:
    fused: Counter[str] = Counter()
    left: dict[tuple[str, str], list[str]] = defaultdict(list)
    for path, module in model.named_modules():
        if hasattr(module, "down_proj") and _has_gate(module):
            if reason := _fuse(module):
                left[type(module).__name__, reason].append(path or "the model")
            else:
                fused[type(module).__name__] += 1
    counts = " and ".join(f"{count} {name}" for name, count in fused.items())
    print(f"simplegemm fused {counts or 'no gated MLP or experts'}.", file=sys.stderr)
    for (name, reason), paths in left.items():
        first = paths[0] + ", ..." * (len(paths) > 1)
        print(f"simplegemm left {len(paths)} {name} ({first}): {reason}.", file=sys.stderr)


def _has_gate(module: nn.Module) -> bool:
    return hasattr(module, "gate_proj") or hasattr(module, "gate_up_proj")


def _fuse(module: Any) -> str | None:
    """Gives the reason, if it leaves the module alone."""
    if isinstance(module, Fused):
        return why_unfused(module)
    if reason := "it has hooks" if has_hooks(module) else why_unfused(module):
        return reason
    mixin = FusedMlp if is_gated_mlp(module) else are_plain_experts(module) and FusedExperts
    if not mixin:
        return "it does not compute just down(activation(gate(x)) * up(x))"
    module.__class__ = fused_class(mixin, module.__class__)
    return None
