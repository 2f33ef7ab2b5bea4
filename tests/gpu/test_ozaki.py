"""precision="ozaki", against exact products. A config makes even a small product emulated."""

import math
from functools import partial

import pytest
import torch

import simplegemm
from simplegemm.benchmark import exact
from simplegemm.benchmark.check import poison
from simplegemm.configs import Sm80, Sm90
from simplegemm.core.dtypes import C128, FP64
from simplegemm.core.ozaki import MAX_K, MAX_SQUARED_NORM, MODULI
from simplegemm.frontend.api import forget_plans
from simplegemm.selection import ozaki as blocking

from .harness import checked_gemm, embedded, operands, random, random_scale, runs_here

pytestmark = pytest.mark.skipif(bool(torch.version.hip), reason="AMD GPUs lack it")
UNIT = 2.0**-53
normal = partial(random, dtype=FP64)


def uniform(*shape):
    return torch.rand(*shape, dtype=torch.float64, device="cuda")


def log_normal(sigma, *shape):
    return normal(*shape).sign() * (sigma * normal(*shape)).exp()


def integers(bits, *shape):
    return torch.randint(-(2**bits), 2**bits, shape, device="cuda").double()


def alternating(bits, *shape):
    """Every other entry is 2^bits times as large."""
    steps = torch.arange(shape[-1], device="cuda") % 2
    return normal(*shape).sign() * (1 + uniform(*shape) / 10) * 2.0 ** (bits * steps.double())


def ozaki(a, b, config):
    assert "residues" in str(simplegemm.plan(a, b, precision="ozaki", config=config))
    c = poison(a.new_empty(len(a), len(b)))
    return simplegemm.gemm(a, b, c, precision="ozaki", config=config)


def native(a, b, config):
    """One chain of sums for each element, as in any product that is large enough to emulate."""
    return simplegemm.gemm(a, b, config=type(config)(split_k=1))


def rounded_once(a, b):
    """For integers whose sums fit an int64."""
    return (a.cpu().long() @ b.cpu().long().T).double().to(a.device)


DATA = {
    "normal": (normal, normal),
    "uniform": (uniform, uniform),
    "log-normal": (partial(log_normal, 1),) * 2,
    "wide log-normal": (partial(log_normal, 4),) * 2,
    "half zeros": (lambda *shape: normal(*shape).relu(), normal),
    "just inside the guard": (partial(alternating, 5.3), partial(alternating, -5.3)),
    "just outside it": (partial(alternating, 8), partial(alternating, -8)),
    "far outside it": (partial(alternating, 70), partial(alternating, -70)),
    "rows of any size": (lambda m, k: normal(m, k) * 2 ** (600 * uniform(m, 1) - 300), normal),
}


@pytest.mark.parametrize("k", [100, 4096])
@pytest.mark.parametrize("data", DATA)
def test_the_error_is_at_most_twice_the_native_one(family, data, k):
    a, b = (draw(rows, k) for draw, rows in zip(DATA[data], (40, 48), strict=True))
    ours, theirs = ozaki(a, b, family), native(a, b, family)
    for measure in (exact.relative_error, exact.elementwise_error):
        assert measure(ours, a, b) <= 2 * measure(theirs, a, b)


@pytest.mark.parametrize("layout", ["kk", "kn", "mk", "mn"])
def test_a_sum_of_integers_is_rounded_once(family, layout):
    """The native kernel rounds at each step, so this also shows that it did not run."""
    a, b = operands(70, 150, 300, FP64, layout)
    a, b = a.copy_(integers(27, 70, 300)), b.copy_(integers(27, 150, 300))
    assert torch.equal(ozaki(a, b, family), rounded_once(a, b))


def test_sums_at_the_edge_of_the_moduli_do_not_wrap(family):
    """Parallel rows reach the Cauchy-Schwarz bound. The norms straddle a step of the scale."""
    row, steps = normal(200), torch.linspace(-1e-5, 1e-5, 32, dtype=torch.float64, device="cuda")
    a = row * (math.sqrt(MAX_SQUARED_NORM) / row.norm()) * (1 + steps[:, None])
    b = torch.cat((a, -a))
    c = ozaki(a, b, family)
    assert (exact.error(c, a, b) / c).abs().max() <= 1.1 * UNIT


def test_only_the_squares_of_wide_rows_run_natively(family):
    a, b = integers(27, 140, 100), integers(27, 150, 100)
    a[130], b[5] = 0, 0
    a[130, 3], a[130, 4], b[5, 3], b[5, 4] = 2.0**80, 1, 1, 2.0**80  # each 1 meets a 2^80
    c = ozaki(a, b, family)
    assert c[130, 5] == 2.0**81
    assert torch.equal(c[:128, 128:], rounded_once(a[:128], b[128:]))
    assert exact.elementwise_error(c, a, b) < UNIT


def test_an_identity_changes_no_bit(family):
    a, identity = normal(64, 160), torch.eye(160, dtype=torch.float64, device="cuda")
    assert torch.equal(ozaki(a, identity, family), a)


def test_rows_of_zeros_are_emulated(family):
    a, b = integers(27, 40, 100), integers(27, 48, 100)
    a[3], b[7] = 0, -0.0
    assert torch.equal(ozaki(a, b, family), rounded_once(a, b))


@pytest.mark.parametrize("special", [math.nan, math.inf, -math.inf, 1e308])
def test_nan_and_infinity_land_where_the_native_kernel_puts_them(family, special):
    a, b = normal(140, 100), normal(150, 100)
    a[135, 99], b[2, 0], b[140, 99], a[4] = special, special, 0, 0
    ours, theirs = ozaki(a, b, family), native(a, b, family)
    assert not theirs.isfinite().all()
    torch.testing.assert_close(ours, theirs, rtol=1e-12, atol=1e-12, equal_nan=True)


@pytest.mark.parametrize(
    "exponents", [(-1070, 1000), (-540, -520), (-600, 0), (-445, -445), (440, 440)]
)
def test_tiny_and_huge_rows_are_right(family, exponents):
    """Small integers times powers of two, so that every way to sum them is exact."""
    a, b = integers(3, 40, 100), integers(3, 48, 100)
    c = ozaki(a * 2.0 ** exponents[0], b * 2.0 ** exponents[1], family)
    assert torch.equal(c, rounded_once(a, b) * 2.0 ** sum(exponents))


def test_a_long_k_does_not_overflow(family):
    """Equal entries have equal residues, so the int32 sums grow as fast as they can."""
    values = integers(21, 8, 1)
    a = values.expand(8, 5 * MAX_K).contiguous()
    assert torch.equal(ozaki(a, a, family), 5 * MAX_K * values * values.T)


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 130, 17), (129, 3, 128), (67, 131, 257)], ids=str)
@pytest.mark.parametrize("dtype", [FP64, C128], ids=str)
def test_any_shape_stride_and_coefficients(family, dtype, shape):
    m, n, k = shape
    a, b = embedded(random(m, k, dtype=dtype), offset=1, pad=3), random(n, k, dtype=dtype)
    b, c = embedded(b, step=2, row_major=False), embedded(random(m, n, dtype=dtype), step=3)
    alpha, beta = (0.5 - 2j, 1j) if dtype.is_complex else (0.5, -2)
    terms = {"alpha": alpha, "beta": beta, "bias": random(n, dtype=dtype)}
    checked_gemm(a.conj(), b, c, precision="ozaki", config=family, **terms)


def test_complex_sums_are_rounded_once(family):
    a, b = (torch.complex(integers(26, rows, 200), integers(26, rows, 200)) for rows in (40, 24))
    c = ozaki(a, b, family)
    errors, parts = torch.view_as_real(exact.error(c, a, b)), torch.view_as_real(c)
    assert (errors.abs() <= UNIT * parts.abs()).all()


@pytest.mark.parametrize(
    "batches", [((3,), (3,)), ((3,), ()), ((1,), (2,)), ((2, 1), (1, 3))], ids=str
)
def test_batches(family, batches):
    a, b = normal(*batches[0], 100, 40).mT, normal(*batches[1], 24, 100)
    a[(-1,) * len(batches[0])][5, 1:] *= 1e-30  # one matrix runs natively
    checked_gemm(a, b, precision="ozaki", config=family)


def test_scales_bias_and_activation(family):
    a, b = operands(140, 50, 100, FP64)
    a[139, 1:] *= 1e-30
    scales = {"scale_a": random_scale(140, 1), "scale_b": random_scale(50, 1)}
    terms = {"bias": normal(50), "activation": "gelu", "beta": 0.5, **scales}
    checked_gemm(a, b, precision="ozaki", config=family, **terms)


def test_an_epilogue_runs_on_emulated_and_native_squares(family):
    a, b, residual = integers(27, 140, 100), integers(27, 50, 100), normal(140, 50)
    a[139, 1:] = 0
    terms = {"epilogue": lambda x, r: (x, x * r), "epilogue_args": (residual,)}
    x, product = simplegemm.gemm(a, b, precision="ozaki", config=family, **terms)
    assert torch.equal(x[:128], rounded_once(a[:128], b)) and torch.equal(product, x * residual)
    assert exact.elementwise_error(x, a, b) < UNIT


def test_blocks_share_a_small_workspace(family, monkeypatch):
    limit = 4 * 2**20
    for name, value in (("WORKSPACE_RANGE", (limit, limit)), ("SPARE_BYTES", 0), ("MAX_K", 256)):
        monkeypatch.setattr(blocking, name, value)
    monkeypatch.setattr(blocking, "MAX_BLOCK_N", 256)
    a, b = operands(520, 270, 264, FP64, "kn")
    a[515, 1:] *= 1e-30
    terms = {"precision": "ozaki", "config": family, "beta": -1, "bias": normal(270)}
    try:
        plan = simplegemm.plan(a, b, normal(520, 270), **terms)
        assert str(plan).count("rebuild") >= 8 and plan.workspace_bytes <= limit
        checked_gemm(a, b, **terms)
    finally:
        forget_plans()


@pytest.mark.parametrize(
    "config",
    [
        Sm90(tile=(128, 256, 128), schedule="cooperative", cluster=(2, 1)),
        Sm90(tile=(128, 192, 128), schedule="pingpong", cluster=(1, 2)),
        Sm90(tile=(256, 160, 128), schedule="cooperative", stream_k=True),
        Sm90(tile=(64, 32, 256), cluster=(1, 1, 2)),
        Sm80(tile=(128, 256, 128)),
        Sm80(tile=(16, 64, 256)),
    ],
    ids=str,
)
def test_every_int8_kernel_gives_the_same_bits(config):
    if not runs_here(type(config)):
        pytest.skip(f"this GPU cannot run {config}")
    a, b = integers(26, 270, 600), integers(26, 300, 600)
    assert torch.equal(ozaki(a, b, config), rounded_once(a, b))


@pytest.mark.parametrize("size", [4096, 8192])
def test_a_large_product_is_emulated_unasked_and_repeats_its_bits(size):
    a, b = operands(size, size, size, FP64, "kn")
    c = checked_gemm(a, b, precision="ozaki")
    assert f"{len(MODULI)} residues" in str(simplegemm.plan(a, b, precision="ozaki"))
    rows, columns = slice(None, None, 61), slice(None, None, 67)
    errors = [exact.relative_error(x[rows, columns], a[rows], b[columns]) for x in (c, a @ b.T)]
    assert errors[0] < errors[1] / 2  # so it was not the native kernel
    assert all(torch.equal(simplegemm.gemm(a, b, precision="ozaki"), c) for _ in range(5))


def test_a_graph_decides_anew_at_each_replay(family):
    a, b = integers(27, 64, 160), integers(27, 160, 160)
    c = ozaki(a, b, family)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        simplegemm.gemm(a, b, c, precision="ozaki", config=family)
    a.normal_(), b.zero_().fill_diagonal_(1)
    graph.replay()
    assert torch.equal(c, a)


def test_enable_gives_each_type_its_precision():
    a, b = operands(4096, 4096, 4096, FP64)
    with simplegemm.enable(precision={torch.float64: "ozaki", torch.float32: "fp16x3"}):
        double, single = a @ b.T, a.float() @ b.float().T
    assert torch.equal(double, simplegemm.gemm(a, b, precision="ozaki"))
    assert torch.equal(single, simplegemm.gemm(a.float(), b.float(), precision="fp16x3"))
