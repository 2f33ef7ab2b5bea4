"""How each `quant_method` names a weight's tensors, and what its config says about reading them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from ...quantized import Quantized
from ...quantized.fp8 import USUAL_BLOCK
from ..quantized.converting import METHOD, VERSION

Reader = Callable[[dict[str, Tensor]], Quantized]
# Scales of activations, which stay in 16 bits here.
UNUSED = (
    "input_scale",
    "input_zero_point",
    "output_scale",
    "output_zero_point",
    "activation_scale",
)


class Method(NamedTuple):
    signs: tuple[str, ...]  # a tensor with one of these names shows that its layer is quantized
    names: tuple[str, ...]  # of all the tensors that `read` takes
    read: Reader


def method_of(config: dict[str, Any]) -> Method | None:
    """None for our own. A config that asks for what we cannot run is refused here."""
    name = str(config.get("quant_method")).lower()
    if name == METHOD:
        _expect(config, "version", *range(1, VERSION + 1))
        return None
    if name not in METHODS:
        raise ValueError(f"quant_method is {name!r}; simplegemm reads {', '.join(METHODS)}")
    return METHODS[name](config)


def _expect(config: dict[str, Any], key: str, *allowed: Any) -> Any:
    """The setting, which is by default the first allowed."""
    found = config.get(key)
    found = allowed[0] if found is None else found.lower() if isinstance(found, str) else found
    if found not in allowed:
        choices = " or ".join(map(repr, allowed))
        raise ValueError(f"quantization_config has {key}={found!r}; simplegemm reads {choices}")
    return found


def _require(tensors: dict[str, Tensor], *names: str) -> None:
    if missing := [name for name in names if name not in tensors]:
        raise ValueError(f"the checkpoint lacks {' and '.join(missing)}")


def _gptq(config: dict[str, Any]) -> Method:
    key = "checkpoint_format" if config.get("checkpoint_format") else "format"
    options = {"checkpoint_format": _expect(config, key, "gptq", "gptq_v2")}
    _expect(config, "is_marlin_format", False)
    _expect(config, "pack_dtype", "int32")
    for settings in (config, config.get("meta") or {}):
        _expect(settings, "rotation", None)
    if not config.get("dynamic"):  # which gives layers their own widths and groups
        options |= {"bits": _expect(config, "bits", 4, 8), "group_size": config.get("group_size")}
    has_order = config.get("desc_act") and not config.get("static_groups")

    def read(tensors: dict[str, Tensor]) -> Quantized:
        _require(tensors, "qzeros", "scales", *["g_idx"] * bool(has_order))
        return Quantized.from_gptq(**tensors, **options)  # type: ignore[arg-type]

    return Method(("qweight",), ("qweight", "qzeros", "scales", "g_idx"), read)


def _awq(config: dict[str, Any]) -> Method:
    for key in ("version", "format", "checkpoint_format"):
        _expect(config, key, "gemm")
    if str(config.get("backend")).lower() == "llm-awq":
        raise ValueError("quantization_config has backend='llm-awq', whose layout cannot be read")
    _expect(config, "bits", 4)
    group_size = None if config.get("dynamic") else config.get("group_size")

    def read(tensors: dict[str, Tensor]) -> Quantized:
        _require(tensors, "qzeros", "scales")
        return Quantized.from_awq(**tensors, group_size=group_size)  # type: ignore[arg-type]

    return Method(("qweight",), ("qweight", "qzeros", "scales"), read)


def _compressed_tensors(config: dict[str, Any]) -> Method:
    _expect(config, "quantization_status", "compressed", "frozen")
    _expect(config.get("sparsity_config") or {}, "format", "dense")
    if config.get("transform_config"):
        raise ValueError("quantization_config has a transform_config, whose rotations do not run")
    groups = (config.get("config_groups") or {}).values()
    schemes = [each["weights"] for each in groups if isinstance(each, dict) and each.get("weights")]
    packed = ("pack", "int", "float", "naive", "mxfp4-pack")
    for each in (config, *(each for each in groups if isinstance(each, dict))):
        _expect(each, "format", *(f"{name}-quantized" for name in packed), "mixed-precision")
    for scheme in schemes:
        _expect(scheme, "num_bits", 8, 4)

    def shared(key: str) -> Any:
        """Where the layers' schemes differ, each layer's tensors decide."""
        values = [scheme.get(key) for scheme in schemes]
        return values[0] if values and values.count(values[0]) == len(values) else None

    needed = ["weight_scale"] + ["weight_zero_point"] * (shared("symmetric") is False)
    needed += ["weight_g_idx"] * (shared("actorder") in ("group", "dynamic", True))
    blocks = [scheme["block_structure"] for scheme in schemes if scheme.get("block_structure")]
    options = {"bits": shared("num_bits"), "group_size": shared("group_size")}
    options["block_size"] = blocks[0] if blocks else USUAL_BLOCK

    def read(tensors: dict[str, Tensor]) -> Quantized:
        _require(tensors, *needed)
        return Quantized.from_compressed_tensors(**tensors, **options)  # type: ignore[arg-type]

    names = ("weight", "weight_zero_point", "weight_g_idx", "weight_shape")
    return Method(signs := ("weight_packed", "weight_scale"), (*signs, *names), read)


def _fp8(config: dict[str, Any]) -> Method:
    block_size = config.get("weight_block_size") or USUAL_BLOCK

    def read(tensors: dict[str, Tensor]) -> Quantized:
        _require(tensors, "weight")
        scales = tensors.get("weight_scale_inv", tensors.get("weight_scale"))
        return Quantized.from_fp8(tensors["weight"], scales, block_size=block_size)  # type: ignore[arg-type]

    return Method(signs := ("weight_scale_inv", "weight_scale"), (*signs, "weight"), read)


def _mxfp4(config: dict[str, Any]) -> Method:
    def read(tensors: dict[str, Tensor]) -> Quantized:
        _require(tensors, "weight_blocks", "weight_scales")
        return Quantized.from_mxfp4(tensors["weight_blocks"], tensors["weight_scales"])

    return Method(signs := ("weight_blocks", "weight_scales"), signs, read)


METHODS = {
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "mxfp4": _mxfp4,
}
