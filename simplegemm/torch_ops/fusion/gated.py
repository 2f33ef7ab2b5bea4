"""`down(activation(gate(x)) * up(x))` with no elementwise pass, forward or backward.

Training keeps the gate's and up's products. The backward product through `down` makes both their
gradients in its epilogue, and makes the hidden values again, so those need not be kept.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...frontend.api import gemm
from ..autograd import linear
from ..grouped import grouped_mm
from .gates import EPILOGUES, weighted


class Inputs(NamedTuple):
    """Weights are N x K, or G x N x K for experts."""

    x: Tensor  # M x K
    down: Tensor
    up: Tensor
    gate: Any = None  # If None, it is the first half of `up`, and so is its bias.
    down_bias: Tensor | None = None
    up_bias: Tensor | None = None
    gate_bias: Tensor | None = None
    ends: Tensor | None = None  # of each expert's rows. Experts have no biases.
    row_weights: Any = None  # M x 1, for experts

    def split(self) -> "Inputs":
        if self.gate is not None:
            return self
        gate, up = self.up.chunk(2, -2)
        gate_bias, up_bias = (None, None) if self.up_bias is None else self.up_bias.chunk(2)
        biases = self.down_bias, up_bias, gate_bias
        return Inputs(self.x, self.down, up, gate, *biases, self.ends, self.row_weights)


def gated_mlp(inputs: Inputs, activation: str, precision: str | None) -> Tensor:
    if torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in inputs):
        return _GatedMlp.apply(activation, precision, *inputs)
    epilogue = None if inputs.row_weights is None else weighted
    return _down(inputs, precision, _gate_and_up(inputs, precision, epilogue, activation))


def _gate_and_up(
    inputs: Inputs, precision: str | None, epilogue: Any, activation: str | None = None
) -> Any:
    x, _, up, gate, _, up_bias, gate_bias, ends, row_weights = inputs.split()
    return gemm(
        x,
        up,
        gate=gate,
        bias=up_bias,
        gate_bias=gate_bias,
        activation=activation,
        epilogue=epilogue,
        epilogue_args=() if row_weights is None else (row_weights,),
        groups=ends,
        precision=precision,
    )


def _down(inputs: Inputs, precision: str | None, hidden: Tensor) -> Tensor:
    return gemm(hidden, inputs.down, bias=inputs.down_bias, groups=inputs.ends, precision=precision)


class _GatedMlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, activation: str, precision: str | None, *tensors: Any) -> Tensor:
        inputs, epilogues = Inputs(*tensors), EPILOGUES[activation]
        epilogue = epilogues.forward if inputs.row_weights is None else epilogues.weighted_forward
        hidden, up, gate = _gate_and_up(inputs, precision, epilogue)
        ctx.save_for_backward(up, gate, *tensors)
        ctx.options = activation, precision
        return _down(inputs, precision, hidden)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        up, gate, *tensors = ctx.saved_tensors
        inputs, needs = Inputs(*tensors), Inputs(*ctx.needs_input_grad[2:])
        if torch.is_grad_enabled():
            return None, None, *_differentiable_gradients(grad, inputs, needs, *ctx.options)
        return None, None, *_gradients(grad, up, gate, inputs, needs, *ctx.options)


def _gradients(
    grad: Tensor, up: Tensor, gate: Tensor, inputs: Inputs, needs: Any, name: str, precision: Any
) -> tuple[Tensor | None, ...]:
    multiply = partial(gemm, groups=inputs.ends, precision=precision)
    x, parts, of = inputs.x, inputs.split(), {}
    if inputs.row_weights is None:
        epilogue, arguments = EPILOGUES[name].backward, [up, gate]
    else:
        epilogue, arguments = EPILOGUES[name].weighted_backward, [up, gate, inputs.row_weights]
    of_up, of_gate, hidden, *of_row_weights = multiply(
        grad, inputs.down.mT, epilogue=epilogue, epilogue_args=arguments
    )
    if needs.row_weights:
        of["row_weights"] = of_row_weights[0].sum(1, keepdim=True, dtype=inputs.row_weights.dtype)
    if needs.down:
        of["down"] = multiply(grad.mT, hidden.mT)
    del hidden, of_row_weights  # before the other gradients take their memory
    if needs.down_bias:
        of["down_bias"] = grad.sum(0)
    if inputs.gate is None and torch.compiler.is_compiling():
        # A compiled graph would copy each C that is written in place below. This copy is smaller.
        of_both = torch.cat([of_gate, of_up], 1)
        of["x"] = multiply(of_both, inputs.up.mT) if needs.x else None
        of["up"] = multiply(of_both.mT, x.mT) if needs.up else None
    else:
        if needs.x:
            of["x"] = multiply(of_up, parts.up.mT, multiply(of_gate, parts.gate.mT), beta=1)
        if inputs.gate is not None:
            of["gate"] = multiply(of_gate.mT, x.mT) if needs.gate else None
            of["up"] = multiply(of_up.mT, x.mT) if needs.up else None
        elif needs.up:
            of["up"] = inputs.up.new_empty(inputs.up.shape)
            for of_half, half in zip((of_gate, of_up), of["up"].chunk(2, -2), strict=True):
                multiply(of_half.mT, x.mT, half)
    if needs.gate_bias:
        of["gate_bias"] = of_gate.sum(0)
    if needs.up_bias:
        halves = (of_gate, of_up) if inputs.gate is None else (of_up,)
        of["up_bias"] = torch.cat([each.sum(0) for each in halves])
    return tuple(of.get(field) for field in Inputs._fields)


def _differentiable_gradients(
    grad: Tensor, inputs: Inputs, needs: Any, name: str, precision: str | None
) -> tuple[Tensor | None, ...]:
    """For `create_graph=True`: runs the MLP again, unfused, and leaves the rest to autograd."""
    # With aliases, a weight that also went into `x` gets only this use's gradient.
    inputs = Inputs._make(None if each is None else each.view_as(each) for each in inputs)
    x, down, up, gate, down_bias, up_bias, gate_bias, ends, row_weights = inputs.split()

    def project(rows: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
        if ends is None:
            return linear(rows, weight, bias, precision=precision)
        return grouped_mm(rows, weight.mT, offs=ends)

    hidden = EPILOGUES[name].activate(project(x, gate, gate_bias)) * project(x, up, up_bias)
    if row_weights is not None:
        hidden = (hidden * row_weights).to(x.dtype)
    wanted: list[Any] = [each for each, is_needed in zip(inputs, needs, strict=True) if is_needed]
    found = iter(
        torch.autograd.grad(project(hidden, down, down_bias), wanted, grad, create_graph=True)
    )
    return tuple(next(found) if is_needed else None for is_needed in needs)
