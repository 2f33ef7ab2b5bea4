"""The mma.sync kernel: each atom, each way of loading it, and the Turing launcher."""

from dataclasses import replace

import pytest
import torch

import simplegemm
from simplegemm.configs import Sm75, Sm80, Sm89
from simplegemm.core.dtypes import BF16, E4M3, E5M2, FP16, FP32, FP64, INT8

from .harness import checked_gemm, embedded, operands, random, runs_here

pytestmark = pytest.mark.skipif(bool(torch.version.hip), reason="mma.sync is NVIDIA's")


def whole(config):
    """With no split-K, so that one kernel is all there is to compile."""
    if not runs_here(type(config)):
        pytest.skip(f"this GPU cannot run {type(config).__name__}")
    return replace(config, split_k=1)


def padded(matrix, row_major=True):
    """Aligned whatever its size, with NaN beyond every edge."""
    return embedded(matrix, pad=-matrix.shape[int(row_major)] % 16 + 16, row_major=row_major)


@pytest.mark.parametrize(
    ("config", "dtype", "layout", "precision"),
    [
        (Sm75(tile=(128, 256, 32)), FP16, "mn", None),
        (Sm75(tile=(16, 64, 128)), INT8, "kk", None),
        (Sm80(tile=(256, 128, 32), stages=2), BF16, "kn", None),
        (Sm80(tile=(16, 16, 32), stages=8), FP16, "mn", None),
        (Sm80(tile=(128, 128, 64)), INT8, "kk", None),
        (Sm80(tile=(128, 128, 16)), FP32, "mk", "tf32"),
        (Sm80(tile=(16, 64, 64)), FP32, "mn", "tf32"),
        (Sm80(tile=(128, 128, 16)), FP64, "kn", None),
        (Sm80(tile=(32, 16, 8)), FP64, "mk", None),
        (Sm89(tile=(64, 128, 16)), FP64, "kn", None),  # Ampere's atom, on any GPU
        (Sm89(tile=(128, 128, 128)), E5M2, "kk", None),
        (Sm89(tile=(128, 256, 64)), E4M3, "kk", "fast"),
    ],
    ids=str,
)
def test_every_edge_of_a_tile_and_every_depth_of_the_pipeline(config, dtype, layout, precision):
    config, (tile_m, tile_n, tile_k) = whole(config), config.tile
    sizes = [(2, 2), (tile_m, tile_n), (2 * tile_m + 1, 3 * tile_n - 1)]
    depths = [2, tile_k - 1, tile_k + 1, 17 * tile_k + 5, *range(tile_k, 10 * tile_k, tile_k)]
    for m, n in sizes:
        for k in depths:
            a, b = map(padded, operands(m, n, k, dtype), (major == "k" for major in layout))
            checked_gemm(a, b, config=config, precision=precision)


def test_fp8_types_mix_and_their_sums_are_promoted():
    config = whole(Sm89(tile=(64, 64, 128)))
    a, b = random(100, 8192, dtype=E4M3), random(200, 8192, dtype=E5M2)
    checked_gemm(a, b, config=config, out_dtype=FP32)
    c = simplegemm.gemm(a.fill_(1 / 32), b.fill_(3), out_dtype=torch.float32, config=config)
    assert (c == 768).all()


def test_tf32_rounds_to_nearest():
    config, ulp = whole(Sm80(tile=(128, 128, 16))), 2**-10
    values = torch.tensor([1 + 0.75 * ulp, 1 + 0.25 * ulp, -1 - 0.75 * ulp, 3], device="cuda")
    rounded = torch.tensor([1 + ulp, 1, -1 - ulp, 3], device="cuda")
    identity = torch.eye(4, device="cuda")
    for a, b in ((values.diag(), identity), (identity, values.diag())):
        c = simplegemm.gemm(a.T, b, precision="tf32", config=config)
        assert torch.equal(c, rounded.diag())


@pytest.mark.parametrize(("draw", "layout"), [(torch.randn, "kn"), (torch.rand, "kk")])
def test_fp16x3_is_as_accurate_as_cublas_fp32(draw, layout):
    a, b = draw(1024, 4096, device="cuda"), draw(1024, 4096, device="cuda")
    b = b if layout == "kk" else b.T.contiguous().T
    exact = a.double() @ b.double().T
    ours = checked_gemm(a, b, precision="fp16x3", config=whole(Sm80(tile=(128, 128, 64))))
    assert (ours - exact).norm() <= 1.1 * (a @ b.T - exact).norm()


def test_turing_rounds_to_bf16_as_the_missing_instruction_would():
    """Sums from 256 to 512 fall on every kind of tie."""
    a = torch.zeros(128, 16, dtype=torch.int8, device="cuda")
    a[:, 0], a[:, 1] = torch.arange(128), 127
    b = torch.zeros(64, 16, dtype=torch.int8, device="cuda")
    b[:, 0], b[:, 1] = torch.arange(-32, 32), torch.arange(64) % 5 - 2
    scale = torch.ones(128, 1, device="cuda")
    scale[:3, 0] = torch.tensor([torch.nan, torch.inf, 3e38])
    config = whole(Sm75(tile=(64, 64, 128)))
    for activation, function in ((None, torch.clone), ("relu", torch.relu)):
        c = simplegemm.gemm(
            a, b, scale_a=scale, activation=activation, out_dtype=torch.bfloat16, config=config
        )
        expected = function((a.float() @ b.float().T) * scale).bfloat16()
        torch.testing.assert_close(c, expected, rtol=0, atol=0, equal_nan=True)
