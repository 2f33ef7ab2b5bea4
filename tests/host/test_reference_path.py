import math
import warnings

import numpy as np
import pytest
import torch

from simplegemm import gemm, plan
from simplegemm.benchmark.check import check
from simplegemm.core.problem import ACTIVATIONS
from simplegemm.frontend import reference

pytestmark = pytest.mark.filterwarnings("ignore:simplegemm found no GPU")


def whole_numbers(*shape):
    """Small enough that every product is exact in fp16."""
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(np.float16)


def test_it_warns_once_and_plan_says_so():
    a = whole_numbers(2, 2)
    reference._warn_once.cache_clear()
    with warnings.catch_warnings(record=True, action="always") as caught:
        gemm(a, a)
        gemm(a, a)
    assert [each.filename for each in caught] == [__file__]
    assert "reference path" in str(caught[0].message) and "no GPU" in str(plan(a, a))


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_term_with_broadcast_batches(dtype, activation):
    torch.manual_seed(0)
    shapes = [(2, 1, 5, 33), (3, 7, 33), (2, 3, 5, 7), (7,)]
    a, b, c, bias = (torch.randn(shape).to(dtype) for shape in shapes)
    terms = {"alpha": 0.5, "beta": -2, "bias": bias, "activation": activation}
    old_c = c.clone()
    assert gemm(a, b, c, **terms) is c
    assert check(c, a, b, old_c=old_c, **terms).of_bound <= 1


def test_numpy_comes_back_as_numpy():
    a, b = whole_numbers(3, 8), whole_numbers(5, 8)
    result = gemm(a, b, out_dtype=np.float32)
    assert type(result) is np.ndarray and result.dtype == np.float32
    np.testing.assert_array_equal(result, a @ b.T)


def test_negative_strides():
    a, b, c = whole_numbers(3, 8)[::-1], whole_numbers(5, 16)[:, ::-2], whole_numbers(3, 5)[:, ::-1]
    expected = a @ b.T + c
    assert gemm(a, b, c, beta=1) is c
    np.testing.assert_array_equal(c, expected)


def test_read_only_arrays_are_inputs_but_not_outputs():
    a, c = whole_numbers(3, 3), np.zeros((3, 3), np.float16)
    a.flags.writeable = c.flags.writeable = False
    np.testing.assert_array_equal(gemm(a, a), a @ a.T)
    with pytest.raises(ValueError, match="C is read-only"):
        gemm(a, a, c)


def test_disjoint_slices_of_one_buffer():
    buffer = whole_numbers(4, 12)
    a, b, c = buffer[:, 0::3], buffer[:, 1::3], buffer[:, 2::3]
    expected = a @ b.T
    np.testing.assert_array_equal(gemm(a, b, c), expected)


def test_zero_coefficients_read_nothing():
    ones, nans = np.ones((2, 2), np.float16), np.full((2, 2), math.nan, np.float16)
    assert (gemm(ones, ones, nans.copy(), beta=0) == 2).all()
    assert (gemm(nans, nans, ones.copy(), alpha=0, beta=3) == 3).all()


def test_empty_sizes():
    c = np.ones((2, 3), np.float16)
    assert (gemm(whole_numbers(2, 0), whole_numbers(3, 0), c, beta=2) == 2).all()
    assert gemm(whole_numbers(0, 4), whole_numbers(3, 4)).shape == (0, 3)
    assert gemm(whole_numbers(0, 2, 4), whole_numbers(3, 4)).shape == (0, 2, 3)


def test_a_weight_mapped_from_a_file_may_start_at_any_byte():
    """As those of GPT-2's published checkpoint do."""
    weight = torch.frombuffer(bytearray(64), dtype=torch.float32, offset=1, count=12).view(3, 4)
    weight.copy_(torch.arange(12.0).view(3, 4))
    assert torch.equal(gemm(torch.eye(4), weight), weight.T)
