"""Our quantizer for transformers, which still finds the files, places layers and ties weights.

It loads a quantized weight's tensors as they are stored, into buffers that wait in its module.
Afterwards they are repacked one weight at a time, so the model is never in memory twice.
"""

import copy
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import WeightRenaming
from transformers.modeling_utils import load_state_dict
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..quantized.converting import METHOD, VERSION
from ..quantized.modules import PREFIX, is_linear
from ..quantized.weight import QuantizedWeight
from .assembling import assemble, put
from .locating import Names, locate
from .methods import method_of

WAITING = "as_stored"  # the child that holds a module's tensors until they are repacked


def with_our_quantizer(config: Any) -> Any:
    """A copy of a model's config. The checkpoint's own settings become the `source` of ours."""
    config = copy.deepcopy(config)
    given: Any = None
    for holder in (config.get_text_config(decoder=True), config):
        given = vars(holder).pop("quantization_config", None) or given
    given = given.to_dict() if hasattr(given, "to_dict") else given or {"quant_method": METHOD}
    config.quantization_config = given if method_of(given) is None else Settings(given).to_dict()
    return config


@register_quantization_config(METHOD)
class Settings(QuantizationConfigMixin):
    def __init__(self, source: dict | None = None, version: int = VERSION, **others: Any) -> None:
        self.quant_method, self.version, self.source = METHOD, version, source  # type: ignore[assignment]


class _ToWaiting(WeightRenaming):
    """Many renamings in one look-up: a large mixture of experts has 100,000 tensors."""

    def __init__(self, targets: dict[str, str]) -> None:
        super().__init__(WAITING, WAITING)
        self.targets = targets

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return self.targets.get(source_key, source_key), None


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    requires_calibration = True  # It only reads checkpoints.
    is_trainable = is_compileable = True
    quantization_config: Settings

    def is_serializable(self, *arguments: Any, **options: Any) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        if model.config.to_dict().get("distributed_config"):
            raise ValueError("quantized layers cannot be sharded; use device_map for several GPUs")
        self.model, self.stored = model, dict[str, Tensor]()
        for path in options["checkpoint_files"]:
            self.stored |= load_state_dict(path, map_location="meta")

    def update_weight_conversions(self, conversions: list, model: Any = None) -> list:
        """The first hook that is told how this model's keys are renamed."""
        is_old = model is None  # as transformers 5.17 is
        model, stored = map(vars(self).pop, ("model", "stored"))
        names = Names(model, conversions)
        is_ours = any(f".{PREFIX}" in key and key.endswith(".header") for key in stored)
        source = self.quantization_config.source
        self.method = method_of(
            source if source and not is_ours else vars(self.quantization_config)
        )
        self.pieces = locate(stored, self.method, names)
        if not self.pieces:
            raise ValueError(
                f"{model.name_or_path} has no quantized weights of this {type(model).__name__}, or "
                "no quantization_config. To quantize a 16-bit model, load it with transformers "
                "and call switch_layers(model, quantize=...)."
            )
        self.waiting: dict[str, str] = {}  # the model's key for each of the checkpoint's
        for target, pieces in self.pieces.items():
            path, _, name = target.rpartition(".")
            _set_aside(model, path, name)
            for key in (key for piece in pieces for key in piece.keys.values()):
                self.waiting[key] = _make_room(model, path, stored[key])
        self.extra_biases: list[Any] = []
        for key in stored.keys() - self.waiting.keys():
            self._check_other(model, names, key, stored[key])
        # Old releases leave a renamed parameter, such as Mixtral's router, in the file's type.
        uncast = {names.in_model(key)[0] for key in stored if is_old and key not in names.state}
        self.types = {name: x.dtype for name, x in model.named_parameters() if name in uncast}
        renamed = {names.renamed(key): target for key, target in self.waiting.items()}
        return [*conversions, _ToWaiting(renamed)]

    def _check_other(self, model: Any, names: Names, key: str, tensor: Tensor) -> None:
        """transformers would cast a stray code to 16 bits, and skip a tensor that it lacks."""
        if names.in_model(key)[0] is not None:
            is_code = tensor.dtype.itemsize == 1 and tensor.dtype != torch.bool
            if is_code and names.state[names.in_model(key)[0]].is_floating_point():
                raise ValueError(
                    f"{key} is {tensor.dtype}, but the checkpoint has no scales for it"
                )
            return
        path, _, name = key.rpartition(".")
        if name == "bias" and (weight := names.in_model(f"{path}.weight")[0]) in self.pieces:
            # AutoGPTQ gives every layer a bias. Where the model has none, it is all zeros.
            layer = model.get_submodule(weight.rpartition(".")[0])
            if is_linear(layer):
                layer.bias = nn.Parameter(torch.empty_like(tensor, dtype=layer.weight.dtype))
                self.extra_biases.append(layer)
        elif name == "scales" and tensor.ndim == 1:
            modules = {f"{path}.scales": each for path, each in model.named_modules()}
            if (target := names.in_model(key, modules)[0]) is not None:
                modules[target].register_buffer("scales", torch.empty_like(tensor))
                modules[target].register_forward_hook(divide_by_scales)

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        places = {str(each) for each in getattr(model, "hf_device_map", {}).values()}
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError(
                "device_map offloads some layers to the CPU or to disk, which quantized layers "
                "cannot do; give it more GPU memory"
            )

        def take(key: str) -> Tensor:
            path, _, name = self.waiting[key].rpartition(".")
            return model.get_submodule(path)._buffers.pop(name)

        by_module: dict[str, dict] = defaultdict(dict)
        for target, pieces in self.pieces.items():
            path, _, name = target.rpartition(".")
            by_module[path][name] = pieces
        for path, parameters in by_module.items():
            module = model.get_submodule(path)
            weights = {name: assemble(each, self.method, take) for name, each in parameters.items()}
            delattr(module, WAITING)
            put(path, module, weights)
        for name, dtype in self.types.items():
            model.get_parameter(name).data = model.get_parameter(name).data.to(dtype)
        for layer in self.extra_biases:
            layer.bias = layer.bias if layer.bias.any() else None
        if not any(isinstance(each, QuantizedWeight) for each in model.modules()):
            self.remove_quantization_config(model)  # All were dequantized, and are saved so.
        del self.pieces, self.waiting, self.method, self.extra_biases, self.types
        return model


def divide_by_scales(activation: Any, inputs: tuple, output: Tensor) -> Tensor:
    """AWQ scales the next layer's columns up, and undoes that here if there is no norm to do it."""
    return output / activation.scales.to(output.dtype)


def _set_aside(model: Any, path: str, name: str) -> None:
    """The parameter is no longer loaded, but a model's `_init_weights` may still look at it."""
    tied = model.all_tied_weights_keys
    if f"{path}.{name}" in tied.values():
        raise ValueError(f"{path}.{name} is quantized, but other layers are tied to it")
    tied.pop(f"{path}.{name}", None)
    module = model.get_submodule(path)
    vars(module)[name] = module._parameters.pop(name).detach()


def _make_room(model: Any, path: str, like: Tensor) -> str:
    module = model.get_submodule(path)
    if not hasattr(module, WAITING):
        module.add_module(WAITING, nn.Module())
    buffers = getattr(module, WAITING)._buffers
    buffers[name := f"tensor{len(buffers)}"] = like
    return f"{path}.{WAITING}.{name}"
