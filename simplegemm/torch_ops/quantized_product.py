"""`x @ weight.T + bias` for a quantized weight, with gradients for x and the bias."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..core import block_scales
from ..frontend.activations import quantize_activations
from ..frontend.api import gemm
from ..frontend.packed import are_alike
from ..quantized import Quantized
from .product import needs_grad, product


class BlockScaled(NamedTuple):
    """An fp8 weight with a scale for each 128 x 128. Its product rounds x to fp8 as well."""

    codes: Tensor
    scales: Tensor
    dtype: torch.dtype

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        wide = block_scales.dequantize(self.codes, self.scales, block_scales.BLOCK)
        return wide.to(dtype or self.dtype)


Weight = Quantized | BlockScaled


def quantized_product(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    ends: Tensor | None = None,
    batch_invariant: bool = False,
) -> Tensor:
    """With `ends`, x's rows are sorted by expert, and the weight and bias have one for each."""
    if x.shape[-1] != weight.shape[-1] or len(weight.shape) != (2 if ends is None else 3):
        raise ValueError(
            f"x has shape {tuple(x.shape)} and weight has shape {tuple(weight.shape)}; "
            "linear takes x as ... x K and weight as N x K"
        )
    rows = x.reshape(-1, x.shape[-1])
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        if ends is not None:
            raise NotImplementedError("quantized experts have no torch.func or forward-mode rules")
        rows = product(rows, weight.dequantize(x.dtype), bias, None)  # which has all the rules
        return rows.view(*x.shape[:-1], weight.shape[-2])
    multiply = _Product.apply if needs_grad(x, x, bias) else _multiply
    return multiply(rows, weight, bias, ends, batch_invariant).view(*x.shape[:-1], weight.shape[-2])


def gated_product(x: Tensor, weights: tuple, biases: tuple, activation: str) -> Tensor | None:
    """Each pair is the up projection's and the gate's. None if one kernel cannot serve the call."""
    up, gate = weights
    if x.dtype.itemsize != 2 or any(needs_grad(x, x, bias) for bias in biases):
        return None
    if not (isinstance(up, Quantized) and are_alike(up, gate)):
        return None
    terms: dict = {"bias": biases[0], "gate_bias": biases[1], "activation": activation}
    return gemm(x.reshape(-1, x.shape[-1]), up, gate=gate, **terms).view(*x.shape[:-1], up.shape[0])


def _multiply(
    x: Tensor, weight: Weight, bias: Tensor | None, ends: Tensor | None, batch_invariant: bool
) -> Tensor:
    if x.is_meta and weight.device == x.device:
        return x.new_empty(x.shape[0], weight.shape[-2])
    terms: dict = {"bias": bias, "groups": ends, "batch_invariant": batch_invariant}
    if isinstance(weight, BlockScaled):
        a, scale_a = quantize_activations(x)
        return gemm(
            a, weight.codes, scale_a=scale_a, scale_b=weight.scales, out_dtype=x.dtype, **terms
        )
    # The kernels widen a weight only to 16 bits.
    b = weight if x.dtype.itemsize == 2 else weight.dequantize(x.dtype)
    return gemm(x, b, **terms)


class _Product(torch.autograd.Function):
    """Keeps no activation and no wide weight: the backward pass widens one layer at a time."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Weight, bias: Any, ends: Any, batch_invariant: bool
    ) -> Tensor:
        ctx.weight = weight
        ctx.save_for_backward(ends)
        return _multiply(x, weight, bias, ends, batch_invariant)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (ends,), of_x, of_bias = ctx.saved_tensors, None, None
        if ctx.needs_input_grad[0]:
            wide = ctx.weight.dequantize(grad.dtype).mT
            of_x = (
                product(grad, wide, None, None) if ends is None else gemm(grad, wide, groups=ends)
            )
        if ctx.needs_input_grad[2]:
            of_bias = grad.sum(0) if ends is None else _sum_each_group(grad, ends)
        return of_x, None, of_bias, None, None


def _sum_each_group(rows: Tensor, ends: Tensor) -> Tensor:
    return gemm(rows.new_ones(1, rows.shape[0]), rows.mT, groups=ends)[:, 0]
