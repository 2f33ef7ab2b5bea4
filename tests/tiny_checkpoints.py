"""Tiny transformers models, and checkpoints of them in each published format."""

import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file

from simplegemm.quantized import quantize

SIZES = {
    "vocab_size": 32,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
MODELS = {
    "llama": {},
    "qwen2": {"tie_word_embeddings": True},
    "gpt2": {},
    "gpt_neox": {},
    "mixtral": EXPERTS,
    "qwen3_moe": {"num_experts": 11, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "gpt_oss": {**EXPERTS, "head_dim": 32},
    "deepseek_v3": {
        "hidden_size": 160,
        "moe_intermediate_size": 192,
        "n_routed_experts": 3,
        "num_experts_per_tok": 2,
        "first_k_dense_replace": 1,
        "n_group": 1,
        "topk_group": 1,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 16,
    },
}


def tiny(kind, dtype=torch.float16, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | MODELS.get(kind, {}) | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.1)
    return model


def logits(model):
    with torch.no_grad():
        return model(torch.arange(16, device=model.device)[None]).logits


def words(codes):
    """4-bit fields along the last axis."""
    octets = codes[..., ::2] | codes[..., 1::2] << 4
    return octets.flatten().view(torch.int32).view(*codes.shape[:-1], -1)


# Each gives a weight's tensors by the endings of their keys, and the weight that they stand for.
def gptq(weight, seed):
    order = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(seed))
    made = quantize(weight[:, order].half(), "int4", group_size=32, zero_point=True)
    (codes, scales, zeros, _), back = made.unpack(), order.argsort()
    tensors = {"qweight": words(codes[:, back]).T, "qzeros": words(zeros.T), "scales": scales.T}
    tensors["g_idx"] = back.int() // 32
    return tensors, made.dequantize(torch.float32)[:, back]


def awq(weight, seed):
    made = quantize(weight.half(), "int4", group_size=32, zero_point=True)
    codes, scales, zeros, _ = made.unpack()
    shuffle = torch.arange(len(weight)).view(-1, 4, 2).mT.flatten()
    tensors = {"qweight": words(codes[shuffle].T), "qzeros": words(zeros[shuffle].T)}
    return tensors | {"scales": scales.T}, made.dequantize(torch.float32)


def compressed_tensors(weight, seed):
    made = quantize(weight, "int4", group_size=32)
    codes, scales, *_ = made.unpack()
    tensors = {"weight_packed": words(codes), "weight_scale": scales}
    return tensors | {"weight_shape": torch.tensor(weight.shape)}, made.dequantize(torch.float32)


def fp8(weight, seed):
    n, k = weight.shape
    scales = (1 + torch.rand(-(-n // 128), -(-k // 128))) / 512
    spread = torch.kron(scales, torch.ones(128, 128))[:n, :k]
    codes = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": scales}, codes.float() * spread


def mxfp4(weight, seed):
    made = quantize(weight.mT, "mxfp4")
    codes, scales, *_ = made.unpack()
    blocks = words(codes).view(torch.uint8).unflatten(-1, (-1, 16))
    return {"_blocks": blocks, "_scales": scales}, made.dequantize(torch.float32).mT


FORMATS = {
    "gptq": (gptq, {"bits": 4, "group_size": 32, "desc_act": True, "checkpoint_format": "gptq_v2"}),
    "awq": (awq, {"bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}),
    "compressed-tensors": (compressed_tensors, {"format": "pack-quantized"}),
    "fp8": (fp8, {"activation_scheme": "dynamic", "weight_block_size": [128, 128]}),
    "mxfp4": (mxfp4, {"modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}),
}
PROJECTIONS = r"(_proj|_mqa|\.w\d|\.c_\w+|dense\w*|query_key_value)\.weight$"


def write(folder, model, format, which=None):
    """Writes folder/quantized, and folder/dense with the same values in fp32. Returns the two."""
    pack, settings = FORMATS[format]
    which = which or (r"experts\.\w+_proj$" if format == "mxfp4" else PROJECTIONS)
    quantized, dense = folder / "quantized", folder / "dense"
    model.save_pretrained(quantized)
    model.save_pretrained(dense)
    stored, wide = {}, load_file(dense / "model.safetensors")
    for key, weight in wide.items():
        if not re.search(which, key):
            stored[key] = weight.clone()
            continue
        turn = torch.t if model.config.model_type == "gpt2" else torch.clone
        # A gate and its up projection see the same inputs, so they have one act-order.
        tensors, values = pack(turn(weight), seed=sum(map(ord, key.rsplit(".", 2)[0])))
        stored |= {key.removesuffix("weight") + name: x.contiguous() for name, x in tensors.items()}
        wide[key] = turn(values).contiguous()
    save_file(stored, quantized / "model.safetensors")
    save_file({key: x.clone() for key, x in wide.items()}, dense / "model.safetensors")
    edit_config(quantized, quant_method=format, **settings)
    return quantized, dense


def edit_config(folder, **settings):
    config = json.loads((folder / "config.json").read_text())
    config.setdefault("quantization_config", {}).update(settings)
    (folder / "config.json").write_text(json.dumps(config))


def edit_tensors(folder, edit):
    """`edit` changes the dict of them in place."""
    tensors = {key: x.clone() for key, x in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")
