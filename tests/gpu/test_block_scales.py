"""fp8 with a scale for each 1 x 128 of A and 128 x 128 of B."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch

import simplegemm
from simplegemm import gemm, quantize_activations, selection
from simplegemm.configs import Sm90
from simplegemm.core import device
from simplegemm.core.dtypes import E4M3, E5M2
from simplegemm.nvidia.planner import normalize

from .harness import DEVICE, embedded, random, runs_here
from .quantized_harness import assert_within, block_product, block_scaled, checked_blocks

pytestmark = pytest.mark.skipif(bool(torch.version.hip), reason="AMD GPUs round to 16 bits first")


@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        *((1, 129, 128), (3, 8, 129), (130, 200, 400), (64, 520, 1024), (300, 1000, 777)),
        *((4096, 7168, 2048), (128, 4096, 7168), (64, 24576, 1536), (4, 7168, 16384)),
    ],
)
def test_any_size_in_every_family(family, m, n, k):
    checked_blocks(*block_scaled(m, n, k), config=family)


def test_every_kernel_and_way_to_split_k(family):
    a, b, scale_a, scale_b = given = block_scaled(270, 424, 1100)
    problem = simplegemm.plan(a, b, scale_a=scale_a, scale_b=scale_b, config=family).problem
    problem, gpu = normalize(problem)[0], device.describe(torch.cuda.current_device())
    configs = selection.survey(problem, gpu, family)[1].configs
    runnable = [each for each in configs if each.why_not(problem, gpu) is None]
    for config in runnable[:: 1 + len(runnable) // 60]:
        checked_blocks(*given, config=config)


@pytest.mark.parametrize(
    "config",
    [
        Sm90(tile=(128, 128, 128), schedule="cooperative", cluster=(2, 2)),
        Sm90(tile=(128, 128, 128), schedule="cooperative", cluster=(1, 1, 3)),
        Sm90(tile=(128, 128, 128), schedule="cooperative", stream_k=True),
        Sm90(tile=(128, 128, 128), schedule="cooperative", split_k=4, stream_k=False),
        Sm90(tile=(256, 128, 128), schedule="cooperative"),
        Sm90(tile=(64, 96, 256), schedule="pingpong"),
        Sm90(tile=(16, 64, 256), schedule="cluster_k", split_k=3),
        Sm90(tile=(128, 64, 128), schedule="cluster_k", split_k=2),
    ],
    ids=str,
)
def test_an_edge_tile_that_straddles_two_blocks(config):
    if not runs_here(Sm90):
        pytest.skip("needs Hopper")
    checked_blocks(*block_scaled(300, 296, 1100), config=config)


def test_any_strides_with_nan_around_them(family):
    given = block_scaled(70, 260, 300, E5M2)
    for view in ({"pad": 3}, {"step": 2, "offset": 1}, {"row_major": False}):
        c = embedded(random(70, 260, dtype=torch.bfloat16), **view)
        checked_blocks(*(embedded(each, **view) for each in given), c, config=family)


def test_blocks_on_one_side_only(family):
    a, b, scale_a, scale_b = block_scaled(20, 260, 300)
    rows = torch.rand(260, 1, device=DEVICE)
    for scales in [(scale_a, None), (scale_a, rows), (scale_a[:, :1], scale_b), (rows[0], scale_b)]:
        checked_blocks(a, b, *scales, config=family)


def test_batches(family):
    a, b, scale_a, scale_b = block_scaled(20, 130, 256, batch=(3,))
    checked_blocks(a, b, scale_a, scale_b, config=family)
    checked_blocks(a, b[0], scale_a, scale_b[0], config=family)
    checked_blocks(a[0], b, scale_a[0], scale_b[1], config=family)


@pytest.mark.parametrize("rows", [9, 400])
@pytest.mark.parametrize("is_gated", [False, True])
def test_experts_with_a_bias_and_a_gate(family, rows, is_gated):
    a, _, scale_a, _ = block_scaled(rows, 1, 300)
    _, b, _, scale_b = block_scaled(1, 200, 300, batch=(4,))
    _, gate, _, scale_gate = block_scaled(1, 200, 300, batch=(4,))
    bias, ends = random(4, 200, dtype=torch.float32), [2, 2, rows // 2 + 1, rows]
    terms = {"gate": gate, "scale_gate": scale_gate, "activation": "relu"} if is_gated else {}
    if isinstance(family, Sm90):
        family = replace(family, schedule="cooperative" if rows > 100 else "cluster_k")
    groups = torch.tensor(ends, dtype=torch.int32, device=DEVICE)
    c = gemm(
        a, b, scale_a=scale_a, scale_b=scale_b, bias=bias, groups=groups, config=family, **terms
    )
    for group, (begin, end) in enumerate(pairwise([0, *ends])):
        own, scales = a[begin:end], scale_a[begin:end]
        x, error = block_product(own, b[group], scales, scale_b[group])
        x, error = x + bias[group], error + 2**-23 * bias[group].abs()
        if is_gated:
            g, g_error = block_product(own, gate[group], scales, scale_gate[group])
            x, error = x * g.relu(), error * (g.abs() + g_error) + g_error * x.abs()
        assert_within(c[begin:end], x, error)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(1, 1), (5, 128), (2, 19, 1000), (70, 300)], ids=str)
def test_activations_are_quantized_as_in_float64(shape, dtype):
    x = random(*shape, dtype=dtype) * 30 ** torch.rand(*shape[:-1], 1, device=DEVICE).to(dtype)
    x[..., 128:256] = 0
    for view in (x, embedded(x, offset=1), embedded(x, row_major=False)):
        codes, scales = quantize_activations(view)
        largest = torch.stack([part.abs().amax(-1) for part in x.double().split(128, -1)], -1)
        torch.testing.assert_close(scales.double(), largest / 448, rtol=2**-23, atol=2**-126)
        exact = x.double() / scales.double().repeat_interleave(128, -1)[..., : shape[-1]]
        assert torch.equal(codes.float(), exact.float().to(E4M3.torch).float())


def test_a_nan_among_the_activations_spoils_only_its_row():
    x, (_, b, _, scale_b) = random(6, 256), block_scaled(1, 130, 256)
    x[2, 200] = torch.nan
    a, scale_a = quantize_activations(x)
    spoiled = gemm(a, b, scale_a=scale_a, scale_b=scale_b).isnan()
    assert spoiled[2].all() and spoiled.sum() == 130
