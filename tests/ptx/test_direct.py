"""The direct kernel in the emulator: one variant of each kind. tests/gpu has them all."""

import pytest
import torch
from gpu.harness import checked_gemm, embedded, operands, random

from simplegemm.configs import Direct
from simplegemm.configs.direct import MMA_TILE
from simplegemm.core.dtypes import C64, FP16, FP32


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("lanes", [1, 4, 64])
def test_tiny_matrices_with_any_strides(emulated, lanes):
    emulated("sm_90a")
    a, b, c = (embedded(random(70, 3, n, dtype=FP32), offset=1, pad=2) for n in (70, 70, 3))
    config = Direct(tile=(4, 4, 4), stages=1, k_lanes=lanes)
    checked_gemm(a, b, c, config=config)
    checked_gemm(a, b, c, config=config, beta=2, bias=random(3, dtype=FP32), activation="relu")


@pytest.mark.parametrize(("dtype", "tile"), [(FP32, (4, 4, 4)), (FP16, (16, 16, 8))], ids=str)
def test_stages_filled_by_elements_and_by_vectors(emulated, dtype, tile):
    emulated("sm_90a")
    for layout, sizes, lanes in (("kk", (5, 39, 203), 2), ("mn", (12, 68, 203), 1)):
        a, b = operands(*sizes, dtype, layout, (3,))
        config = Direct(tile=tile, stages=2, k_lanes=lanes, split_k=1)
        checked_gemm(a, b, config=config)
        checked_gemm(a, b, config=config, beta=2)


def test_a_conjugated_matrix_by_a_vector(emulated):
    emulated("sm_90a")
    a, b = operands(37, 1, 300, C64)
    config = Direct(tile=(1, 4, 4), k_lanes=16, split_k=1)
    checked_gemm(a.conj(), b, config=config, alpha=1 + 2j)
    checked_gemm(a, b.conj(), config=config, beta=1j)


@pytest.mark.parametrize(("k", "lanes"), [(4, 1), (40, 2)])
def test_a_low_rank_on_turing_s_tensor_cores(emulated, k, lanes):
    emulated("sm_75")
    checked_gemm(*operands(45, 72, k, FP16), config=Direct(tile=MMA_TILE, k_lanes=lanes))
