"""`grouped_mm` on our kernels, and `enable`'s route to it."""

import pytest
import torch
from grouped_products import GroupedProducts, looped, operands, with_gradients
from torch.testing import assert_close

import simplegemm
from simplegemm.torch_ops.routing import enabling, policy

from .harness import DEVICE


@pytest.fixture
def device(monkeypatch):
    monkeypatch.setattr(policy, "why_not", lambda problem, device: None)
    enabling.forget_routes()
    yield DEVICE
    simplegemm.disable()
    enabling.forget_routes()


class TestOnTheGpu(GroupedProducts):
    pass


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor_compiles_both_passes(mode):
    torch.compiler.reset()
    compiled = torch.compile(simplegemm.grouped_mm, fullgraph=True, mode=mode)
    for sizes in ((40, 0, 9), (1, 47, 1), (0, 0, 49)):  # to warm up, record a graph and replay it
        torch.compiler.cudagraph_mark_step_begin()
        given = operands(DEVICE, "m", sizes)
        assert_close(
            with_gradients(compiled, *given), with_gradients(looped, *given), rtol=0, atol=0
        )
