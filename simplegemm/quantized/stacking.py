"""Joins weights that a checkpoint stores apart: a gate with its up projection, and experts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..core.packing import FORMAT_BITS

if TYPE_CHECKING:
    from .weights import Quantized


def stack(experts: Sequence["Quantized"]) -> "Quantized":
    """A G x N x K weight, from G of N x K."""
    first = _check_alike(experts)
    return replace(
        first,
        shape=torch.Size((len(experts), *first.shape)),
        codes=torch.stack([each.codes for each in experts]),
        scales=torch.stack([each.scales for each in experts]),
        zeros=torch.stack(zeros) if (zeros := _zeros(experts)) else None,
    )


def concatenate(weights: Sequence["Quantized"]) -> "Quantized":
    """One weight with the rows of all."""
    first = _check_alike(weights)
    if len(weights) == 1:
        return first
    zeros: list = _zeros(weights) or [None for _ in weights]
    plain = [replace(each, zeros=z).unpack()[:3] for each, z in zip(weights, zeros, strict=True)]
    joined = [torch.cat(each) for each in zip(*plain, strict=True) if each[0] is not None]
    options: dict = {"format": first.format, "group_size": first.group_size, "dtype": first.dtype}
    return first.from_codes(*joined, **options, permutation=first.permutation)  # type: ignore[misc]


def _check_alike(weights: Sequence["Quantized"]) -> "Quantized":
    first = weights[0]
    for each in weights[1:]:
        if _kind(each) != _kind(first):
            raise ValueError(f"{first} and {each} differ, but must run as one weight")
        if each.permutation is not None and not each.permutation.equal(first.permutation):  # type: ignore[arg-type]
            raise ValueError("two weights that must run as one have different act-orders")
    return first


def _kind(weight: "Quantized") -> tuple:
    layout = weight.format, weight.group_size, weight.scales.dtype, weight.permutation is None
    return weight.shape, *layout


def _zeros(weights: Sequence["Quantized"]) -> list[Tensor]:
    """If one has zero points, then the symmetric ones need theirs written out."""
    model = next((each.zeros for each in weights if each.zeros is not None), None)
    if model is None:
        return []
    middle = torch.full_like(model, 2 ** (FORMAT_BITS[weights[0].format] - 1))
    return [middle if each.zeros is None else each.zeros for each in weights]
