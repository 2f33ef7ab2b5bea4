"""Checks a gated, grouped or quantized product against float64, a group at a time."""

from itertools import pairwise
from typing import Any

from torch import Tensor

from ..core.dtypes import BY_TORCH
from ..frontend.reference import ACTIVATIONS
from .check import EPILOGUE_ROUNDINGS, STEEPEST_ACTIVATION, Error, bounded_product, check
from .layer_operands import LayerOperands

BLOCK = 128  # the side of a block of fp8 that one scale covers


def check_layer(
    data: LayerOperands, scales: str | None, activation: str | None, precision: str | None
) -> Error:
    """Raises WrongResultError, or gives the worst group's errors."""
    terms = {"dtype": BY_TORCH[data.a.dtype], "precision": precision}
    parts = [_with_blocks_applied(x) if scales == "block" else x for x in _groups(data)]
    errors = [_check_one(each, activation, terms) for each in parts if each.c.numel()]
    return Error(*map(max, zip(*errors, strict=True)))


def _groups(data: LayerOperands) -> list[LayerOperands]:
    if data.ends is None:
        return [data]
    found = []
    for group, (begin, end) in enumerate(pairwise([0, *data.ends.tolist()])):
        span: Any = slice(begin, end)
        if data.weights.ndim == 2:
            own, at = data._replace(a=data.a[:, span], weights=data.weights[:, span]), group
        else:
            own, at = data._replace(a=data.a[span], weights=data.weights[group]), span
        if data.scale_a is not None and data.weight_scales is not None and data.scale_a.ndim:
            own = own._replace(scale_a=data.scale_a[span], weight_scales=data.weight_scales[group])
        terms = tuple(each[at] if each.ndim > 1 else each for each in data.epilogue_args)
        found.append(own._replace(c=data.c[at], epilogue_args=terms))
    return found


def _with_blocks_applied(data: LayerOperands) -> LayerOperands:
    def applied(codes: Tensor, scales: Any, height: int) -> Tensor:
        spread = scales.repeat_interleave(height, 0).repeat_interleave(BLOCK, 1)
        return codes.float() * spread[: codes.shape[0], : codes.shape[1]]

    a, weights = applied(data.a, data.scale_a, 1), applied(data.weights, data.weight_scales, BLOCK)
    return data._replace(a=a, weights=weights, scale_a=None, weight_scales=None)


def _check_one(data: LayerOperands, activation: str | None, terms: dict) -> Error:
    (b, gate), (scale_b, scale_gate) = map(data.b_and_gate, (data.weights, data.weight_scales))
    rounding = EPILOGUE_ROUNDINGS * BY_TORCH[data.c.dtype].sum_type.rounding
    of_gate = (data.a, gate, data.scale_a, scale_gate)

    def finish(x: Tensor, bound: Tensor, rows: slice, columns: slice) -> tuple[Tensor, Tensor]:
        if gate is not None:
            g, g_bound = bounded_product(*of_gate, rows, columns, **terms)
            factor, g_bound = ACTIVATIONS[activation](g), g_bound + rounding * g.abs()
            bound = factor.abs() * bound + STEEPEST_ACTIVATION * g_bound * (x.abs() + bound)
            x = factor * x
        if data.epilogue_args:
            residual, gain = (each[..., columns].double() for each in data.epilogue_args)
            residual, x = residual[rows], gain * x
            x, bound = residual + x, gain.abs() * bound + rounding * (residual.abs() + x.abs())
        return x, bound

    own = None if data.is_gated else activation
    scales: dict = {"scale_a": data.scale_a, "scale_b": scale_b}
    return check(data.c, data.a, b, bias=data.bias, activation=own, then=finish, **scales, **terms)
