"""`from_pretrained`."""

import os
from typing import Any

from ..layers import switch_layers
from ..quantized.block_scaled import use_fp8_activations

# Arguments that say where the files are, which the config and the weights both need.
HUB_ARGUMENTS = (
    "cache_dir",
    "code_revision",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
    "trust_remote_code",
)


def from_pretrained(
    path: str | os.PathLike,
    model_class: Any = None,
    *,
    fp8_activations: bool = False,
    **options: Any,
) -> Any:
    """A transformers model from a quantized checkpoint, in a folder or on the Hub.

    The checkpoint is GPTQ, AWQ, compressed-tensors, MXFP4 or fp8, or was saved from such a model.
    `model_class` is by default `AutoModelForCausalLM`, and `options` are its `from_pretrained`'s.
    With `fp8_activations`, fp8 weights in blocks of 128 x 128 meet activations rounded to fp8.
    """
    from transformers import AutoConfig, AutoModelForCausalLM

    from .quantizer import with_our_quantizer

    if "quantization_config" in options:
        raise TypeError("quantization_config comes from the checkpoint; leave it out")
    hub = {name: options.pop(name) for name in HUB_ARGUMENTS if name in options}
    if (config := options.pop("config", None)) is None:
        dtypes: dict = {x: options.pop(x) for x in ("dtype", "torch_dtype") if x in options}
        config, options = AutoConfig.from_pretrained(
            path, return_unused_kwargs=True, **hub, **options
        )
        options |= dtypes
    loaded: Any = (model_class or AutoModelForCausalLM).from_pretrained(
        path, config=with_our_quantizer(config), **{**options, **hub}
    )
    model = switch_layers(loaded[0] if options.get("output_loading_info") else loaded)
    if fp8_activations:
        use_fp8_activations(model)
    return loaded
