"""AWQ, as AutoAWQ's "gemm" version stores it. An int32 holds eight neighbours along N, shuffled.

qweight   K x N / 8
qzeros    groups x N / 8
scales    groups x N
"""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from . import reading

if TYPE_CHECKING:
    from .weights import Quantized


def from_awq(
    cls: "type[Quantized]",
    qweight: Tensor,
    qzeros: Tensor,
    scales: Tensor,
    *,
    bits: int = 4,
    group_size: int | None = None,
) -> "Quantized":
    """From an AWQ layer's tensors. `group_size` follows from them, and is checked if given."""
    if bits != 4:
        raise ValueError(f"bits is {bits!r}; AWQ's layout is known only for 4")
    reading.check_tensor("qweight", qweight, (torch.int32,))
    reading.check_tensor("qzeros", qzeros, (torch.int32,))
    reading.check_tensor("scales", scales, reading.FLOATS)
    (k, words), groups = qweight.shape, len(scales)
    reason = f"a 4-bit qweight of {(k, words)}, in AWQ's gemm version,"
    reading.check_size("scales", scales, (groups, 8 * words), reason)
    reading.check_size("qzeros", qzeros, (groups, words), reason)
    size = reading.checked_group_size(group_size, k, groups, None, "scales")
    codes, zeros = _columns(qweight).T, _columns(qzeros).T
    return cls.from_codes(**reading.with_kernel_groups(codes, scales.T, zeros, size, "int4"))


def _columns(words: Tensor) -> Tensor:
    """The low half of a word has the even columns, and the high half the odd ones."""
    return reading.fields(words, 4).unflatten(-1, (-1, 2, 4)).mT.flatten(-3)
