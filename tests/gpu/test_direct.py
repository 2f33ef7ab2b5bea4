"""The direct kernel: every tile, layout and way of sharing K, on any strides."""

from dataclasses import replace

import fused_cases
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import simplegemm
from simplegemm.configs import Direct, Sm75, for_device
from simplegemm.configs.direct import MMA_TILE, STAGED_TILES, TILES, WARP_TILES
from simplegemm.core.device import describe
from simplegemm.core.dtypes import BF16, C64, C128, E4M3, E5M2, FP16, FP32, FP64, INT8

from .harness import checked_gemm, embedded, operands, random, random_scale, supports

pytestmark = pytest.mark.skipif(bool(torch.version.hip), reason="NVIDIA's GPUs only")

DTYPES = (FP16, BF16, E4M3, INT8, FP32, FP64, C64, C128)
KERNELS = [(dtype, tile) for dtype in DTYPES for tile in TILES[dtype.size]]
STAGED_KERNELS = [(dtype, tile) for dtype, tiles in STAGED_TILES.items() for tile in tiles]
# Batch, M, N, K, type and layout.
THIN_PRODUCTS = [
    ((10_000,), 3, 3, 3, FP32, "kk"),
    ((1000,), 16, 16, 16, FP32, "kk"),
    ((1000,), 8, 8, 8, FP64, "kk"),
    ((10_000,), 4, 4, 4, BF16, "kk"),
    ((10_000,), 2, 2, 2, C64, "kk"),
    ((1000,), 1, 1, 128, FP32, "kk"),
    ((10_000,), 3, 1, 3, FP32, "kk"),
    ((200,), 32, 32, 32, FP32, "kk"),
    ((), 100_000, 16, 16, BF16, "kk"),
    ((), 100_000, 3, 3, FP32, "kk"),
    ((), 3, 3, 100_000, FP32, "mn"),
    ((), 1000, 1000, 1, FP64, "kk"),
    ((), 1, 1, 1_000_000, FP32, "kk"),
    ((), 1, 1024, 1024, FP32, "kn"),
    ((), 1, 1024, 1024, C64, "kk"),
    ((), 1, 5027, 768, BF16, "kn"),
    ((), 9, 1031, 517, FP32, "kk"),
    ((4001,), 12, 20, 28, FP32, "kn"),  # enough to read ahead
    ((), 512, 1024, 4, BF16, "kk"),
]


def needs(dtype):
    if not supports(for_device(), dtype):
        pytest.skip(f"this GPU has no {dtype}")


@pytest.mark.parametrize("product", THIN_PRODUCTS, ids=str)
def test_the_config_that_is_picked_gives_the_same_right_bits_each_time(product):
    batch, m, n, k, dtype, layout = product
    needs(dtype)
    a, b = operands(m, n, k, dtype, layout, batch)
    c = checked_gemm(a, b, config=Direct())
    assert torch.equal(simplegemm.gemm(a, b, config=Direct()), c)
    assert simplegemm.plan(a, b, config=Direct()).workspace_bytes < a.nbytes / 16


@pytest.mark.parametrize("layout", ["kk", "kn", "mk", "mn", "odd"])
@pytest.mark.parametrize(("dtype", "tile"), KERNELS, ids=str)
def test_every_variant_with_every_way_to_share_k(dtype, tile, layout):
    needs(dtype)
    if layout != "kk" and (tile == MMA_TILE or layout != "odd" and tile[1] == 1):
        pytest.skip("this tile has no such variant")
    m, n, k = (11, 45, 203) if layout == "odd" else (24, 56, 208)
    a, b = operands(m, n, k, dtype, "kn" if layout == "odd" else layout, (2,))
    for lanes, splits in ((1, 1), (4, 1), (2, 3), (4 if tile == MMA_TILE else 64, 1)):
        config = Direct(tile=tile, stages=1, k_lanes=lanes, split_k=splits)
        checked_gemm(a, b, config=config)
        checked_gemm(a, b, config=config, alpha=2, beta=-3)


@pytest.mark.parametrize(("dtype", "tile"), STAGED_KERNELS, ids=str)
def test_every_staged_variant_in_every_layout(dtype, tile):
    on_tensor_cores = tile in WARP_TILES
    if describe(0).capability < ((9, 0) if on_tensor_cores and dtype.size >= 8 else (8, 0)):
        pytest.skip("this GPU lacks the instructions")
    precision = "tf32" if on_tensor_cores and dtype is FP32 else None
    for layout, (batch, m, n, k), lanes, splits in (
        ("kk", (37, 5, 7, 3), 1, 1),
        ("kn", (2, 11, 145, 203), 1, 1),
        ("mn", (3, 68, 12, 99), 1, 2),  # in vectors
        ("mk", (3, 70, 9, 403), 2, 3),
        ("mn", (1, 17, 6, 150), 2 if dtype is C128 else 4, 1),
    ):
        a, b = operands(m, n, k, dtype, layout, (batch,))
        config = Direct(tile=tile, stages=2, k_lanes=lanes, split_k=splits)
        checked_gemm(a, b, config=config, precision=precision)
        checked_gemm(a, b, config=config, precision=precision, alpha=2, beta=-3)


@pytest.mark.parametrize("config", [Direct(k_lanes=1), Direct(k_lanes=4), Direct(split_k=2)])
@pytest.mark.parametrize(("m", "n"), [(8, 40), (40, 8), (5, 3)])
def test_every_term_of_the_epilogue(config, m, n):
    a, b = operands(m, n, 72, INT8, batch=(3,))
    scales = {
        "scale_a": random_scale(3, m, 1, dtype=INT8),
        "scale_b": random_scale(n, 1, dtype=INT8),
    }
    terms = {"alpha": 0.5, "beta": 2, "bias": random(n, dtype=FP32), "activation": "gelu"}
    checked_gemm(a, b, config=config, out_dtype=FP16, **scales, **terms)


@pytest.mark.parametrize("config", [Direct(k_lanes=1), Direct(k_lanes=4), Direct(split_k=2)])
@pytest.mark.parametrize(("m", "n", "k"), [(8, 40, 16), (40, 8, 72), (5, 3, 7)])
@pytest.mark.parametrize(("stages", "tile"), [(1, (4, 4, 4)), (2, WARP_TILES[0])])
def test_a_user_s_epilogue_with_two_results(config, m, n, k, stages, tile):
    if stages == 2:
        needs(BF16)  # which came with cp.async
    config = replace(config, stages=stages, tile=tile)

    def epilogue(x, residual, gain, shift):
        return residual + gain * x, (x + shift).to(torch.float8_e4m3fn)

    (a, b), residual, gain = operands(m, n, k, batch=(3,)), random(3, m, n), random(n, dtype=FP32)
    terms = {"epilogue": epilogue, "epilogue_args": (residual, gain, 0.5), "config": config}
    first, second = simplegemm.gemm(a, b, **terms)
    x, error = fused_cases.product(a.cpu(), b.cpu())
    exact = residual.cpu().double() + gain.cpu().double() * x
    slack = error * gain.cpu().abs() + fused_cases.ARITHMETIC_ERROR * (1 + exact.abs() + x.abs())
    fused_cases.assert_close(first, exact, slack)
    fused_cases.assert_close(second, x + 0.5, error + fused_cases.ARITHMETIC_ERROR)


@pytest.mark.parametrize("config", [Direct(k_lanes=1), Direct(k_lanes=4), Direct(split_k=2)])
@pytest.mark.parametrize(("m", "n"), [(8, 40), (40, 8), (5, 3)])
def test_every_term_of_the_staged_epilogue(config, m, n):
    needs(BF16)
    a, b = operands(m, n, 72, FP32, batch=(3,))
    scales = {"scale_a": random_scale(3, m, 1), "scale_b": random_scale(n, 1)}
    terms = {"alpha": 0.5, "beta": 2, "bias": random(n, dtype=FP32), "activation": "gelu"}
    checked_gemm(a, b, config=replace(config, stages=2, tile=(4, 4, 4)), **scales, **terms)


def test_the_two_kinds_of_fp8_mix():
    needs(E4M3)
    checked_gemm(*operands(4, 40, 64, E5M2, b_dtype=E4M3), config=Direct())


@pytest.mark.parametrize("splits", [1, 2])
@pytest.mark.parametrize("conjugated", ["", "a", "b", "ab", "c", "abc"])
@pytest.mark.parametrize("tile", [(4, 4, 2), (4, 4, 4)])
def test_complex_coefficients_and_conjugates(conjugated, splits, tile):
    if tile in STAGED_TILES[C64]:
        needs(BF16)
    a, b, c = *operands(6, 10, 70, C64, batch=(3,)), random(3, 6, 10, dtype=C64)
    a, b, c = (
        x.conj() if name in conjugated else x for name, x in zip("abc", (a, b, c), strict=True)
    )
    config = Direct(tile=tile, split_k=splits)
    checked_gemm(a, b, c, config=config, alpha=1 - 2j)
    checked_gemm(a, b, c, config=config, alpha=2, beta=1j, bias=random(10, dtype=C64).conj())


def test_an_infinity_stays_one_beside_the_edges():
    a, b = torch.ones(5, 7, device="cuda"), torch.ones(3, 7, device="cuda")
    a[4, 6] = torch.inf
    for stages in (1, 2) if supports(for_device(), BF16) else (1,):
        c = simplegemm.gemm(a, b, config=Direct((4, 4, 4), stages=stages, k_lanes=2))
        assert (c[:4] == 7).all() and (c[4] == torch.inf).all()


def test_turing_s_ptx_runs_on_any_gpu():
    for dtype, tile in ((FP16, MMA_TILE), (FP32, (1, 4, 8)), (C64, (4, 4, 2))):
        checked_gemm(*operands(9, 40, 72, dtype), config=Direct(tile=tile, sm75=True), beta=1)


@pytest.mark.parametrize("tile", [(1, 8, 8), MMA_TILE, WARP_TILES[0]])
def test_offsets_past_32_bits(tile):
    if isinstance(for_device(), Sm75) or torch.cuda.mem_get_info()[0] < 2**34:
        pytest.skip("needs 16 GiB")
    (a, b), config = operands(2**25 + 72, 8, 64, FP16), Direct(tile=tile, k_lanes=1, split_k=1)
    c = simplegemm.gemm(a, b, config=config)
    assert torch.equal(c[-40:], checked_gemm(a[-40:], b, config=config))


@st.composite
def views(draw, tensor):
    placement = {"offset": st.sampled_from((0, 0, 1, 4)), "pad": st.sampled_from((0, 0, 3, 8))}
    placement |= {"step": st.sampled_from((1, 1, 1, 2)), "row_major": st.booleans()}
    return embedded(tensor, **draw(st.fixed_dictionaries(placement)))


@pytest.mark.parametrize("dtype", [FP16, FP32, C64], ids=str)
@settings(max_examples=150, derandomize=True, deadline=None, suppress_health_check=[*HealthCheck])
@given(data=st.data())
def test_any_sizes_strides_and_broadcasts(dtype, data):
    m, n, k = (data.draw(st.sampled_from((1, 2, 3, 4, 8, 13, 16, 40, 72, 133))) for _ in "mnk")
    batch = data.draw(st.sampled_from(((), (5,), (37,), (3, 2))))
    shared = (1,) * data.draw(st.integers(0, len(batch)))
    a = data.draw(views(random(*batch, m, k, dtype=dtype)))
    b = data.draw(views(random(*shared, *batch[len(shared) :], n, k, dtype=dtype)))
    c = data.draw(views(random(*batch, m, n, dtype=dtype)))
    config = Direct(k_lanes=data.draw(st.sampled_from((None, 1, 2, 32))))
    if len(batch) < 2 and data.draw(st.booleans()):
        config = replace(config, split_k=3)
    checked_gemm(a, b, c, config=config, beta=data.draw(st.sampled_from((0, 0, 1))))
