"""Turns a parameter's stored pieces into one weight, and puts it into its module."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ...quantized import Quantized
from ...quantized.stacking import concatenate, stack
from ..quantized.modules import are_experts, as_gemm_takes, install, is_linear, projections_of
from ..quantized.weight import QuantizedWeight, from_state
from .locating import Piece
from .methods import UNUSED, Method

Take = Callable[[str], Tensor]  # gives a loaded tensor by its key, and lets go of it


def assemble(pieces: list[Piece], method: Method | None, take: Take) -> QuantizedWeight:
    def read(piece: Piece) -> Any:
        tensors = {name: take(key) for name, key in piece.keys.items() if name not in UNUSED}
        try:
            return from_state(tensors) if method is None else method.read(tensors)
        except (ValueError, TypeError) as error:
            raise type(error)(f"{piece.name}: {error}") from None

    if pieces[0].expert is None:
        return (
            QuantizedWeight(*read(pieces[0]))
            if method is None
            else QuantizedWeight(read(pieces[0]))
        )
    parts = 1 + max(piece.part for piece in pieces)
    pieces = sorted(pieces, key=lambda piece: (piece.expert, piece.part))
    if [(x.expert, x.part) for x in pieces] != [divmod(i, parts) for i in range(len(pieces))]:
        raise ValueError("some of its experts are missing from the checkpoint, or not quantized")
    experts = [
        concatenate([read(piece) for piece in pieces[start : start + parts]])
        for start in range(0, len(pieces), parts)
    ]
    stacked = stack([replace(each, permutation=None) for each in experts])
    return QuantizedWeight(stacked, _orders(experts))


def _orders(experts: list[Quantized]) -> Tensor | None:
    """A `Quantized` has one act-order, and each expert has its own."""
    if all(each.permutation is None for each in experts):
        return None
    in_order = torch.arange(experts[0].shape[-1], device=experts[0].device)
    return torch.stack(
        [in_order if x.permutation is None else x.permutation.long() for x in experts]
    )


def put(path: str, module: nn.Module, weights: dict[str, QuantizedWeight]) -> None:
    for name, weight in weights.items():
        if weight.shape != (wanted := as_gemm_takes(module, name).shape):
            raise ValueError(
                f"{path}.{name} is {tuple(weight.shape)} in the checkpoint, "
                f"but the model's config makes it {tuple(wanted)}"
            )
        # Casting the module would also round the scales.
        weight.dtype = getattr(module, name).dtype
    if is_linear(module) or (are_experts(module) and weights.keys() == {*projections_of(module)}):
        install(module, weights)
        return
    warnings.warn(
        f"simplegemm has no quantized {type(module).__name__}, so it dequantized those weights",
        stacklevel=1,
    )
    for name, weight in weights.items():
        dense = weight.value.dequantize()
        if weight.orders is not None:
            dense = dense.gather(-1, weight.orders.argsort()[:, None].expand_as(dense))
        dense = dense.mT.contiguous() if vars(module).get("is_transposed") else dense
        setattr(module, name, nn.Parameter(dense))
