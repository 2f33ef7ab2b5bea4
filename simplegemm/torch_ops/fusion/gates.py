"""The epilogues of a gated MLP's two passes, for each activation. All of them work in fp32."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

CUBIC, STEEPNESS = 0.044715, 2 * math.sqrt(2 / math.pi)  # of GELU's approximation
SQRT_HALF, PEAK_DENSITY = math.sqrt(0.5), 1 / math.sqrt(2 * math.pi)

# An activation and its derivative, which share their costly part.
WithSlope = Callable[[Tensor], tuple[Tensor, Tensor]]


def silu(x: Tensor) -> tuple[Tensor, Tensor]:
    share = torch.sigmoid(x)
    value = x * share
    return value, share + value * (1 - share)


def gelu(x: Tensor) -> tuple[Tensor, Tensor]:
    share = 0.5 + 0.5 * torch.erf(x * SQRT_HALF)
    return x * share, share + x * PEAK_DENSITY * torch.exp(-0.5 * x * x)


def gelu_tanh(x: Tensor) -> tuple[Tensor, Tensor]:
    square = x * x
    share = torch.sigmoid(x * (STEEPNESS + STEEPNESS * CUBIC * square))  # (1 + tanh(u / 2)) / 2
    value = x * share
    return value, share + value * (1 - share) * (STEEPNESS + 3 * STEEPNESS * CUBIC * square)


def relu(x: Tensor) -> tuple[Tensor, Tensor]:
    return torch.relu(x), torch.where(x > 0, 1.0, 0.0)


class Epilogues(NamedTuple):
    """A weighted one multiplies each row by its routing weight, as an expert must."""

    activate: Callable
    forward: Callable
    backward: Callable
    weighted_forward: Callable
    weighted_backward: Callable


def _epilogues(activate: Callable, with_slope: WithSlope) -> Epilogues:
    def forward(up: Tensor, *, gate: Tensor) -> tuple[Tensor, ...]:
        return activate(gate) * up, up, gate

    def backward(grad: Tensor, up: Tensor, gate: Tensor) -> tuple[Tensor, ...]:
        value, slope = with_slope(gate)
        return grad * value, grad * up * slope, value * up

    def weighted_forward(up: Tensor, weight: Tensor, *, gate: Tensor) -> tuple[Tensor, ...]:
        return activate(gate) * up * weight, up, gate

    def weighted_backward(grad: Tensor, up: Tensor, gate: Tensor, weight: Tensor) -> tuple:
        of_up, of_gate, hidden = backward(grad * weight, up, gate)
        return of_up, of_gate, hidden * weight, hidden * grad

    return Epilogues(activate, forward, backward, weighted_forward, weighted_backward)


def weighted(hidden: Tensor, weight: Tensor) -> Tensor:
    return hidden * weight


# The forward pass uses the built-in activations, so that training and inference compute alike.
EPILOGUES = {
    "silu": _epilogues(functional.silu, silu),
    "gelu": _epilogues(functional.gelu, gelu),
    "gelu_tanh": _epilogues(lambda x: functional.gelu(x, approximate="tanh"), gelu_tanh),
    "relu": _epilogues(torch.relu, relu),
}
