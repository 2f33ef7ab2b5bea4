"""`from_pretrained` gives the model that the checkpoint's own library, or dense weights, give."""

import copy
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from tiny_checkpoints import PROJECTIONS, SIZES, edit_config, edit_tensors, logits, tiny, write

from simplegemm import from_pretrained, quantize_activations, switch_layers
from simplegemm.torch_ops.quantized.weight import QuantizedWeight

DATA = Path(__file__).parents[1] / "data/quantized"
LAYER = "model.layers.0.mlp.down_proj"
stock = transformers.AutoModelForCausalLM.from_pretrained


def count_quantized(model):
    return sum(isinstance(each, QuantizedWeight) for each in model.modules())


def assert_near(found, wanted):
    """Each of about 16 operations rounds, and their errors are independent."""
    assert (found - wanted).norm() <= 4 * torch.finfo(found.dtype).eps * wanted.norm()


def assert_saves_whole(model, folder, **options):
    model.save_pretrained(folder, **options)
    again, report = from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert model.state_dict().keys() == again.state_dict().keys()
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert torch.equal(logits(again), logits(model))
    return again


@pytest.mark.parametrize(("name", "count"), [("gptq", 6), ("awq", 7), ("compressed-tensors", 7)])
def test_a_folder_that_a_library_wrote_gives_that_librarys_logits(name, count, tmp_path):
    model, report = from_pretrained(DATA / name, output_loading_info=True)
    assert not any(report.values())
    assert count_quantized(model) == count
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (name == "gptq")
    assert "simplegemm" in repr(model.lm_head)
    assert_near(logits(model), load_file(DATA / "cases.safetensors")[f"{name}/logits"])
    again = assert_saves_whole(model, tmp_path, max_shard_size="10KB")
    assert again.config.quantization_config.source["quant_method"] == name


@pytest.mark.parametrize(
    ("kind", "format", "which", "count"),
    [
        ("gpt2", "gptq", None, 8),
        ("qwen2", "awq", None, 14),
        ("llama", "fp8", rf"1\..*{PROJECTIONS}|lm_head", 8),
        ("mixtral", "gptq", None, 12),
        ("mixtral", "fp8", rf"layers\.1\..*{PROJECTIONS}", 6),  # Layer 0's experts stay dense.
        ("qwen3_moe", "compressed-tensors", None, 12),
        ("deepseek_v3", "fp8", None, 18),
        ("gpt_oss", "mxfp4", None, 4),
    ],
)
def test_a_checkpoint_gives_the_dequantized_models_logits(kind, format, which, count, tmp_path):
    quantized, dense = write(tmp_path, tiny(kind), format, which)
    wanted = logits(stock(dense, dtype=torch.float32))
    model, report = from_pretrained(quantized, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values())
    assert count_quantized(model) == count
    torch.testing.assert_close(logits(model), wanted, rtol=0, atol=2e-5)
    model = from_pretrained(quantized)
    assert model.dtype == torch.float16
    assert_near(logits(model), wanted)
    assert_saves_whole(model, tmp_path / "again")


@pytest.mark.parametrize(
    ("kind", "format", "settings"),
    [("qwen3_moe", "fp8", "FineGrainedFP8Config"), ("gpt_oss", "mxfp4", "Mxfp4Config")],
)
def test_transformers_reads_its_own_formats_the_same_way(kind, format, settings, tmp_path):
    pytest.importorskip("accelerate")
    sizes = {"hidden_size": 256, "moe_intermediate_size": 128, "num_experts": 2}
    model = tiny(kind, num_hidden_layers=1, **sizes if format == "fp8" else {})
    quantized, _ = write(tmp_path, model, format)
    dequantizing = getattr(transformers, settings)(dequantize=True)
    theirs = stock(quantized, dtype=torch.float32, quantization_config=dequantizing)
    ours = from_pretrained(quantized, dtype=torch.float32)
    torch.testing.assert_close(logits(ours), logits(theirs), rtol=0, atol=1e-4)


@pytest.mark.parametrize("kind", ["qwen2", "gpt2", "falcon", "mixtral", "gpt_oss"])
def test_a_switched_model_saves_and_loads(kind, tmp_path):
    model = tiny(kind, torch.bfloat16)
    switch_layers(model.base_model if kind == "mixtral" else model, quantize="int4")
    assert_saves_whole(switch_layers(model), tmp_path)


def test_layers_that_transformers_stores_joined_are_saved_apart_and_refused_joined(tmp_path):
    config = transformers.AutoConfig.for_model("nomic_bert", **SIZES)
    model = transformers.AutoModelForMaskedLM.from_config(config).eval()
    quantized, _ = write(tmp_path, model, "awq", r"Wqkv\.weight")
    with pytest.raises(ValueError, match=r"rearranges .*Wqkv.weight as it loads \(Chunk\)"):
        from_pretrained(quantized, type(model))
    switch_layers(model, quantize="int8").save_pretrained(tmp_path / "again")
    assert torch.equal(logits(from_pretrained(tmp_path / "again", type(model))), logits(model))


def test_fp8_activations_meet_the_stored_blocks_and_save_in_the_one_layout(tmp_path):
    quantized, _ = write(tmp_path, tiny("deepseek_v3", moe_intermediate_size=128), "fp8")
    plain, model = (from_pretrained(quantized, fp8_activations=each) for each in (False, True))
    assert str(model).count("with fp8 activations") == count_quantized(plain) == 18
    layer, x = model.get_submodule("model.layers.0.mlp.up_proj"), torch.randn(5, 160).half()
    weight = plain.model.layers[0].mlp.up_proj.quantized_weight.value.dequantize(torch.float32)
    codes, scales = quantize_activations(x)
    rounded = codes.double() * scales.repeat_interleave(128, 1)[:, :160]
    y = layer(x.requires_grad_())
    assert_near(y, rounded @ weight.double().T)
    assert_near(torch.autograd.grad(y.sum(), x)[0], weight.double().sum(0).expand_as(x))

    # Each of the experts' two products rounds its activations to 3 bits.
    routing = torch.tensor([[2, 0]] * 5), torch.rand(5, 2).half()
    found, wanted = (each.model.layers[1].mlp.experts(x, *routing) for each in (model, plain))
    assert 0 < (found - wanted).norm() < 2 * 2**-4 * wanted.norm()

    before = logits(model)
    # Not the whole model: a cast would round the router's bias, which is fp32.
    model.model.layers[1].mlp.experts.to(torch.float32).to(torch.float16)
    model.load_state_dict(plain.state_dict())
    model.save_pretrained(tmp_path / "again")
    assert torch.equal(logits(from_pretrained(tmp_path / "again")), logits(plain))
    assert torch.equal(logits(from_pretrained(tmp_path / "again", fp8_activations=True)), before)
    with pytest.warns(UserWarning, match="changes nothing"):
        from_pretrained(DATA / "awq", fp8_activations=True)


def test_awqs_scaled_activation_and_autogptqs_biases_are_kept(tmp_path):
    quantized, dense = write(tmp_path, tiny("gpt_neox"), "awq")
    mlp, scales = "gpt_neox.layers.0.mlp", (1 + torch.rand(96)).half()
    edit_tensors(quantized, lambda x: x.update({f"{mlp}.act.scales": scales}))
    edit_tensors(dense, lambda x: x[f"{mlp}.dense_4h_to_h.weight"].div_(scales))
    model = from_pretrained(quantized)
    assert_near(logits(model), logits(stock(dense, dtype=torch.float32)))
    assert_saves_whole(model, tmp_path / "again")

    quantized, _ = write(tmp_path, tiny("llama"), "gptq")
    zeros, ones = torch.zeros(96).half(), torch.ones(64).half()
    biases = {"model.layers.0.mlp.up_proj.bias": zeros, f"{LAYER}.bias": ones}
    edit_tensors(quantized, lambda x: x.update(biases))
    model = assert_saves_whole(from_pretrained(quantized), tmp_path / "biased")
    assert model.model.layers[0].mlp.up_proj.bias is None
    assert torch.equal(model.get_submodule(LAYER).bias, ones)


def test_a_quantized_router_is_dequantized_with_a_warning(tmp_path):
    model = tiny("mixtral", num_local_experts=8)
    quantized, dense = write(tmp_path, model, "gptq", rf"{PROJECTIONS}|gate\.weight")
    with pytest.warns(UserWarning, match="no quantized MixtralTopKRouter"):
        model = from_pretrained(quantized, dtype=torch.float32)
    torch.testing.assert_close(logits(model), logits(stock(dense, dtype=torch.float32)))


def test_options_reach_transformers_and_the_model_generates():
    model = from_pretrained(DATA, subfolder="awq", dtype=torch.bfloat16, use_cache=False)
    assert (model.dtype, model.config.use_cache) == (torch.bfloat16, False)
    assert model.get_submodule(LAYER).quantized_weight.scales.dtype == torch.float16  # as stored
    prompt = torch.tensor([[3, 4, 5]])
    text = copy.deepcopy(model).generate(prompt, max_new_tokens=3, min_new_tokens=3)
    assert text.shape == (1, 6)
    assert count_quantized(from_pretrained(DATA / "awq", transformers.AutoModel)) == 7


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("awq", {"version": "gemv"}, "version='gemv'"),
        ("awq", {"group_size": 64}, r"_proj\.weight: group_size is 64"),
        ("awq", {"quant_method": "bitsandbytes"}, "quant_method is 'bitsandbytes'"),
        ("awq", {"quant_method": "simplegemm", "version": 2}, "version=2"),
        ("awq", {"quant_method": "fp8"}, "has no quantized weights"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        ("gptq", {"dynamic": None}, r"k_proj\.weight: bits is 4"),
        ("gptq", {"dynamic": None, "bits": 3}, "bits=3"),
        ("gptq", {"meta": {"rotation": "hadamard"}}, "rotation='hadamard'"),
        ("compressed-tensors", {"format": "nvfp4-pack-quantized"}, "nvfp4"),
        ("compressed-tensors", {"transform_config": {"config_groups": {"v": {}}}}, "transform"),
        ("compressed-tensors", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(name, settings, message, tmp_path):
    folder = shutil.copytree(DATA / name, tmp_path / name)
    edit_config(folder, **settings)
    with pytest.raises(ValueError, match=message):
        from_pretrained(folder)


def without(part):
    return lambda tensors: [tensors.pop(key) for key in list(tensors) if part in key]


@pytest.mark.parametrize(
    ("kind", "format", "edit", "message"),
    [
        ("llama", "gptq", without(f"{LAYER}.g_idx"), "down_proj.weight: .* lacks g_idx"),
        ("llama", "fp8", without(f"{LAYER}.weight_scale_inv"), "has no scales for it"),
        ("llama", "awq", lambda x: x.update({f"{LAYER}.had_K": torch.ones(1)}), "has had_K"),
        ("mixtral", "awq", without("experts.1.w3"), "experts are missing"),
        ("mixtral", "awq", without("experts.2."), r"is \(2, .* config makes it \(3, "),
    ],
)
def test_tensors_that_cannot_be_read_are_refused(kind, format, edit, message, tmp_path):
    quantized, dense = write(tmp_path, tiny(kind, num_hidden_layers=1), format)
    edit_tensors(quantized, edit)
    with pytest.raises(ValueError, match=message):
        from_pretrained(quantized)


def test_a_16_bit_checkpoint_is_sent_to_switch_layers(tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="call switch_layers"):
        from_pretrained(tmp_path)
