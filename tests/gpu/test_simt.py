"""The CUDA-core kernel: each edge of its tiles, and that it keeps every bit of its inputs."""

import math

import pytest
import torch

import simplegemm
from simplegemm.configs import Simt
from simplegemm.core.dtypes import FP32, FP64

from .harness import checked_gemm, embedded, operands, random

pytestmark = pytest.mark.skipif(bool(torch.version.hip), reason="Simt is an NVIDIA config")

SMALL = Simt(tile=(64, 64, 16), split_k=1)


@pytest.mark.parametrize(
    ("config", "dtype", "layout"),
    [
        (Simt(tile=(128, 256, 8), split_k=1), FP32, "kn"),
        (Simt(tile=(256, 128, 16), thread_tile=(16, 8), split_k=1, sm75=True), FP32, "mk"),
        (SMALL, FP32, "kk"),
        (Simt(tile=(16, 32, 32), split_k=1), FP32, "mn"),  # a single warp
        (Simt(tile=(64, 64, 8), split_k=1, sm75=True), FP64, "kn"),
        (Simt(tile=(32, 64, 4), thread_tile=(4, 8), split_k=1), FP64, "mk"),
    ],
    ids=str,
)
def test_every_edge_of_a_tile_and_every_count_of_steps(config, dtype, layout):
    tile_m, tile_n, tile_k = config.tile
    for m, n in [(2, 2), (tile_m, tile_n), (2 * tile_m + 1, 3 * tile_n - 1)]:
        for k in [2, tile_k - 1, tile_k, tile_k + 1, 2 * tile_k, 3 * tile_k, 17 * tile_k + 5]:
            a, b = (  # aligned, with NaN beyond every edge
                embedded(each, pad=-each.shape[major == "k"] % 4 + 4, row_major=major == "k")
                for each, major in zip(operands(m, n, k, dtype), layout, strict=True)
            )
            checked_gemm(a, b, config=config)


@pytest.mark.parametrize("tile", [(64, 64, 16), (16, 128, 32)], ids=str)
def test_hopper_adds_a_few_splits_in_the_same_launch(tile):
    a, b = random(2, 20, 512, dtype=FP32), random(2, 131, 512, dtype=FP32)
    for splits in (2, 3, 8):
        config = Simt(tile=tile, split_k=splits)
        steps = simplegemm.plan(a, b, config=config).steps
        assert len(steps) == (1 if torch.cuda.get_device_capability() == (9, 0) else 2)
        checked_gemm(a, b, config=config)
        checked_gemm(a, b, config=config, beta=0.5, bias=random(131, dtype=FP32), activation="relu")


def test_a_product_with_the_identity_keeps_every_bit_even_of_subnormals():
    a = random(100, 96, dtype=FP32)
    a[::2] *= 2.0**-130
    assert torch.equal(simplegemm.gemm(a, torch.eye(96, device="cuda"), config=SMALL), a)


def test_an_infinity_reaches_only_its_own_row():
    a, b = operands(70, 72, 100, FP32)
    a[69, 99] = a[3, 0] = math.inf
    is_finite = simplegemm.gemm(a, b, config=SMALL).isfinite()
    assert not is_finite[[3, 69]].any() and is_finite.sum() == 68 * 72
