"""`enable` on our kernels. tests/host/test_enable.py covers its every branch."""

import pytest
import torch
from same_as_stock import SameAsStock, ours
from torch.nn import functional

import simplegemm
from simplegemm.benchmark.check import check
from simplegemm.torch_ops.routing import enabling, policy

from .harness import DEVICE

pytestmark = pytest.mark.skipif(bool(torch.version.hip), reason="AMD's kernels lack some types")


@pytest.fixture(autouse=True)
def device(monkeypatch):
    monkeypatch.setattr(policy, "why_not", lambda problem, device: None)
    yield DEVICE
    simplegemm.disable()
    enabling.forget_routes()


class TestOnTheGpu(SameAsStock):
    pass


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=DEVICE, dtype=dtype)


def test_tf32_is_used_only_when_asked_for(request):
    size = 1024  # A small product may keep all its bits, in the direct kernel.
    a = torch.full((size, size), 1 + 2**-12, device=DEVICE)
    identity = torch.eye(size, device=DEVICE)
    with simplegemm.enable():
        assert torch.equal(a @ identity, a)
        request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", False))
        torch.backends.cuda.matmul.allow_tf32 = True
        assert torch.equal(a @ identity, torch.ones_like(a))
    assert ours() == 2


def test_deterministic_mode_and_fused_gelu():
    a, b, bias = random(64, 128), random(96, 128), random(96)
    torch.use_deterministic_algorithms(True)
    try:
        with simplegemm.enable():
            c, again = (torch._addmm_activation(bias, a, b.T, use_gelu=True) for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert ours() == 2 and torch.equal(c, again)
    check(c, a, b, bias=bias, activation="gelu_tanh")


def test_a_graph_captured_under_enable_replays_after_it():
    a, b, graph = random(16, 4096), random(512, 4096), torch.cuda.CUDAGraph()
    with simplegemm.enable(), torch.cuda.graph(graph):
        c = a @ b.T
    assert ours() == 1
    a.normal_()
    graph.replay()
    check(c, a, b)


def test_inductors_calls_arrive_forward_and_backward():
    x, weight, bias = (random(*s).requires_grad_() for s in ((64, 128), (96, 128), (96,)))
    grad, compiled = random(64, 96), torch.compile(functional.linear, fullgraph=True)
    for _ in ("compiling", "running"):
        with simplegemm.enable():
            y = compiled(x, weight, bias)
            grad_x, grad_weight = torch.autograd.grad(y, (x, weight), grad)
    assert ours() == 3
    check(y, x, weight, bias=bias)
    check(grad_x, grad, weight.T)
    check(grad_weight, grad.T, x.T)


@pytest.mark.parametrize(("n", "k"), [(1024, 4096), (4096, 1024)])
def test_a_row_has_the_same_bits_for_every_m(n, k):
    x, weight, bias = random(4096, k), random(n, k), random(n)
    sizes = [*range(1, 131), *range(131, 4096, 53), 4096]
    with simplegemm.enable(batch_invariant=True):
        whole = functional.linear(x, weight, bias)
        for m in sizes:  # Taking the last rows moves each to another place in its tile.
            assert torch.equal(functional.linear(x[-m:], weight, bias), whole[-m:]), m
    assert ours() == 1 + len(sizes)
    check(whole, x, weight, bias=bias)


def gpt2(**options):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=2, attn_implementation="eager", **options)
    with torch.device(DEVICE):
        return transformers.GPT2LMHeadModel(config).eval()


@torch.no_grad()
def test_a_models_logits_have_the_same_bits_alone_and_in_a_batch():
    model, tokens = gpt2().bfloat16(), torch.randint(50257, (33, 24), device=DEVICE)
    with simplegemm.enable(batch_invariant=True):
        alone, among = model(tokens[7:8]).logits, model(tokens).logits
    assert ours() and torch.equal(alone, among[7:8])


def test_greedy_text_is_the_same_in_fp32():
    model = gpt2(initializer_range=0.2)  # At the default, it repeats its last token.
    prompt = torch.tensor([[464, 3139, 286, 4881, 318]], device=DEVICE)
    options = {"max_new_tokens": 32, "do_sample": False, "pad_token_id": 0}
    expected = model.generate(prompt, **options)
    with simplegemm.enable():
        assert torch.equal(model.generate(prompt, **options), expected)
    assert ours() and len(expected.unique()) > 10
