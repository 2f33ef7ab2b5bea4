"""What each precision promises beyond the general error bound."""

import math

import pytest
import torch

import simplegemm
from simplegemm.core.dtypes import E4M3, E5M2, FP32, INT8

from .harness import checked_gemm, operands, random, random_scale, supports

FP16X3_ERROR_RATIO = 1.1  # to that of the vendor's fp32


def require(family, dtype, precision=None):
    if not supports(family, dtype, precision):
        pytest.skip(f"{type(family).__name__} does not offer this kind of {dtype} product")


def relative_error(c, exact):
    return ((c - exact).norm() / exact.norm()).item()


@pytest.mark.parametrize("orders_apart", [0, 30])
@pytest.mark.parametrize("k", [4096, 16384])
@pytest.mark.parametrize("draw", [torch.randn, torch.rand], ids=["normal", "uniform"])
def test_fp16x3_is_as_accurate_as_the_vendors_fp32(family, draw, k, orders_apart):
    require(family, FP32, "fp16x3")
    assert not torch.backends.cuda.matmul.allow_tf32
    rows = 2048
    sizes = torch.logspace(-orders_apart / 2, orders_apart / 2, rows, device="cuda")[:, None]
    a, b = draw(rows, k, device="cuda") * sizes, draw(rows, k, device="cuda") * sizes.flip(0)
    weights = 1 / (sizes.double() * sizes.flip(0).T)  # so that the small rows count as much
    exact = a.double() @ b.double().T * weights
    ours = relative_error(simplegemm.gemm(a, b, precision="fp16x3", config=family) * weights, exact)
    assert ours <= FP16X3_ERROR_RATIO * relative_error(a @ b.T * weights, exact)


@pytest.mark.parametrize("layout", ["kk", "mn"])
def test_fp16x3_sends_inf_and_nan_where_fp32_does(family, layout):
    require(family, FP32, "fp16x3")
    a, b = operands(70, 90, 50, FP32, layout)
    a[3, 7], a[4, 7], a[4, 9], a[5, 49], a[6], a[8] = math.inf, -math.inf, math.inf, math.nan, 0, 0
    a[8, 2], a[9, 11] = math.inf, 1e-30
    b[10, 7], b[11, 7], b[12, 7], b[13, 11], b[14] = 0, 1e-30, math.inf, -math.inf, 0
    c = simplegemm.gemm(a, b, precision="fp16x3", config=family)
    exact = (a.double()[:, None] * b.double()).sum(-1)
    assert exact.isnan().any() and exact.isposinf().any() and exact.isneginf().any()
    assert torch.equal(c.isfinite(), exact.isfinite())
    special = ~exact.isfinite()
    torch.testing.assert_close(c[special].double(), exact[special], equal_nan=True)


@pytest.mark.parametrize(("a_size", "b_size"), [(1e37, 1e-37), (1e-41, 1e37), (1e18, 1e18)])
def test_fp16x3_spans_the_range_of_fp32(family, a_size, b_size):
    a, b = operands(70, 90, 50, FP32)
    checked_gemm(a * a_size, b * b_size, precision="fp16x3", config=family)


def test_fp16x3_folds_in_the_callers_scales(family):
    a, b = random(3, 70, 50, dtype=FP32), random(90, 50, dtype=FP32)
    scales = {"scale_a": random_scale(), "scale_b": random_scale(3, 90, 1)}
    checked_gemm(a, b, alpha=-3, precision="fp16x3", config=family, **scales)


def test_fp32_is_never_silently_tf32(family):
    a = torch.full((256, 256), 1 + 2**-12, device="cuda")
    assert torch.equal(simplegemm.gemm(a, torch.eye(256, device="cuda"), config=family), a)


def test_tf32_rounds_its_inputs_to_nearest(family):
    require(family, FP32, "tf32")
    values = torch.tensor([1 + 2**-12, 1 + 3 * 2**-12, -1 - 3 * 2**-12, 3.0], device="cuda")
    rounded = torch.tensor([1, 1 + 2**-10, -1 - 2**-10, 3.0], device="cuda").repeat(64, 16)
    values, identity = values.repeat(64, 16), torch.eye(64, device="cuda")
    assert torch.equal(simplegemm.gemm(values, identity, precision="tf32", config=family), rounded)
    c = simplegemm.gemm(identity, values, precision="tf32", config=family)
    assert torch.equal(c, rounded.T)


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_fp8_partial_sums_are_promoted(family, dtype):
    require(family, dtype)
    a, b = (torch.full((512, 8192), value, device="cuda").to(dtype.torch) for value in (1 / 32, 3))
    assert (simplegemm.gemm(a, b, out_dtype=torch.float32, config=family) == 768).all()


@pytest.mark.parametrize("layout", ["kk", "kn", "mk", "mn"])
def test_int8_is_exact_in_every_layout(family, layout):
    a, b = operands(17, 16, 16, INT8, layout)
    assert a.min() < 0 and b.min() < 0
    assert torch.equal(simplegemm.gemm(a, b, config=family).cpu(), a.cpu().int() @ b.cpu().int().T)
