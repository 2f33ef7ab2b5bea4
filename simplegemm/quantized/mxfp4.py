"""MXFP4, as gpt-oss stores it. A byte holds two E2M1 numbers, the first in its low half.

blocks   (G x) N x K / 32 x 16
scales   (G x) N x K / 32        E8M0: the byte e stands for 2 ** (e - 127)
"""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from . import reading
from .stacking import stack

if TYPE_CHECKING:
    from .weights import Quantized

BLOCK_BYTES = 16


def from_mxfp4(cls: "type[Quantized]", blocks: Tensor, scales: Tensor) -> "Quantized":
    """From MXFP4's `blocks` and `scales`. Each row of blocks may also be flat, of K / 2 bytes."""
    reading.check_tensor("scales", scales, (torch.uint8, torch.float8_e8m0fnu), ranks=(2, 3))
    reading.check_tensor("blocks", blocks, (torch.uint8, torch.float4_e2m1fn_x2), ranks=(2, 3, 4))
    flat = (*scales.shape[:-1], scales.shape[-1] * BLOCK_BYTES)
    if blocks.shape != flat:
        reason = f"MXFP4, with groups of 32 and scales of {tuple(scales.shape)},"
        reading.check_size("blocks", blocks, (*scales.shape, BLOCK_BYTES), reason)
    if scales.ndim == 3:  # One expert at a time keeps the unpacked codes small.
        return stack([from_mxfp4(cls, *expert) for expert in zip(blocks, scales, strict=True)])
    codes = reading.fields(blocks.view(torch.uint8).reshape(flat), 4)
    return cls.from_codes(codes, scales, format="mxfp4", group_size=32)
