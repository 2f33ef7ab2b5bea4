import math
import warnings

import pytest
import torch

from simplegemm.benchmark import check as checking
from simplegemm.benchmark.cases import Case
from simplegemm.benchmark.check import WrongResultError, check
from simplegemm.core import dtypes


@pytest.fixture(params=[dtypes.FP16, dtypes.BF16], ids=repr)
def product(request, monkeypatch):
    monkeypatch.setattr(checking, "BLOCK_ELEMENTS", 2**14)  # several blocks, with ragged edges
    a, b, *_ = Case(request.param, 37, 45, 512, batch=2).operands("cpu")
    return (a.float() @ b.float().mT).to(a.dtype), a, b


def test_a_right_product_passes_with_little_room(product):
    error = check(*product)
    assert 0.3 < error.of_bound <= 1
    assert 0 < error.relative < dtypes.BY_TORCH[product[0].dtype].rounding


@pytest.mark.parametrize("at", [(0, 0, 0), (1, 20, 17), (1, 36, 44)])
@pytest.mark.parametrize("change", [math.nan, math.inf, 1.0])
def test_one_wrong_element_is_found_and_named(product, at, change):
    product[0][at] += change
    with pytest.raises(WrongResultError) as caught:
        check(*product)
    assert str(caught.value).startswith(f"C{list(at)} is")


def test_a_dropped_term_of_the_sum_is_found(product):
    c, a, b = product
    with pytest.raises(WrongResultError):
        check((a[..., 1:].float() @ b[..., 1:].float().mT).to(c.dtype), a, b)


def test_sums_kept_in_16_bits_are_found(product):
    c, a, b = product
    parts = zip(a.float().split(16, -1), b.float().split(16, -1), strict=True)
    with pytest.raises(WrongResultError):
        check(sum((x @ y.mT).to(c.dtype) for x, y in parts), a, b)


def test_a_missing_epilogue_term_is_found(product):
    ones = torch.ones_like(product[0])
    for terms in (
        {"alpha": 1.1},
        {"beta": 1, "old_c": ones},
        {"bias": ones[0, 0]},
        {"activation": "relu"},
    ):
        with pytest.raises(WrongResultError):
            check(*product, **terms)


def test_a_launch_that_writes_nothing_fails_even_on_a_right_c():
    case = Case(dtypes.FP32, 4, 4, 4)
    data = case.operands("cpu")
    case.peer(data)()
    with pytest.raises(WrongResultError, match="is nan"):
        case.verify(data, lambda: None)


def rounded_to_tf32(x):
    return ((x.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


def summed_like_fp8_tensor_cores(a, b):
    """32 terms a step, each cut to 14 bits below the largest of them and the running sum."""
    total = torch.zeros(len(a), len(b), 1, dtype=torch.float64)
    for terms in (a.double()[:, None] * b.double()).split(32, -1):
        terms = torch.cat([total, terms], -1)
        step = 2.0 ** (terms.abs().amax(-1, keepdim=True).log2().floor() - 13)
        total = ((terms / step).trunc() * step).sum(-1, keepdim=True)
        step = 2.0 ** (total.abs().clamp(min=2**-40).log2().floor() - 13)
        total = (total / step).trunc() * step
    return total[..., 0].float()


KINDS = [(dtype, precision) for dtype in dtypes.INPUTS for precision in (None, *dtype.precisions)]


@pytest.mark.parametrize(("dtype", "precision"), KINDS, ids=str)
def test_every_type_passes_when_right_and_fails_with_a_term_dropped(dtype, precision):
    scales = None if dtype.is_complex or dtype.size > 1 else "row"
    case = Case(dtype, 64, 64, 1024, precision=precision, scales=scales, alpha=2, beta=-1)
    data = case.operands("cpu")
    with warnings.catch_warnings(action="ignore"):
        assert case.verify(data).of_bound <= 1
        data = case.operands("cpu")
        with pytest.raises(WrongResultError):
            case.verify(data, case.ours(data._replace(a=data.a[:, 1:], b=data.b[:, 1:])))


@pytest.mark.parametrize("k", [1, 64, 16384])
@pytest.mark.parametrize("precision", [None, "fp16x3"])
def test_tf32_passes_only_as_tf32(k, precision):
    a, b, *_ = Case(dtypes.FP32, 16, 16, k).operands("cpu")
    c = rounded_to_tf32(a) @ rounded_to_tf32(b).mT
    assert check(c, a, b, precision="tf32").of_bound > 0.05
    with pytest.raises(WrongResultError):
        check(c, a, b, precision=precision)


@pytest.mark.parametrize("sign", [torch.abs, torch.positive])
def test_fp8_sums_that_are_never_promoted_pass_only_as_fast(sign):
    a, b, *_ = Case(dtypes.FP16, 16, 16, 16384).operands("cpu")
    a, b = (sign(x).to(torch.float8_e4m3fn) for x in (a, b))
    parts = zip(a.split(128, -1), b.split(128, -1), strict=True)
    check(sum(summed_like_fp8_tensor_cores(x, y) for x, y in parts), a, b)
    check(c := summed_like_fp8_tensor_cores(a, b), a, b, precision="fast")
    if sign is torch.abs:  # with mixed signs, most of the errors cancel
        with pytest.raises(WrongResultError):
            check(c, a, b)


def test_integers_must_be_exact():
    a, b, *_ = Case(dtypes.INT8, 8, 8, 4096).operands("cpu")
    c = a.int() @ b.int().mT
    assert check(c, a, b) == (0, 0)
    c[3, 4] += 1
    with pytest.raises(WrongResultError):
        check(c, a, b)
