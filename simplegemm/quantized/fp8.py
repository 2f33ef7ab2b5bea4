"""fp8 weights with a scale for each block, as DeepSeek-V3 and Qwen3-FP8 store them.

weight             (G x) N x K, in E4M3
weight_scale_inv   (G x) ceil(N / 128) x ceil(K / 128): what a code is multiplied by
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..core.problem import ceil_div
from . import reading
from .stacking import stack

if TYPE_CHECKING:
    from .weights import Quantized

USUAL_BLOCK = (128, 128)


def from_fp8(
    cls: "type[Quantized]",
    weight: Tensor,
    weight_scale_inv: Tensor,
    *,
    block_size: Sequence[int] = USUAL_BLOCK,
) -> "Quantized":
    """From an fp8 weight and its scales: one for each block of `block_size`, or one in all."""
    reading.check_tensor("weight", weight, (torch.float8_e4m3fn,), ranks=(2, 3))
    scale_types = (*reading.FLOATS, torch.float8_e8m0fnu)
    reading.check_tensor("weight_scale_inv", weight_scale_inv, scale_types, ranks=(0, 1, 2, 3))
    if weight.ndim == 3:
        if weight_scale_inv.shape[:1] != weight.shape[:1]:
            shape = tuple(weight_scale_inv.shape)
            raise ValueError(f"weight_scale_inv has shape {shape}, for {len(weight)} experts")
        experts = zip(weight, weight_scale_inv, strict=True)
        return stack([from_fp8(cls, *each, block_size=block_size) for each in experts])
    scales, size = scales_by_row("weight_scale_inv", weight_scale_inv, weight.shape, block_size)
    parts = reading.with_kernel_groups(weight, scales.float(), None, size, "fp8")
    return cls.from_codes(**parts, dtype=torch.bfloat16)


def scales_by_row(
    name: str, scales: Tensor, shape: Sequence[int], block_size: Sequence[int]
) -> tuple[Tensor, int]:
    """A block's scale for each of its rows, and the block's width."""
    n, k = shape
    if scales.numel() == 1 and scales.ndim < 2:
        return scales.reshape(1, 1).expand(n, 1), k
    is_pair = isinstance(block_size, Sequence) and len(block_size) == 2
    if not is_pair or not all(type(each) is int and each > 0 for each in block_size):
        raise ValueError(f"block_size is {block_size!r}; pass a block's rows and columns")
    rows, columns = block_size
    blocks = (ceil_div(n, rows), ceil_div(k, columns))
    reading.check_size(name, scales, blocks, f"a weight of {(n, k)} in blocks of {(rows, columns)}")
    size = reading.checked_group_size(columns, k, blocks[1], None, name)
    return scales.float()[torch.arange(n, device=scales.device) // rows], size
