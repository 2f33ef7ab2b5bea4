"""compressed-tensors, as llm-compressor stores it. The fields of a word run from its low bits up.

weight_packed       N x ceil(K * bits / 32) int32: signed codes plus 2 ** (bits - 1)
                    or N x K / 2 uint8: MXFP4
weight              N x K, int8 or E4M3, in the formats that do not pack
weight_scale        N x groups, one for each block, or one in all
weight_zero_point   packed along N if it is int32, and otherwise shaped as the scales
weight_g_idx        K: each column's group, with act-order
weight_shape        N and K
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..core.problem import ceil_div
from . import reading
from .fp8 import USUAL_BLOCK, scales_by_row
from .mxfp4 import from_mxfp4

if TYPE_CHECKING:
    from .weights import Quantized


def from_compressed_tensors(
    cls: "type[Quantized]",
    weight_packed: Tensor | None = None,
    weight_scale: Tensor | None = None,
    weight_zero_point: Tensor | None = None,
    weight_g_idx: Tensor | None = None,
    weight_shape: Tensor | Sequence[int] | None = None,
    *,
    weight: Tensor | None = None,
    bits: int | None = None,
    group_size: int | None = None,
    block_size: Sequence[int] = USUAL_BLOCK,
) -> "Quantized":
    """From a compressed-tensors layer's tensors, by their names in the file.

    `bits` and `group_size` follow from the tensors, and are checked against them if given.
    Packed integers need `weight_shape` or `bits`. `block_size` is the config's `block_structure`.
    """
    stored = weight if weight_packed is None else weight_packed
    if stored is None or weight_scale is None or (weight is not None and stored is not weight):
        raise TypeError("pass weight_scale, and one of weight_packed and weight")
    if getattr(weight_scale, "dtype", None) == torch.float8_e4m3fn:
        raise TypeError("weight_scale is fp8, as in NVFP4, which cannot be read")
    if getattr(weight_packed, "dtype", None) == torch.uint8:
        if bits not in (None, 4) or group_size not in (None, 32):
            raise ValueError(f"bits is {bits} and group_size is {group_size}; MXFP4 has 4 and 32")
        if weight_zero_point is not None or weight_g_idx is not None:
            raise ValueError("MXFP4 has no weight_zero_point or weight_g_idx")
        return from_mxfp4(cls, stored, weight_scale)
    codes, format = _codes(stored, weight_shape, bits)
    reading.check_tensor("weight_scale", weight_scale, reading.FLOATS, ranks=(0, 1, 2))
    (n, k), g_idx = codes.shape, weight_g_idx
    if g_idx is not None:
        reading.check_tensor("weight_g_idx", g_idx, (torch.int32, torch.int64), ranks=(1,))
        reading.check_size("weight_g_idx", g_idx, (k,), f"a weight of {(n, k)}")
        g_idx = None if bool((g_idx == -1).all()) else g_idx  # as it is before calibration
    if weight_scale.ndim == 2 and len(weight_scale) == n:
        scales = weight_scale
        size = reading.checked_group_size(group_size, k, scales.shape[1], g_idx, "weight_scale")
    else:
        scales, size = scales_by_row("weight_scale", weight_scale, (n, k), block_size)
        reading.checked_group_size(group_size or size, k, scales.shape[1], None, "weight_scale")
    zeros = None if weight_zero_point is None else _zeros(weight_zero_point, scales, format)
    return cls.from_codes(
        **reading.with_kernel_groups(codes, scales, zeros, size, format),
        permutation=reading.permutation_of(g_idx, size, "weight_g_idx"),
        dtype=weight_scale.dtype,
    )


def _codes(
    stored: Tensor, weight_shape: Tensor | Sequence[int] | None, bits: int | None
) -> tuple[Tensor, str]:
    name = "weight_packed" if getattr(stored, "dtype", None) == torch.int32 else "the weight"
    reading.check_tensor(name, stored, (torch.int32, torch.int8, torch.float8_e4m3fn))
    if stored.dtype == torch.float8_e4m3fn:
        reading.checked_bits(bits, [8], "fp8 elements")
        return stored, "fp8"
    if stored.dtype == torch.int8:  # Narrower codes also take a byte each.
        bits = reading.checked_bits(bits or 8, [4, 8], "int8 elements")
        return stored.view(torch.uint8) + 2 ** (bits - 1), f"int{bits}"
    n, words = stored.shape
    if weight_shape is None:
        bits = reading.checked_bits(bits, [4, 8], "words with no weight_shape")
        return reading.fields(stored, bits), f"int{bits}"
    shape = torch.as_tensor(weight_shape).flatten().tolist()
    if len(shape) != 2 or shape[0] != n:
        raise ValueError(f"weight_shape is {shape}, but weight_packed has shape {(n, words)}")
    fitting = [each for each in range(1, 9) if ceil_div(shape[1] * each, 32) == words]
    evidence = f"weight_shape {shape} and weight_packed of {(n, words)}"
    bits = reading.checked_bits(bits, fitting, evidence)
    return reading.fields(stored, bits)[:, : shape[1]], f"int{bits}"


def _zeros(stored: Tensor, scales: Tensor, format: str) -> Tensor | None:
    dtypes = (torch.int32, torch.int8, torch.float8_e4m3fn)
    reading.check_tensor("weight_zero_point", stored, dtypes, ranks=(0, 1, 2))
    (n, groups), bits = scales.shape, 4 if format == "int4" else 8
    if stored.dtype != torch.int32 and not bool(stored.float().any()):
        return None
    if format == "fp8" or stored.is_floating_point():
        raise ValueError("weight_zero_point is not 0, and fp8 has no zero points")
    reason = f"a {bits}-bit weight with scales of {(n, groups)}"
    if stored.dtype == torch.int32:
        reading.check_size("weight_zero_point", stored, (ceil_div(n * bits, 32), groups), reason)
        return reading.fields(stored.T, bits).T[:n]
    if stored.numel() > 1:
        reading.check_size("weight_zero_point", stored, (n, groups), reason)
    return (stored.int() + 2 ** (bits - 1)).expand(n, groups)
