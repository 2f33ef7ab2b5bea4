"""Complex products. The real kernels have their own tests, so few of them are compiled here.

Small ones would take the direct kernel, so a test of the expansion asks for the GPU's family.
"""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import simplegemm
from simplegemm.configs import for_device
from simplegemm.core import complex as complex_
from simplegemm.core.dtypes import C64, C128
from simplegemm.frontend import api

from .harness import checked_gemm, embedded, operands, random

sizes = st.one_of(st.integers(1, 40), st.just(150))
scalars = st.sampled_from([0.0, 1.0, -0.5, 1j, 0.75 - 2j])


def scattered(data, *shape, dtype):
    """In any layout, and perhaps lazily conjugated."""
    tensor = embedded(
        random(*shape, dtype=dtype),
        offset=data.draw(st.integers(0, 1)),
        pad=data.draw(st.integers(0, 1)),
        step=data.draw(st.sampled_from([1, 1, 2])),
        row_major=data.draw(st.booleans()),
    )
    return tensor.conj() if data.draw(st.booleans()) else tensor


def checked_at_random(data, dtype, m, n, k, batch, config=None):
    a = scattered(data, *batch, m, k, dtype=dtype)
    b = scattered(data, *data.draw(st.sampled_from([batch, ()])), n, k, dtype=dtype)
    c = scattered(data, *batch, m, n, dtype=dtype)
    bias = scattered(data, 1, n, dtype=dtype)[0] if data.draw(st.booleans()) else None
    terms = {"alpha": data.draw(scalars), "beta": data.draw(scalars), "bias": bias}
    checked_gemm(a, b, c, config=config, **terms)
    return simplegemm.plan(a, b, c, config=config, **terms)


@pytest.mark.parametrize("dtype", [C64, C128], ids=str)
@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.data(), sizes, sizes, sizes | st.just(0), st.sampled_from([(), (3,), (2, 1, 2)]))
def test_any_layout_conjugation_and_terms(dtype, data, m, n, k, batch):
    checked_at_random(data, dtype, m, n, k, batch, for_device())


@pytest.mark.parametrize("dtype", [C64, C128], ids=str)
def test_every_family(family, dtype):
    a, b = operands(130, 70, 45, dtype, "mk")
    bias = random(70, dtype=dtype)
    checked_gemm(a, b.conj(), alpha=2 - 1j, beta=0.5j, bias=bias, config=family)


@pytest.mark.skipif(bool(torch.version.hip), reason="these precisions are for NVIDIA GPUs")
@pytest.mark.parametrize("precision", ["tf32", "fp16x3"])
def test_tensor_core_precisions(precision):
    a, b = operands(130, 70, 45, C64, "kn")
    checked_gemm(a.conj(), b, alpha=1j, precision=precision, config=for_device())


@pytest.mark.parametrize("shape", [(200, 33, 33, 1), (33, 90, 33, 1), (9, 9, 99, 1), (9, 9, 9, 50)])
def test_a_product_in_parts_equals_the_whole(shape, monkeypatch):
    *sizes, batch = shape
    a, b = operands(*sizes, C128, "mk", (batch,))
    terms = {"alpha": 1 + 2j, "beta": -1j, "bias": random(sizes[1], dtype=C128)}
    terms["config"] = for_device()
    monkeypatch.setattr(complex_, "SPARE_WORKSPACE_BYTES", 0)
    api.forget_plans()
    c = checked_gemm(a, b, random(batch, *sizes[:2], dtype=C128).conj(), **terms)
    assert str(simplegemm.plan(a, b, c, **terms)).count("expand B") > 1


@pytest.mark.parametrize("dtype", [C64, C128], ids=str)
@pytest.mark.parametrize("side", range(2), ids=list("AB"))
@pytest.mark.parametrize("rows, strides", [(1, (1, 64, 1)), (5, (1, 1, 1)), (5, (2, 1, 3))])
def test_a_conjugated_operand_that_overlaps_itself(dtype, side, rows, strides):
    """Against NumPy's product of dense copies: PyTorch's `bmm` on a GPU is no reference here."""
    pair = list(operands(7, 7, 64, dtype, batch=(4,)))
    memory = random(512, dtype=dtype)
    pair[side] = memory.as_strided((4, rows, 64), strides).conj()
    exact = [each.cpu().resolve_conj().numpy().astype(complex) for each in (pair[1 - side], memory)]
    byte_strides = [exact[1].itemsize * stride for stride in strides]
    overlapping = np.lib.stride_tricks.as_strided(exact[1], (4, rows, 64), byte_strides).conj()
    a, b = (exact[0], overlapping) if side else (overlapping, exact[0])
    error = abs(simplegemm.gemm(*pair).cpu().numpy() - a @ b.mT)
    assert (error <= 4 * 64 * dtype.rounding * (abs(a) @ abs(b).mT)).all()


def test_a_real_alpha_keeps_an_infinity():
    a, b = (torch.tensor([[value]], device="cuda") for value in (2 + 1j, complex(math.inf, 0)))
    assert simplegemm.gemm(a, b, alpha=2).item() == complex(math.inf, math.inf)
