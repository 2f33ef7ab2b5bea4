"""`switch_layers(model, quantize=...)` gives the model with dequantized weights, in every use."""

import copy
import io
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save
from tiny_checkpoints import logits, tiny
from torch import nn

import simplegemm
from simplegemm import quantize, switch_layers
from simplegemm.torch_ops.quantized.modules import QuantizedLinear, as_gemm_takes
from simplegemm.torch_ops.quantized.weight import QuantizedWeight

SAMPLE = Path(__file__).parents[1] / "data/quantized/layers-1.safetensors"
EXACT = {"rtol": 0, "atol": 0}


def mlp(seed=0, dtype=torch.float16):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(160, 40), nn.GELU(), nn.Linear(40, 10, bias=False)).to(dtype)


def inputs(dtype=torch.float16):
    return torch.randn(2, 3, 160, dtype=dtype, generator=torch.Generator().manual_seed(1))


def with_twin(model, recipe):
    """The quantized model, and a stock one in float64 that has its weights' values."""
    twin = copy.deepcopy(model).double()
    for path, weight in switch_layers(model, quantize=recipe).named_modules():
        if isinstance(weight, QuantizedWeight):
            parent, _, name = path.replace("quantized_", "").rpartition(".")
            as_gemm_takes(twin.get_submodule(parent), name).data.copy_(weight.value.dequantize())
    return model, twin


def assert_near(found, wanted, roundings=4):
    error = (found - wanted).norm()
    assert error <= roundings**0.5 * torch.finfo(found.dtype).eps * wanted.norm()


@pytest.mark.parametrize("format", ["int4", "int8", "fp8", "mxfp4"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_values_and_gradients_are_those_of_the_dequantized_layers(format, dtype):
    model, twin = with_twin(mlp(dtype=dtype), format)
    assert [name for name, _ in model.named_parameters()] == ["0.bias"]
    results = []
    for each, x in ((model, inputs(dtype)), (twin, inputs(dtype).double())):
        y = each(x.requires_grad_()).mul_(2)
        results.append([y, *torch.autograd.grad(y.square().sum(), [x, each[0].bias])])
    for found, wanted in zip(*results, strict=True):
        assert_near(found, wanted, roundings=16 if dtype == torch.float32 else 4)
    assert model(inputs(dtype)[0, 0]).shape == (10,)
    assert model(inputs(dtype)[:0]).shape == (0, 3, 10)


@pytest.mark.parametrize(("kind", "count"), [("qwen2", 14), ("mixtral", 12), ("gpt_oss", 12)])
def test_a_transformers_model_keeps_its_head_and_trains_what_is_left(kind, count):
    model, twin = with_twin(tiny(kind, torch.float32), "int4")
    assert sum(isinstance(each, QuantizedWeight) for each in model.modules()) == count
    assert isinstance(model.lm_head.weight, nn.Parameter)
    twin.set_experts_implementation("eager")
    tokens = torch.arange(16)[None]
    for each in (model, twin):
        each(tokens, labels=tokens).loss.backward()
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(parameter.grad, twin.get_parameter(name).grad.float())
    pickled = io.BytesIO()
    torch.save(model, pickled)
    pickled.seek(0)
    assert torch.equal(logits(torch.load(pickled, weights_only=False)), logits(model))


def test_a_function_chooses_each_weights_format_and_an_error_changes_nothing():
    def recipe(name, weight):
        return quantize(weight, "int8", group_size=32) if name == "2.weight" else None

    model = switch_layers(mlp(), quantize=recipe)
    assert isinstance(model[0].weight, nn.Parameter)
    assert "int8 in groups of 32" in repr(model[2])

    model = mlp()
    model[2].weight.data[0, 0] = torch.nan
    for wrong, message in [
        ("int4", r"2\.weight: .* NaN"),
        ("int3", "quantize is 'int3'"),
        (True, "quantize is True"),
        (lambda name, weight: weight, "gave a Tensor for 0.weight"),
        (lambda name, weight: quantize(weight.T, "int4"), r"give a Quantized of \(40, 160\)"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            switch_layers(model, quantize=wrong)
        assert type(model[0]) is nn.Linear


def test_hooks_stay_and_shared_weights_are_left():
    model, seen = nn.Sequential(*mlp(), nn.Linear(10, 10), nn.Linear(10, 10)).half(), []
    model[4].weight = model[3].weight
    model[0].register_forward_hook(lambda *arguments: seen.append("hook"))
    switch_layers(switch_layers(model), quantize="int4")(inputs())
    assert [isinstance(model[i], QuantizedLinear) for i in (0, 2, 3, 4)] == [1, 1, 0, 0]
    assert seen == ["hook"]


def test_the_weight_can_be_read_as_a_tensor_but_not_written():
    layer = switch_layers(mlp(), quantize="int4")[0]
    wanted = layer.quantized_weight.value.dequantize()
    assert (layer.weight.shape, layer.weight.dtype) == (wanted.shape, wanted.dtype)
    assert torch.equal(inputs() @ layer.weight.T, inputs() @ wanted.T)
    assert torch.equal(torch.cat([layer.weight, wanted]), wanted.repeat(2, 1))
    assert type(layer.weight + 1) is torch.Tensor
    for write in (
        lambda: layer.weight.data.add_(1),
        lambda: layer.weight.detach().zero_(),
        lambda: setattr(layer.weight, "data", wanted),
        lambda: setattr(layer, "weight", nn.Parameter(wanted)),
    ):
        with pytest.raises(RuntimeError, match="cannot be written"):
            write()


def test_a_cast_rounds_only_int4s_scales_and_a_move_keeps_types():
    for format, scales in [("int4", torch.bfloat16), ("int8", torch.float32)]:
        model = switch_layers(mlp(), quantize=format)
        before = model(inputs())
        assert torch.equal(model.cpu().float().half()(inputs()), before)
        weight = model.to(torch.bfloat16)[0].quantized_weight
        assert (weight.dtype, weight.scales.dtype) == (torch.bfloat16, scales)
        assert_near(model(inputs().bfloat16()), before)
        assert model.to("meta")(inputs().bfloat16().to("meta")).shape == before.shape


def test_autocast_runs_an_fp32_model_in_16_bits():
    model, twin = with_twin(mlp(dtype=torch.float32), "int4")
    x = inputs(torch.float32).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        y = model(x)
    y.sum().backward()
    assert (y.dtype, x.grad.dtype, model[0].bias.grad.dtype) == (torch.bfloat16, *[x.dtype] * 2)
    assert_near(y, twin(x.double()))


def test_the_backward_pass_keeps_no_wide_tensor():
    layer, saved = switch_layers(mlp(), quantize="int4")[0], []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        assert layer(inputs().requires_grad_()).requires_grad
    assert not saved


@pytest.mark.parametrize("kind", ["mlp", "experts"])
def test_it_compiles_to_one_graph_with_gradients(kind):
    if kind == "mlp":
        model, x, others = switch_layers(mlp(), quantize="int4"), inputs(), ()
    else:
        model = switch_layers(tiny("gpt_oss").model.layers[0].mlp.experts, quantize="mxfp4")
        x, others = inputs()[0, :, :64], torch.rand(3, 3).half().topk(2)[::-1]
    results = []
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=kind == "mlp")
    for each in (model, compiled):
        y = each(x.requires_grad_(), *others)
        results.append([y, *torch.autograd.grad(y.sum(), [x, *model.parameters()])])
    torch.testing.assert_close(*results, **EXACT)


def test_fuse_puts_a_quantized_gate_into_its_product_unless_gradients_are_wanted(monkeypatch):
    model, twin = with_twin(tiny("llama", mlp_bias=True).model.layers[0].mlp, "int4")
    switch_layers(model, fuse=True)
    x, gated = inputs()[..., :64], []

    def watched(*arguments, **options):
        gated.append("gate" in options)
        return simplegemm.gemm(*arguments, **options)

    monkeypatch.setattr("simplegemm.torch_ops.quantized_product.gemm", watched)
    with torch.no_grad():
        assert_near(model(x), twin(x.double()))
    assert_near(model(x), twin(x.double()))
    assert gated == [True, False] + [False] * 3


def test_function_transforms_see_through_a_layer():
    layer, x = switch_layers(mlp(), quantize="int4")[0], inputs()[0, 0]
    for jacobian in (torch.func.jacrev, torch.func.jacfwd):
        assert torch.equal(jacobian(layer)(x), layer.weight)


def test_a_model_with_nothing_to_quantize_is_warned_of():
    with pytest.warns(UserWarning, match="no layer to quantize"):
        switch_layers(nn.Conv1d(2, 2, 1), quantize="int4")


def test_it_exports():
    model = switch_layers(mlp(), quantize="int4").requires_grad_(False)
    assert torch.equal(torch.export.export(model, (inputs(),)).module()(inputs()), model(inputs()))


def test_linear_takes_a_quantized_weight():
    weight, x = quantize(mlp()[0].weight, "int4"), inputs().requires_grad_()
    simplegemm.linear(x, weight).sum().backward()
    assert_near(x.grad, weight.dequantize().double().sum(0).expand_as(x))
    with pytest.raises(ValueError, match="linear takes x as"):
        simplegemm.linear(x[..., :128], weight)


def test_a_state_dict_loads_in_place_into_another_format_and_onto_meta():
    source = switch_layers(mlp(), quantize="int4")
    state, wanted = source.state_dict(), source(inputs())
    assert save(state)
    same, other = (switch_layers(mlp(seed=1), quantize=each) for each in ("int4", "fp8"))
    empty = switch_layers(mlp().to("meta"), quantize="int4")
    address = same[0].quantized_weight.codes.data_ptr()
    for model in (same, other, empty):
        model.load_state_dict(state, assign=model is empty)
        assert torch.equal(model(inputs()), wanted)
    assert same[0].quantized_weight.codes.data_ptr() == address
    assert (
        other[0].quantized_weight.codes.data_ptr() != state["0.quantized_weight.codes"].data_ptr()
    )


def test_a_state_dict_that_does_not_fit_is_refused():
    model = switch_layers(mlp(), quantize="int4")
    state, key = copy.deepcopy(model.state_dict()), "0.quantized_weight."
    other = {key + name: x for name, x in model[2].quantized_weight.state_dict().items()}
    for wrong, message in [
        (mlp().state_dict(), "Missing key.*0.quantized_weight.codes"),
        (state | {key + "header": state[key + "header"] + 1}, "layout has version 2"),
        (state | {key + "scales": state[key + "scales"][:1]}, "scales has shape"),
        (state | {key + "more": torch.ones(1)}, "Unexpected key.*more"),
        (state | {key + "orders": torch.arange(160)}, "orders must hold"),
        (state | other, r"it is \(10, 40\); the model's is \(40, 160\)"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            model.load_state_dict(wrong)
        torch.testing.assert_close(model.state_dict(), state, **EXACT)


def sample_layers():
    layers = nn.ModuleList(nn.Linear(96, 5, bias=False) for _ in range(4)).half()
    return switch_layers(layers, quantize="int4")


def test_version_1_of_the_stored_layout_still_opens():
    state, layers = load_file(SAMPLE), sample_layers()
    wanted = state.pop("dequantized")
    layers.load_state_dict(state)
    assert torch.equal(torch.stack([each.weight.clone() for each in layers]), wanted)
    assert [each.quantized_weight.format for each in layers] == ["int4", "int8", "fp8", "mxfp4"]
