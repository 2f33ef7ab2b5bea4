"""GPTQ, as GPTQModel and AutoGPTQ store it. The fields of an int32 run from its low bits up.

qweight   K * bits / 32 x N        a word holds neighbours along K
qzeros    groups x N * bits / 32   a word holds neighbours along N
scales    groups x N
g_idx     K                        each column's group; with act-order they are not in runs
"""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from . import reading

if TYPE_CHECKING:
    from .weights import Quantized

CHECKPOINT_FORMATS = ("gptq", "gptq_v2")
ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}


def from_gptq(
    cls: "type[Quantized]",
    qweight: Tensor,
    qzeros: Tensor,
    scales: Tensor,
    g_idx: Tensor | None = None,
    *,
    bits: int | None = None,
    group_size: int | None = None,
    checkpoint_format: str = "gptq",
) -> "Quantized":
    """From a GPTQ layer's tensors. The options are those of the checkpoint's config.

    `bits` and `group_size` follow from the tensors, and are checked against them if given.
    `checkpoint_format` is "gptq", which stores each zero point less one, or "gptq_v2".
    """
    if checkpoint_format not in CHECKPOINT_FORMATS:
        raise ValueError(
            f"checkpoint_format is {checkpoint_format!r}; only {CHECKPOINT_FORMATS} can be read"
        )
    reading.check_tensor("qweight", qweight, (torch.int32,))
    reading.check_tensor("qzeros", qzeros, (torch.int32,))
    reading.check_tensor("scales", scales, reading.FLOATS)
    groups, n = len(scales), qweight.shape[1]
    reading.check_size("scales", scales, (groups, n), f"GPTQ's qweight of {tuple(qweight.shape)}")
    fitting = [each for each in range(1, 9) if n * each == 32 * qzeros.shape[1]]
    bits = reading.checked_bits(bits, fitting, f"N={n} and qzeros of {tuple(qzeros.shape)}")
    reading.check_size("qzeros", qzeros, (groups, n * bits // 32), f"scales of {(groups, n)}")
    k = len(qweight) * 32 // bits
    if g_idx is not None:
        reading.check_tensor("g_idx", g_idx, (torch.int32, torch.int64), ranks=(1,))
        reading.check_size("g_idx", g_idx, (k,), f"a {bits}-bit qweight of {tuple(qweight.shape)}")
    size = reading.checked_group_size(group_size, k, groups, g_idx, "scales")
    codes, zeros = reading.fields(qweight.T, bits), _zeros(qzeros, bits, checkpoint_format)
    parts = reading.with_kernel_groups(codes, scales.T, zeros.T, size, f"int{bits}")
    return cls.from_codes(**parts, permutation=reading.permutation_of(g_idx, size, "g_idx"))


def _zeros(qzeros: Tensor, bits: int, checkpoint_format: str) -> Tensor:
    is_first = checkpoint_format == "gptq"
    # GPTQModel subtracts from whole words, so a zero point of 0 has borrowed from its neighbour.
    zeros = reading.fields(qzeros + ONE_IN_EACH_FIELD[bits] if is_first else qzeros, bits)
    # Most checkpoints are symmetric, and there the wrong convention shows.
    if bool((zeros == 2 ** (bits - 1) + (1 if is_first else -1)).all()):
        raise ValueError(
            f"checkpoint_format is {checkpoint_format!r}, but qzeros holds a symmetric weight's "
            f"zero points as {CHECKPOINT_FORMATS[is_first]!r} stores them"
        )
    return zeros
