"""What a PyTorch user runs for a layer: one product, then one pass that torch.compile has fused."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from ..frontend.reference import ACTIVATIONS
from . import peers
from .layer_operands import LayerOperands, add_residual
from .operands import Operands
from .timing import Work


def work(data: LayerOperands, activation: str | None, precision: str | None) -> Work:
    """It returns its result. Quantized weights are multiplied as their 16-bit copy."""
    c, is_gated = data.c, data.is_gated
    has_pass = bool(is_gated or activation or data.epilogue_args or data.bias is not None)
    if data.ends is not None:
        product = _grouped(data)
    else:
        sums = c.new_empty(len(c), len(data.weights)) if has_pass else c
        plain = Operands(data.a, data.weights, sums, None, data.scale_a, data.weight_scales)
        product = peers.work(plain, 1, 0, None, precision)
    if not has_pass:
        return product
    terms = (is_gated, activation, data.bias, *data.epilogue_args)
    finish = _compiled((c.shape, c.dtype, is_gated, activation, data.bias is None, len(terms)))
    return lambda: finish(product(), *terms)


def _grouped(data: LayerOperands) -> Work:
    a, b, scale_a, scale_b = data.a, data.weights.mT, data.scale_a, data.weight_scales
    if a.dtype == data.c.dtype and scale_a is None:
        return partial(torch._grouped_mm, a, b, offs=data.ends)
    if scale_a is None or scale_b is None or scale_b.shape != (*data.weights.shape[:-1], 1):
        raise peers.NoPeerError("PyTorch's grouped products take one type, or fp8 with row scales")
    scales = scale_a.squeeze(-1), scale_b.squeeze(-1)
    return partial(torch._scaled_grouped_mm, a, b, *scales, offs=data.ends, out_dtype=data.c.dtype)


def _finish(
    sums: Tensor, is_gated: bool, activation: str | None, bias: Tensor | None, *residual: Tensor
) -> Tensor:
    wide = sums.to(torch.promote_types(sums.dtype, torch.float32))
    gate, x = wide.chunk(2, -1) if is_gated else (wide, wide)
    x = x if bias is None else x + bias
    x = ACTIVATIONS[activation](gate) * x if is_gated else ACTIVATIONS[activation](x)
    return (add_residual(x, *residual) if residual else x).to(sums.dtype)


@lru_cache(maxsize=1)
def _compiled(key: tuple) -> Callable[..., Any]:
    """Afresh for each case: after a few shapes of one function, PyTorch would stop compiling."""
    torch.compiler.reset()
    return torch.compile(_finish, fullgraph=True, dynamic=False)
