"""Tensors with no memory behind them. One that reached a kernel would end the CUDA context."""

import pytest
import torch

from simplegemm import gemm, linear
from simplegemm.benchmark.check import check

from .harness import DEVICE, operands, random


def test_the_zero_gradient_of_sgn_passes_through_linear():
    x, w = (each.requires_grad_() for each in operands(64, 64, 64))
    linear(x, w).sum().backward()  # so that the calls are remembered
    x.grad = w.grad = None
    linear(x, w).sgn().sum().backward()
    assert not x.grad.any() and not w.grad.any()


@pytest.mark.parametrize("name", ["A", "B", "bias"])
def test_zero_tensors_and_negated_views_compute_and_freed_ones_are_refused(name):
    given = {"A": random(64, 64), "B": random(64, 64), "bias": random(64)}
    gemm(**given)
    real = given[name]
    zeros = torch._efficientzerotensor(real.shape, dtype=real.dtype, device=DEVICE)
    for lazy, plain in ((zeros, torch.zeros_like(real)), (torch._neg_view(real), -real)):
        a, b, bias = (given | {name: plain}).values()
        check(gemm(**given | {name: lazy}), a, b, bias=bias)
    freed = random(2, *real.shape)[1]
    freed.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=f"^{name} needs .* resized to 0"):
        gemm(**given | {name: freed})
    torch.cuda.synchronize()
