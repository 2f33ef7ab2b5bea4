"""Makes this folder's files with each format's own library. See README.md."""

import importlib.util
import sys
import tempfile
from pathlib import Path
from types import ModuleType

import torch
from safetensors.torch import load_file, save_file

HERE = Path(__file__).parent
N, K = 32, 128


def without_init(*packages):
    """These archived packages import parts of transformers that are gone. Packing needs none."""
    for name in packages:
        folder = importlib.util.find_spec(name).submodule_search_locations
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = list(folder)


def case(name, tensors, weight):
    """The library's N x K weight is kept as its product with a probe, which is much smaller."""
    k = weight.shape[-1]
    probe = torch.arange(1, k + 1, dtype=torch.float64).square().sin()
    tensors = {**tensors, "probed": weight.double() @ probe, "rounded_as": weight.new_zeros(1)}
    return {f"{name}/{key}": each.detach().contiguous().clone() for key, each in tensors.items()}


def on_grid(bits, group_size, k=K, act_order=False, lowest_zero=0):
    """A layer that the packers can round without loss, with its N x groups scales and zeros."""
    g_idx = torch.arange(k, dtype=torch.int32) // (k if group_size == -1 else group_size)
    shape = (N, int(g_idx[-1]) + 1)
    g_idx = g_idx[torch.randperm(k)] if act_order else g_idx
    scales = ((torch.rand(shape) + 0.5) / 64).half().float()
    zeros = torch.randint(lowest_zero, 2**bits, shape).float()
    zeros[3, 0], zeros[4, 0] = lowest_zero, 2**bits - 1
    layer = torch.nn.Linear(k, N, bias=False)
    layer.weight.data = (torch.randint(2**bits, (N, k)) - zeros[:, g_idx]) * scales[:, g_idx]
    return layer, scales, zeros, g_idx


def gptqmodel_cases():
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    for name, bits, group_size, k, act_order in [
        ("gptq 4 v1", 4, 32, K, False),
        ("gptq 4 v2 act-order", 4, 64, K, True),
        ("gptq 4 v1 ragged act-order", 4, 64, 160, True),
        ("gptq 8 v1 row", 8, -1, 64, False),
        ("gptq 8 v2", 8, 32, 64, False),
    ]:
        layer, scales, zeros, g_idx = on_grid(bits, group_size, k, act_order)
        packed = TorchLinear(bits, group_size, False, act_order, k, N, register_buffers=True)
        packed.pack_original(layer, scales, zeros, g_idx)
        packed._init_wf_unsqueeze_buffers()
        weight = packed.dequantize_weight().T
        torch.testing.assert_close(weight, layer.weight.half())
        if "v1" in name:
            convert_gptq_v2_to_v1_format_module(packed, QuantizeConfig(bits=bits))
        names = ("qweight", "qzeros", "scales", "g_idx")
        yield case(name, {each: getattr(packed, each) for each in names}, weight)


def auto_gptq_cases():
    without_init("auto_gptq")
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    # AutoGPTQ cannot store a zero point of 0: it overwrites the rest of its word.
    layer, scales, zeros, g_idx = on_grid(4, 32, act_order=True, lowest_zero=1)
    packed = QuantLinear(4, 32, K, N, bias=False)
    packed.pack(layer.half(), scales, zeros, g_idx)
    yield case("gptq 4 v1 autogptq", packed.state_dict(), packed(torch.eye(K).half()).T)


def awq_cases():
    without_init("awq")
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    layer, scales, zeros, _ = on_grid(4, 32)
    packed = WQLinear_GEMM.from_linear(layer, 4, 32, scales=scales.T, zeros=zeros.T)
    weight = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, 32).T
    yield case("awq 4", packed.state_dict(), weight)


def calibrate(layer):
    """Sets the scales and zero points of a layer of compressed-tensors from its extremes."""
    from compressed_tensors.quantization.utils import calculate_qparams

    args, weight = layer.quantization_scheme.weights, layer.weight.data
    rows, columns = {
        "tensor": weight.shape,
        "channel": (1, weight.shape[1]),
        "group": (1, args.group_size),
        "block": args.block_structure,
    }[args.strategy]
    pool = torch.nn.MaxPool2d((rows, columns), ceil_mode=True)
    scale, zero = calculate_qparams(-pool(-weight[None])[0], pool(weight[None])[0], args)
    layer.weight_scale.data = scale.reshape(layer.weight_scale.shape).to(layer.weight_scale.dtype)
    if hasattr(layer, "weight_zero_point"):
        layer.weight_zero_point.data = zero.reshape(layer.weight_zero_point.shape)


def compressed_tensors_cases():
    from compressed_tensors.compressors.base import compress_module, decompress_module
    from compressed_tensors.quantization import (
        QuantizationScheme,
        initialize_module_for_quantization,
    )

    for name, n, k, form, weights in [
        ("4", 20, K, "pack", {"num_bits": 4, "group_size": 32}),
        ("4 zeros", 20, K, "pack", {"num_bits": 4, "group_size": 64, "symmetric": False}),
        ("4 row", 20, 100, "pack", {"num_bits": 4, "strategy": "channel"}),
        ("8 zeros", 18, 64, "pack", {"num_bits": 8, "group_size": 32, "symmetric": False}),
        ("8 unpacked", 16, 64, "int", {"num_bits": 8, "strategy": "channel", "symmetric": False}),
        ("8 fp8 tensor", 16, 64, "float", {"type": "float", "strategy": "tensor"}),
        ("8 fp8 row", 16, 64, "float", {"type": "float", "strategy": "channel"}),
        ("4 mxfp4", 16, 64, "mxfp4-pack", {"type": "float", "num_bits": 4, "group_size": 32}),
    ]:
        weights |= {"scale_dtype": torch.uint8, "zp_dtype": torch.uint8} if "mx" in form else {}
        scheme = QuantizationScheme(targets=["Linear"], weights=weights, format=f"{form}-quantized")
        layer = torch.nn.Linear(k, n, bias=False, dtype=torch.bfloat16)
        layer.weight.data = (torch.randn(n, k) * torch.rand(n, 1) + torch.randn(n, 1)).bfloat16()
        initialize_module_for_quantization(layer, scheme)
        calibrate(layer)
        compress_module(layer)
        tensors = layer.state_dict()
        decompress_module(layer)
        yield case(f"compressed-tensors {name}", tensors, layer.weight)


def old_compressed_tensors_cases():
    """Later versions dropped act-order, which many published checkpoints use."""
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs

    args = QuantizationArgs(num_bits=4, group_size=32, actorder="group")
    layer, scales, _, g_idx = on_grid(4, 32, act_order=True)
    compressor, scales = PackedQuantizationCompressor(), scales.half()
    tensors = compressor.compress_weight(layer.weight.data, scales, args, g_idx=g_idx)
    tensors |= {"weight_scale": scales, "weight_g_idx": g_idx}
    yield case(
        "compressed-tensors 4 act-order", tensors, compressor.decompress_weight(tensors, args)
    )


def torchao_cases():
    """transformers packs MXFP4 only on a GPU. So torchao packs, and transformers must agree."""
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    weights = (torch.randn(2, 16, 96) * torch.rand(2, 16, 1)).bfloat16()
    packed = MXTensor.to_mx(weights, torch.float4_e2m1fn_x2, 32)
    blocks = packed.qdata.view(torch.uint8).reshape(2, 16, 3, 16)
    scales = packed.scale.view(torch.uint8).reshape(2, 16, 3)
    weight = convert_moe_packed_tensors(blocks, scales).mT
    assert torch.equal(weight, packed.dequantize(torch.bfloat16))
    yield case("mxfp4", {"blocks": blocks, "scales": scales}, weight)


def tiny_llama(dtype, tied):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 16}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0}
    config = LlamaConfig(**sizes, **heads, tie_word_embeddings=tied, initializer_range=0.15)
    return LlamaForCausalLM(config).to(dtype)


def keep(name, folder, model):
    """Moves the files that a loader reads here, and records the library's own logits."""
    (HERE / name).mkdir(exist_ok=True)
    for path in [folder / "config.json", *folder.glob("model*.safetensors*")]:
        (HERE / name / path.name).write_bytes(path.read_bytes())
    with torch.no_grad():
        return {f"{name}/logits": model(torch.arange(16)[None]).logits}


def gptqmodel_folders():
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({str(i): i for i in range(16)}, "0"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2")
    texts = [torch.randint(16, (64,)).tolist() for _ in range(8)]
    texts = [{"input_ids": ids, "attention_mask": [1] * 64} for ids in texts]
    mixed = {r"-:.*o_proj": {}, r"+:.*k_proj": {"bits": 8, "group_size": 64}}
    for name, options, backend in [
        ("gptq", {"desc_act": True, "act_group_aware": False, "dynamic": mixed}, BACKEND.TORCH),
        ("awq", {"quant_method": "awq", "format": "gemm"}, BACKEND.TORCH_AWQ),
    ]:
        with tempfile.TemporaryDirectory() as dense, tempfile.TemporaryDirectory() as saved:
            tiny_llama(torch.float16, tied=name == "gptq").save_pretrained(dense)
            tokenizer.save_pretrained(dense)
            config = QuantizeConfig(
                bits=4, group_size=32, sym=False, device="cpu", offload_to_disk=False, **options
            )
            model = GPTQModel.load(dense, config, dtype=torch.float16)
            model.quantize(texts, backend=backend)
            model.save(saved)
            loaded = GPTQModel.load(saved, device="cpu", backend=backend, dtype=torch.float16)
            yield keep(name, Path(saved), loaded)


def compressed_tensors_folders():
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from transformers import AutoModelForCausalLM

    groups = {
        "attention": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32}},
        "keys": {
            "targets": ["re:.*k_proj"],
            "weights": {"num_bits": 8, "strategy": "channel", "symmetric": False},
        },
    }
    model = tiny_llama(torch.bfloat16, tied=False)
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for layer in model.modules():
        if hasattr(layer, "quantization_scheme"):
            calibrate(layer)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    with tempfile.TemporaryDirectory() as saved:
        model.save_pretrained(saved, max_shard_size="12KB")
        compressor.update_config(saved)
        yield keep("compressed-tensors", Path(saved), AutoModelForCausalLM.from_pretrained(saved))


if __name__ == "__main__":
    path = HERE / "cases.safetensors"
    cases = load_file(path) if path.exists() else {}
    for maker in sys.argv[1:]:
        torch.manual_seed(0)
        for made in globals()[maker]():
            cases |= made
    save_file({key: each.clone() for key, each in cases.items()}, path)
