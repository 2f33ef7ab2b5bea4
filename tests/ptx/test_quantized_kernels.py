"""Quantized operands on one kernel of each kind. tests/gpu has every format and tile."""

import pytest
import torch
from gpu import test_block_scales as on_gpu
from gpu.harness import random
from gpu.quantized_harness import block_scaled, checked_blocks, checked_product, weight

from simplegemm.configs import Sm80, Sm89, Sm90, WeightOnly


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("target", "config", "options"),
    [
        ("sm_90a", WeightOnly((32, 128, 128), split_k=3, in_cluster=True), {"zero_point": True}),
        ("sm_90a", WeightOnly((32, 64, 128), sliced_k=1, stream_k=True), {"format": "fp8"}),
        ("sm_80", WeightOnly((8, 32, 128), split_k=1), {"format": "mxfp4"}),
        ("sm_80", Sm80((32, 32, 32), split_k=1), {"format": "int8", "permuted": True}),
    ],
    ids=["wgmma", "stream-K", "mma", "dequantized first"],
)
def test_a_quantized_weight(emulated, target, config, options):
    emulated(target)
    checked_product(
        random(35, 712), weight(152, 712, dtype=torch.float16, **options), config=config
    )


@pytest.mark.parametrize(
    ("target", "config"),
    [
        ("sm_90a", Sm90((64, 96, 256), schedule="pingpong", split_k=1)),
        ("sm_89", Sm89((64, 64, 128), split_k=1)),
    ],
    ids=["wgmma", "mma"],
)
def test_block_scales(emulated, target, config):
    emulated(target)
    checked_blocks(*block_scaled(70, 296, 600), config=config)


def test_activations_are_quantized(emulated):
    emulated("sm_89")
    on_gpu.test_activations_are_quantized_as_in_float64((2, 19, 1000), torch.bfloat16)
