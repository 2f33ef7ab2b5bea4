"""`transformers` models with random weights, and one step of each. Nothing is downloaded."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    DynamicCache,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    Qwen3MoeConfig,
    Qwen3MoeForCausalLM,
)

DECODE_CONTEXT = 128  # tokens in the cache
LORA_RANK = 16


class Workload(NamedTuple):
    build: Callable[[int], Any]  # a model of so many layers
    layers: int
    inputs: Callable[[Any], dict[str, Any]]  # the model's arguments
    trains: bool = False
    fuses: bool = False  # the enabled side also has `switch_layers(fuse=True)`


def llama(layers: int) -> nn.Module:
    """Llama 3 8B's sizes."""
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    return LlamaForCausalLM._from_config(
        LlamaConfig(num_hidden_layers=layers, **sizes, **heads), dtype=torch.bfloat16
    )


def qwen3_moe(layers: int) -> nn.Module:
    """Qwen3-30B-A3B's sizes."""
    sizes = {"hidden_size": 2048, "moe_intermediate_size": 768, "vocab_size": 151936}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
    routing = {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
    return Qwen3MoeForCausalLM._from_config(
        Qwen3MoeConfig(num_hidden_layers=layers, **sizes, **heads, **routing), dtype=torch.bfloat16
    )


class Adapted(nn.Module):
    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, LORA_RANK, bias=False, dtype=base.weight.dtype)
        self.up = nn.Linear(LORA_RANK, base.out_features, bias=False, dtype=base.weight.dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.up(self.down(x))


def llama_with_lora(layers: int) -> nn.Module:
    """With an adapter on each of a layer's seven projections."""
    model = llama(layers).requires_grad_(False)
    for parent in list(model.model.layers.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear):
                setattr(parent, name, Adapted(child))
    return model


def bert_large(layers: int) -> nn.Module:
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
    return BertForSequenceClassification(BertConfig(num_hidden_layers=layers, **sizes)).bfloat16()


def gpt2(vocabulary: int, layers: int) -> nn.Module:
    model = GPT2LMHeadModel(GPT2Config(n_layer=layers, vocab_size=vocabulary)).bfloat16()
    model.loss_type = "ForCausalLM"  # Else it logs a warning, which breaks a compiled graph.
    return model


class RewindingCache(DynamicCache):
    """Works as its base does but keeps no new token, so every step has the same shapes."""

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> tuple:
        old = self.layers[layer]
        return torch.cat([old.keys, keys], -2), torch.cat([old.values, values], -2)


def tokens(model: Any, batch: int, length: int) -> Tensor:
    return torch.randint(1, model.config.vocab_size, (batch, length))


def decode(batch: int, model: Any) -> dict[str, Any]:
    config, cache = model.config, RewindingCache()
    shape = (2, batch, config.num_key_value_heads, DECODE_CONTEXT - 1, config.head_dim)
    for layer in range(config.num_hidden_layers):
        DynamicCache.update(cache, *torch.randn(shape, dtype=model.dtype), layer)
    return {"input_ids": tokens(model, batch, 1), "past_key_values": cache}


def prefill(length: int, model: Any) -> dict[str, Any]:
    return {"input_ids": tokens(model, 1, length), "use_cache": False, "logits_to_keep": 1}


def text(batch: int, length: int, model: Any) -> dict[str, Any]:
    given = tokens(model, batch, length)
    return {"input_ids": given, "labels": given, "use_cache": False}


def sentences(batch: int, length: int, model: Any) -> dict[str, Any]:
    return {"input_ids": tokens(model, batch, length), "labels": torch.randint(2, (batch,))}


WORKLOADS = {
    **{f"decode-{size}": Workload(llama, 32, partial(decode, size)) for size in (1, 16, 64)},
    "prefill": Workload(llama, 32, partial(prefill, 2048)),
    "train": Workload(llama, 8, partial(text, 2, 2048), trains=True),
    "lora": Workload(llama_with_lora, 8, partial(text, 1, 2048), trains=True),
    "bert-large": Workload(bert_large, 24, partial(sentences, 16, 512), trains=True),
    "gpt2": Workload(partial(gpt2, 50257), 12, partial(text, 8, 1024), trains=True),
    "gpt2-padded": Workload(partial(gpt2, 50304), 12, partial(text, 8, 1024), trains=True),
    "moe-prefill": Workload(qwen3_moe, 8, partial(prefill, 4096), fuses=True),
    **{f"moe-decode-{n}": Workload(qwen3_moe, 8, partial(decode, n), fuses=True) for n in (1, 64)},
    "moe-train": Workload(qwen3_moe, 4, partial(text, 2, 2048), trains=True, fuses=True),
}
WORKLOADS |= {f"{x}-fused": WORKLOADS[x]._replace(fuses=True) for x in ("prefill", "train")}
