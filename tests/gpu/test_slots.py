"""The passes that sort a mixture's slots by expert and move their rows, against PyTorch."""

import pytest
import torch
from fused_cases import normal

import simplegemm
from simplegemm.configs import Sm90
from simplegemm.torch_ops.fusion.gates import weighted
from simplegemm.torch_ops.fusion.gathering import gathered_hidden
from simplegemm.torch_ops.fusion.slots import collect, sort_by_expert, spread

from .harness import DEVICE, runs_here

SIZES = [(1, 8, 128), (67, 3, 5), (3000, 3, 2), (0, 2, 4)]  # tokens, slots and experts


@pytest.mark.parametrize(("count", "slots", "experts"), SIZES)
def test_the_sort_is_stable_and_keeps_idle_slots(count, slots, experts):
    chosen = torch.randint(-1, experts + 2, (slots, count), device=DEVICE).mT
    found = sort_by_expert(chosen, experts)
    wanted, order = chosen.flatten().clamp(0, experts - 1).sort(stable=True)
    assert torch.equal(found.experts, wanted)
    assert torch.equal(found.order, order)
    assert torch.equal(found.ends, wanted.bincount(minlength=experts).cumsum(0).int())
    assert torch.equal(found.tokens, order // slots)
    assert torch.equal(found.rows, order.argsort().view(count, slots))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("width", [40, 7])
@pytest.mark.parametrize(("count", "slots", "experts"), SIZES)
def test_rows_move_there_and_back(count, slots, experts, width, dtype):
    chosen = torch.randint(experts, (count, slots), device=DEVICE)
    *_, tokens, rows = sort_by_expert(chosen, experts)
    x = torch.randn(count, width, device=DEVICE, dtype=dtype)
    assert torch.equal(spread(x, tokens, rows), x[tokens])
    # Every partial sum of these is exact in fp32, and few are in 16 bits.
    y = torch.randint(-255, 256, (count * slots, width), device=DEVICE).to(dtype)
    assert torch.equal(collect(y, tokens, rows), y[rows].double().sum(1).to(dtype))


@pytest.mark.parametrize("count", [4200, 4501])
def test_experts_gather_their_tokens_as_they_load_them(count):
    if not runs_here(Sm90):
        pytest.skip("needs a Hopper GPU")
    slots, experts, n, k = 2, 5, 520, 192
    chosen = torch.randint(1, experts, (count, slots), device=DEVICE)
    *_, ends, tokens, _ = sort_by_expert(chosen, experts)
    x, weights = normal(count, k).to(DEVICE), normal(count * slots, 1).to(DEVICE)
    gate_and_up = normal(experts, 2 * n, k, scale=k**-0.5).to(DEVICE)
    gate, up = gate_and_up.chunk(2, 1)
    terms = {"activation": "silu", "epilogue": weighted, "epilogue_args": (weights,)}
    wanted = simplegemm.gemm(x[tokens], up, gate=gate, groups=ends, **terms)
    assert torch.equal(gathered_hidden(x, tokens, gate_and_up, ends, weights, "silu"), wanted)
