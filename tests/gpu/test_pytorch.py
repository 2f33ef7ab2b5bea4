"""The PyTorch integration on our kernels. tests/host/test_pytorch.py covers its every branch."""

import copy

import pytest
import torch
from torch import nn

import simplegemm
from simplegemm import gemm
from simplegemm.benchmark.check import check, poison
from simplegemm.core.dtypes import FP16

from .harness import DEVICE, operands, random

pytestmark = pytest.mark.xdist_group("pytorch")  # one worker pays for importing the compiler


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_a_compiled_call_writes_c_with_no_graph_break_or_recompile(family):
    @torch.compile(fullgraph=True, dynamic=True)
    def multiply_and_add(a, b, c):
        gemm(a, b, c, config=family)
        return c + 1

    for stance, shape in (("default", (40, 48, 64)), ("fail_on_recompile", (56, 32, 72))):
        a, b = operands(*shape)
        c = poison(random(*shape[:2]))
        with torch.compiler.set_stance(stance):
            result = multiply_and_add(a, b, c)
        check(c, a, b)
        assert torch.equal(result, c + 1)


def test_both_ops_pass_opcheck():
    a, b = operands(40, 48, 64)
    torch.library.opcheck(torch.ops.simplegemm.gemm.default, (a, b))
    torch.library.opcheck(torch.ops.simplegemm.gemm_into.default, (random(40, 48), a, b))


def test_writing_into_a_c_that_autograd_saved_is_detected():
    a, b = operands(40, 48, 64)
    for _ in ("first call", "repeated call"):
        c = random(40, 48)
        loss = (random(40, 48).requires_grad_() * c).sum()
        gemm(a, b, c)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_call_works_in_and_out_of_inference_mode():
    a, b = operands(40, 48, 64)
    for mode in (False, True, False):
        with torch.inference_mode(mode):
            c = gemm(a, b)
            assert c.is_inference() == mode
            check(gemm(a, b, poison(c)), a, b)


@pytest.mark.parametrize("mode", ["eager", "default", "reduce-overhead"])
def test_linear_and_its_gradients_match_float64(mode):
    run = simplegemm.linear
    if mode != "eager":
        run = torch.compile(run, fullgraph=True, mode=mode)
    for _ in range(3):  # "reduce-overhead" warms up, records a CUDA graph, then replays it
        torch.compiler.cudagraph_mark_step_begin()
        x, weight, bias = (random(*s).requires_grad_() for s in ((3, 20, 64), (41, 64), (41,)))
        grad = random(3, 20, 41)
        y = run(x, weight, bias)
        check(y, x, weight, bias=bias)
        grad_x, grad_weight, grad_bias = torch.autograd.grad(y, (x, weight, bias), grad)
        check(grad_x, grad, weight.mT)
        check(grad_weight, grad.view(60, 41).mT, x.view(60, 64).mT)
        check(grad_bias[:, None], grad.view(60, 41).mT, torch.ones_like(x).view(64, 60)[:1])


def test_a_switched_model_trains_under_autocast_with_no_product_left_to_pytorch():
    stock = nn.Sequential(nn.Linear(64, 48), nn.Tanh(), nn.Linear(48, 40)).to(DEVICE)
    ours = simplegemm.switch_layers(copy.deepcopy(stock))
    x = torch.randn(56, 64, device=DEVICE)
    stock(x).square().sum().backward()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        with torch.autocast(DEVICE, torch.half):
            y = ours(x)
        y.float().square().sum().backward()
    assert y.dtype == torch.half
    operators = {event.name for event in profile.events()}
    assert "aten::tanh_backward" in operators
    assert not operators & {"aten::mm", "aten::addmm", "aten::bmm", "aten::matmul"}
    roundings = 10  # on the way to the first layer's gradient
    for exact, got in zip(stock.parameters(), ours.parameters(), strict=True):
        assert (got.grad - exact.grad).norm() < roundings * FP16.rounding * exact.grad.norm()
