"""`switch_layers(model, quantize=...)`: which layers are quantized, and what a saved model says."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from ...core.packing import FORMAT_BITS
from ...quantized import Quantized, quantize
from .modules import are_experts, as_gemm_takes, install, is_linear, projections_of
from .weight import QuantizedWeight

Recipe = Callable[[str, Tensor], Quantized | None]
# What the `quantization_config` of a transformers model says once its layers are ours.
METHOD, VERSION = "simplegemm", 1


def quantize_layers(model: nn.Module, recipe: str | Recipe) -> None:
    """Every weight is quantized before any is replaced, so an error leaves the model as it was."""
    if isinstance(recipe, str) and recipe in FORMAT_BITS:
        recipe = _usual_recipe(model, recipe)
    elif not callable(recipe):
        raise ValueError(
            f"quantize is {recipe!r}; pass one of {tuple(FORMAT_BITS)}, or a function of a "
            "weight's name and the weight"
        )
    made = []
    for path, module, names in _candidates(model):
        weights = {name: _made(recipe, f"{path}.{name}".lstrip("."), module) for name in names}
        kept = {name: QuantizedWeight(x) for name, x in weights.items() if x is not None}
        if kept and len(kept) < len(weights):
            raise ValueError(f"{path}: quantize both {' and '.join(names)}, or neither")
        made += [(module, kept)] if kept else []
    for module, kept in made:
        install(module, kept)
    if made:
        _prepare_for_saving(model)
    elif not any(isinstance(each, QuantizedWeight) for each in model.modules()):
        warnings.warn("switch_layers found no layer to quantize", stacklevel=3)


def _prepare_for_saving(model: nn.Module) -> None:
    outermost: Any = next((x for x in model.modules() if hasattr(x, "save_pretrained")), None)
    if outermost is not None and not hasattr(outermost.config, "quantization_config"):
        outermost.config.quantization_config = {"quant_method": METHOD, "version": VERSION}
        # Else transformers would join or permute some layers' codes, as its files have them.
        outermost._weight_conversions = []


def _candidates(model: nn.Module) -> Iterator[tuple[str, nn.Module, tuple[str, ...]]]:
    """A weight that another module shares, as a tied head's is, must stay what it is."""
    owners = Counter(id(x) for module in model.modules() for x in module.parameters(recurse=False))
    for path, module in model.named_modules():
        if is_linear(module) or are_experts(module):
            names = ("weight",) if is_linear(module) else projections_of(module)
            weights = [getattr(module, name) for name in names]
            if all(owners[id(each)] == 1 and each.numel() for each in weights):
                yield path, module, names


def _usual_recipe(model: nn.Module, format: str) -> Recipe:
    """Like published checkpoints, it leaves the head and the routers, whose errors cost most."""
    left = []
    for module in model.modules():
        if hasattr(module, "get_output_embeddings"):
            left.append(getattr(module.get_output_embeddings(), "weight", None))  # type: ignore[operator]
        if "experts" in module._modules:
            routers = [getattr(module, name, None) for name in ("gate", "router")]
            left += [
                x for each in routers if isinstance(each, nn.Module) for x in each.parameters()
            ]
    names = {name for name, weight in model.named_parameters() if any(weight is x for x in left)}
    return lambda name, weight: None if name in names else quantize(weight, format)


def _made(recipe: Recipe, name: str, module: nn.Module) -> Quantized | None:
    weight = as_gemm_takes(module, name.rpartition(".")[2]).detach()
    if type(weight) is not Tensor:
        raise TypeError(f"{name} is a {type(weight).__name__}; only plain tensors can be quantized")
    if weight.is_meta and hasattr(module, "_hf_hook"):
        raise ValueError(f"{name} is offloaded; load the whole model on the CPU to quantize it")
    try:
        made = recipe(name, weight)
    except (ValueError, TypeError) as error:
        raise type(error)(f"{name}: {error}") from error
    if made is not None and not (isinstance(made, Quantized) and made.shape == weight.shape):
        found = made if isinstance(made, Quantized) else f"a {type(made).__name__}"
        raise TypeError(
            f"quantize gave {found} for {name}; give a Quantized of {tuple(weight.shape)}, or None"
        )
    return made and made.to(weight.device)
