"""Quantized layers and checkpoints on our kernels. tests/host covers their every branch."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn

from simplegemm import from_pretrained, quantize_activations, switch_layers
from simplegemm.benchmark.check import check

from .harness import DEVICE, random

pytestmark = pytest.mark.xdist_group("pytorch")  # one worker pays for importing the compiler
tiny_checkpoints = pytest.importorskip("tiny_checkpoints")  # It needs transformers.
logits, tiny, write = tiny_checkpoints.logits, tiny_checkpoints.tiny, tiny_checkpoints.write
DATA = Path(__file__).parents[1] / "data/quantized"


def assert_near(found, wanted):
    """Each of about 16 operations rounds, and their errors are independent."""
    error = (found.cpu().double() - wanted).norm()
    assert error <= 4 * torch.finfo(found.dtype).eps * wanted.double().norm()


@pytest.mark.parametrize("mode", ["eager", "default", "reduce-overhead"])
@pytest.mark.parametrize("format", ["int4", "int8", "fp8", "mxfp4"])
def test_a_layer_and_its_inputs_gradient_match_float64(format, mode):
    layer = switch_layers(nn.Linear(288, 72).half(), quantize=format).to(DEVICE)
    weight, run = layer.quantized_weight.value.dequantize(), layer
    if mode != "eager":
        torch.compiler.reset()
        run = torch.compile(layer, fullgraph=True, mode=mode)
    for _ in range(3):  # "reduce-overhead" warms up, records a CUDA graph, then replays it
        torch.compiler.cudagraph_mark_step_begin()
        x, grad = random(3, 5, 288).requires_grad_(), random(3, 5, 72)
        y = run(x)
        check(y, x, weight, bias=layer.bias)
        check(torch.autograd.grad(y, x, grad)[0], grad, weight.mT)


@pytest.mark.parametrize("name", ["gptq", "awq", "compressed-tensors"])
def test_a_folder_that_a_library_wrote_gives_that_librarys_logits(name, tmp_path):
    from safetensors.torch import load_file

    model = from_pretrained(DATA / name).to(DEVICE)
    assert_near(logits(model), load_file(DATA / "cases.safetensors")[f"{name}/logits"])
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(from_pretrained(tmp_path).to(DEVICE)), logits(model))


@pytest.mark.parametrize(
    ("kind", "format"),
    [("gpt_oss", "mxfp4"), ("deepseek_v3", "fp8"), ("mixtral", "gptq"), ("qwen3_moe", "awq")],
)
def test_experts_give_the_dequantized_models_logits(kind, format, tmp_path):
    from transformers import AutoModelForCausalLM

    quantized, dense = write(tmp_path, tiny(kind), format)
    stock = AutoModelForCausalLM.from_pretrained(dense, experts_implementation="eager")
    assert_near(logits(from_pretrained(quantized).to(DEVICE)), logits(stock.double()))


def test_fp8_activations_run_in_layers_and_in_experts(tmp_path):
    quantized, _ = write(tmp_path, tiny("deepseek_v3", moe_intermediate_size=128), "fp8")
    model = from_pretrained(quantized, fp8_activations=True).to(DEVICE).requires_grad_(False)
    layer, x = model.model.layers[0].mlp.up_proj, random(40, 160)
    codes, scales = quantize_activations(x)
    rounded = codes.double() * scales.repeat_interleave(128, 1)[:, :160]
    weight = layer.quantized_weight.value.dequantize(torch.float64)
    assert_near(layer(x), (rounded @ weight.T).cpu())
    # Each of the experts' two products rounds its activations to 3 bits.
    plain, routing = from_pretrained(quantized).to(DEVICE), random(40, 3).topk(2)[::-1]
    found, wanted = (each.model.layers[1].mlp.experts(x, *routing) for each in (model, plain))
    assert (found - wanted).norm() < 2 * 2**-4 * wanted.norm()


def test_a_fused_gate_matches_float64():
    mlp = tiny("llama").model.layers[0].mlp.requires_grad_(False)
    exact, x = copy.deepcopy(mlp).double(), random(3, 64)
    switch_layers(mlp, quantize="int4", fuse=True)
    for name in ("gate_proj", "up_proj", "down_proj"):
        getattr(exact, name).weight.copy_(getattr(mlp, name).weight)
    assert_near(mlp.to(DEVICE)(x), exact(x.cpu().double()))


def test_a_device_map_repacks_each_weight_on_the_gpu():
    pytest.importorskip("accelerate")
    placed = from_pretrained(DATA / "gptq", device_map="auto")
    assert all(each.is_cuda for each in placed.buffers())
    assert torch.equal(logits(placed), logits(from_pretrained(DATA / "gptq").to(DEVICE)))


def test_a_cuda_graph_follows_the_router_and_a_loaded_state():
    block = switch_layers(tiny("mixtral").model.layers[0].mlp, quantize="int4").to(DEVICE)
    other = tiny("mixtral").model.layers[1].mlp
    x, graph = random(1, 4, 64), torch.cuda.CUDAGraph()
    with torch.no_grad():
        block(x)
        with torch.cuda.graph(graph):
            y = block(x)
        x.copy_(random(1, 4, 64))
        block.load_state_dict(switch_layers(other, quantize="int4").state_dict())
        graph.replay()
        assert torch.equal(y, block(x))
