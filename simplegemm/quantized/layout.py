"""Between plain arrays and the stored layout, which `core.packing` describes."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..core.packing import K_STEP, STRIP_ROWS
from ..core.problem import ceil_div, round_up

# A chunk's axes are (g, row of the two, slice, half of the slice, t, neighbour). Lanes come first.
_STORED_ORDER = {4: (0, 4, 2, 5, 3, 1), 8: (0, 4, 2, 3, 5, 1)}


def codes_shape(shape: tuple[int, ...], bits: int) -> tuple[int, ...]:
    """(strips, words), after any experts."""
    *experts, n, k = shape
    return (*experts, ceil_div(n, STRIP_ROWS), STRIP_ROWS * round_up(k, K_STEP) * bits // 32)


def groups_shape(shape: tuple[int, ...], group_size: int | None) -> tuple[int, ...]:
    """(groups, rows), after any experts."""
    *experts, n, k = shape
    groups = round_up(k, K_STEP) // group_size if group_size else 1
    return (*experts, groups, round_up(n, STRIP_ROWS))


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """From a byte for each element."""
    n, k = codes.shape[-2:]
    padded, depth = pad(codes, (0, -k % K_STEP, 0, -n % STRIP_ROWS)), 256 // bits
    chunks = padded.unflatten(-1, (-1, depth)).unflatten(-3, (-1, STRIP_ROWS)).transpose(-2, -3)
    axes = chunks.reshape(-1, 8, 2, depth // 16, 2, 4, 2)
    stored = axes.permute(0, *(1 + axis for axis in _STORED_ORDER[bits]))
    if bits == 4:
        stored = stored[..., 0] | stored[..., 1] << 4
    return stored.flatten().view(torch.int32).view(codes_shape(codes.shape, bits))


def unpack_codes(words: Tensor, shape: tuple[int, ...], bits: int) -> Tensor:
    stored, order, depth = words.view(torch.uint8), _STORED_ORDER[bits], 256 // bits
    if bits == 4:
        stored = torch.stack((stored & 15, stored >> 4), dim=-1)
    sizes = (8, 2, depth // 16, 2, 4, 2)
    axes = stored.reshape(-1, *(sizes[axis] for axis in order))
    plain = axes.permute(0, *(1 + order.index(axis) for axis in range(len(order))))
    chunks = plain.reshape(*words.shape[:-1], -1, STRIP_ROWS, depth)
    return chunks.transpose(-2, -3).flatten(-2).flatten(-3, -2)[..., : shape[-2], : shape[-1]]


def pack_groups(values: Tensor, shape: tuple[int, ...], group_size: int | None) -> Tensor:
    """Scales or zero points, from rows x groups."""
    stored = values.new_zeros(groups_shape(shape, group_size))
    stored[..., : values.shape[-1], : values.shape[-2]] = values.mT
    return stored


def unpack_groups(stored: Tensor, shape: tuple[int, ...], group_size: int | None) -> Tensor:
    n, k = shape[-2:]
    return stored.mT[..., :n, : ceil_div(k, group_size or k)]
