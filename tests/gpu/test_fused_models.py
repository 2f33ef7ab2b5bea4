"""`fuse=True` on our kernels. tests/host/test_fusion.py covers its every branch."""

import copy
from functools import partial

import pytest
import torch
from fused_modules import inputs_for, part, step

from simplegemm import switch_layers

from .harness import DEVICE

SIZES = {"hidden_size": 136, "intermediate_size": 200}  # which fill no tile evenly
KINDS = {
    "llama": partial(part, "llama", "LlamaMLP", mlp_bias=True),
    "gemma": partial(part, "gemma2", "Gemma2MLP"),
    "phi": partial(part, "phi3", "Phi3MLP"),
    "experts": partial(part, "qwen3_moe", "Qwen3MoeExperts"),
}
# Ours rounds in fewer places than stock. A wrong product would be a hundred times further off.
MOST_ERROR_OVER_STOCK = 1.5
needs_graphs = pytest.mark.skipif(bool(torch.version.hip), reason="AMD reads groups on the host")


def pair(kind, dtype=torch.bfloat16, sizes=SIZES):
    stock = KINDS[kind](**sizes).to(DEVICE, dtype)
    ours = switch_layers(copy.deepcopy(stock), fuse=True)
    assert "fused=True" in str(ours)
    return ours, stock


def assert_as_near_to_float64(found, stock, inputs):
    """`found` is a step's results, or the first of them."""
    wide = [x.detach().double().requires_grad_() if x.is_floating_point() else x for x in inputs]
    exact = step(copy.deepcopy(stock).double(), wide)
    for got, rounded, wanted in zip(found, step(stock, inputs), exact, strict=False):
        assert got.dtype == rounded.dtype
        assert (got - wanted).norm() <= MOST_ERROR_OVER_STOCK * (rounded - wanted).norm()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tokens", [9, 150])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_training_and_inference(kind, tokens, dtype):
    ours, stock = pair(kind, dtype)
    inputs = inputs_for(stock, tokens)
    first, again = step(ours, inputs), step(ours, inputs)
    assert_as_near_to_float64(first, stock, inputs)
    assert all(map(torch.equal, first, again))
    with torch.inference_mode():
        y = ours(*inputs)
    assert_as_near_to_float64([y], stock, inputs)


@pytest.mark.parametrize("kind", ["llama", "experts"])
def test_fp32_keeps_its_precision(kind):
    ours, stock = pair(kind, torch.float32)
    inputs = inputs_for(stock, 40)
    for got, wanted in zip(step(ours, inputs), step(stock, inputs), strict=True):
        # Two sums of 200 terms or fewer lie between the input and any result, on each side.
        assert (got - wanted).norm() <= 4 * 200**0.5 * 2**-24 * wanted.norm()


@pytest.mark.parametrize("kind", ["llama", "phi", "experts"])
def test_inductor_compiles_both_passes(kind):
    torch.compiler.reset()
    ours, stock = pair(kind)
    compiled = torch.compile(ours, fullgraph=True, dynamic=True)
    for tokens in (150, 37):
        inputs = inputs_for(stock, tokens)
        assert_as_near_to_float64(step(compiled, inputs), stock, inputs)


@needs_graphs
@pytest.mark.parametrize("kind", ["llama", "experts"])
def test_a_cuda_graph_follows_new_tokens_and_new_routing(kind):
    (ours, stock), graph = pair(kind), torch.cuda.CUDAGraph()
    inputs = inputs_for(stock, 150)
    with torch.cuda.graph(graph):
        found = step(ours, inputs)
    fresh = inputs_for(stock, 150)
    for old, new in zip(inputs, fresh, strict=True):
        old.detach().copy_(new.detach())
    graph.replay()
    assert_as_near_to_float64(found, stock, fresh)


def test_training_takes_less_memory_than_stock():
    peaks = []
    for module in pair("llama", sizes={"hidden_size": 512, "intermediate_size": 2048}):
        inputs = inputs_for(module, 4096)
        for _ in ("which allocates cuBLAS's workspace", "measured"):
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            step(torch.nn.Sequential(*[module] * 4), inputs)
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert peaks[0] < 0.8 * peaks[1]
