"""Small gated MLPs and experts of transformers, and one step of training or inference."""

import importlib

import pytest
import torch

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
EXPERTS, SLOTS = 5, 2


def part(family, name, **options):
    """`part("qwen3_moe", "Qwen3MoeExperts")`, with random weights that keep values near 1."""
    transformers = pytest.importorskip("transformers")
    options = SIZES | {"experts_implementation": "eager"} | options
    if "Experts" in name:
        count = "num_local_experts" if family == "mixtral" else "num_experts"
        options = {count: EXPERTS, "moe_intermediate_size": options["intermediate_size"]} | options
    code = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    module = getattr(code, name)(transformers.AutoConfig.for_model(family, **options))
    for each in module.parameters():
        torch.nn.init.normal_(each, std=each.shape[-1] ** -0.5)
    return module


def inputs_for(module, tokens=7):
    weight = next(module.parameters())
    x = torch.randn(tokens, weight.shape[-1]).to(weight).requires_grad_()
    if weight.ndim == 2:
        return (x,)
    scores = torch.rand(tokens, len(weight))
    scores[:, 1] = 0  # so that this expert is idle
    weights, chosen = scores.topk(SLOTS)
    return x, chosen.to(x.device), weights.to(weight).requires_grad_()


def step(module, inputs):
    """The result, and the gradient of every input and parameter that wants one."""
    y = module(*inputs)
    leaves = [each for each in (*inputs, *module.parameters()) if each.requires_grad]
    grad = torch.arange(y.numel(), device=y.device).sin().view(y.shape).bfloat16().to(y)
    return y, *torch.autograd.grad(y, leaves, grad)
