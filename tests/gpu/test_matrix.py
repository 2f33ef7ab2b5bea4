"""Every feature of `gemm`, for every family and type.

Compiles take nearly all the time, so each family and type is held to one kernel here.
"""

from dataclasses import dataclass, replace
from itertools import product

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import simplegemm
from simplegemm.benchmark.cases import LAYOUTS
from simplegemm.configs import Config
from simplegemm.core import dtypes
from simplegemm.core.problem import ACTIVATIONS

from . import harness
from .harness import KINDS, Kind, checked_gemm, embedded, matrix, random, random_scale

SIZES = [
    *((0, 8, 8), (8, 0, 8), (2, 3, 0), (64, 64, 0)),
    *((1, 1, 1), (1, 200, 77), (200, 1, 77), (5, 3, 1), (17, 16, 16)),
    *((64, 64, 64), (128, 256, 512), (127, 129, 255), (264, 72, 1000), (33, 515, 4099)),
]
M, N, K = 80, 144, 208  # whole vectors of any type, but not whole tiles
VIEWS = {
    "padded": {"pad": 16},
    "offset": {"offset": 1, "pad": 16},
    "odd pitch": {"pad": 3},
    "every other element": {"step": 2},
    "column-major, offset": {"offset": 3, "pad": 1, "row_major": False},
}
BATCHES = [((3,), (3,)), ((3,), ()), ((), (3,)), ((2, 1), (3,)), ((2, 1, 2), (3, 1)), ((0,), (1,))]


@dataclass
class Subject:
    kind: Kind
    config: Config

    @property
    def dtype(self):
        return self.kind.dtype

    def operands(self, m=M, n=N, k=K, layout="kk", batch=()):
        return harness.operands(m, n, k, self.dtype, layout, batch, self.kind.b_dtype)

    def c(self, *shape, row_major=True):
        return matrix(*shape, dtype=self.dtype.default_output, row_major=row_major)

    def check(self, a, b, c=None, **terms):
        return checked_gemm(a, b, c, precision=self.kind.precision, config=self.config, **terms)

    def gemm(self, a, b, c=None, **terms):
        return simplegemm.gemm(a, b, c, precision=self.kind.precision, config=self.config, **terms)


@pytest.fixture(scope="module", params=KINDS, ids=str)
def subject(request, family):
    """If it can, a kernel that reads its epilogue's terms at run time, so they cost no compiles."""
    kind = request.param
    found = harness.candidates(family, kind, M, N, K)
    if torch.version.hip:  # its instances each take only some alignments
        return Subject(kind, family)
    whole = [
        each for each in found if each.split_k == 1 and not getattr(each, "unaligned_loads", False)
    ]
    return Subject(
        kind, min(whole, key=lambda each: (each.partition.is_persistent, -min(64, *each.blk)))
    )


def test_sizes(subject):
    for size in SIZES:
        subject.check(*map(_in_aligned_rows, subject.operands(*size)))


def _in_aligned_rows(operand):
    """Ragged sizes then reach the kernel itself, with NaN just past each edge, and not a copy."""
    return embedded(operand, pad=16 + -operand.shape[-1] % 16)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(subject, layout):
    for m, n, k in [(M, N, K), (67, 131, 45)]:
        a, b = subject.operands(m, n, k, layout)
        subject.check(a, b)
        subject.check(b, a, subject.c(n, m, row_major=False))
    a, b = (
        _in_aligned_rows(each) if major == "k" else _in_aligned_rows(each.mT).mT
        for each, major in zip((a, b), layout, strict=True)
    )
    subject.check(a, b)


def test_views_amid_nan(subject):
    for (m, n, k), view in product([(M, N, K), (37, 53, 75)], VIEWS.values()):
        (a, b), c = subject.operands(m, n, k), subject.c(m, n)
        subject.check(embedded(a, **view), b)
        subject.check(a, embedded(b, **view))
        subject.check(a, b, embedded(c, **view))
        subject.check(*(embedded(each, **view) for each in (a, b, c)), beta=2)


def test_operands_that_repeat_a_row_or_a_column(subject):
    a, b = subject.operands()
    subject.check(a[:1].expand(M, K), b)
    subject.check(a, b[:, :1].expand(N, K))


def test_batches_broadcast(subject):
    for (m, n, k), (of_a, of_b) in product([(M, N, K), (19, 21, 23)], BATCHES):
        a, b = subject.operands(m, n, k, batch=of_a)[0], subject.operands(m, n, k, batch=of_b)[1]
        c = subject.check(a, b)
        subject.check(a, b, embedded(c, pad=16), beta=-1)


def test_alpha_and_beta(subject):
    pairs = [(-3, 0), (1, 1), (2, -5), (0, 2), (0, 0)]
    if subject.dtype != dtypes.INT8:
        pairs += [(0.1, 1 / 3)]
    if subject.dtype.is_complex:
        pairs += [(1j, 0), (0.3 - 2j, 1.5 + 0.7j), (0, 1j), (2, 1j)]
    for (m, n, k), (alpha, beta) in product([(M, N, K), (37, 53, 75)], pairs):
        subject.check(*subject.operands(m, n, k), alpha=alpha, beta=beta)


def test_bias_activation_and_scales(subject):
    if subject.dtype.is_complex:
        a, b = subject.operands()
        subject.check(a.conj(), b, bias=random(N, dtype=subject.dtype), alpha=2j, beta=1)
        subject.check(a, b.conj(), subject.c(M, N).conj(), beta=1j)
        return
    output = dtypes.FP32 if subject.dtype == dtypes.INT8 else subject.dtype.default_output
    alpha = (2**-12 if subject.dtype == dtypes.INT8 else 1) / 8  # where activations bend
    for m, n, k in [(M, N, K), (37, 53, 75)]:
        a, b = subject.operands(m, n, k, batch=(2,))
        for activation in ACTIVATIONS:
            subject.check(a, b, alpha=alpha, activation=activation, out_dtype=output)
        for bias_type in dtypes.biases_for(output):
            bias = random(2 * n + 1, dtype=bias_type)[1::2]
            subject.check(a, b, alpha=alpha, beta=0.5, bias=bias, out_dtype=output)
        transposed = matrix(2, m, n, dtype=output, row_major=False)
        subject.check(a, b, transposed, alpha=alpha, bias=bias, activation="silu")
        if harness.supports(subject.config, subject.dtype, scaled=True):
            for of_a, of_b in [((), ()), ((m, 1), (n, 1)), ((2, m, 1), (1,)), ((1, 1), (2, n, 1))]:
                scale_a, scale_b = (random_scale(*of, dtype=subject.dtype) for of in (of_a, of_b))
                subject.check(a, b, scale_a=scale_a, scale_b=scale_b, bias=bias, beta=1)
                subject.check(a, b, transposed, scale_a=scale_a, scale_b=scale_b)


def test_every_output_type(subject):
    a, b = subject.operands(37, 56, 96)
    assert subject.gemm(a, b).dtype == subject.dtype.default_output.torch
    for name in subject.dtype.outputs[1:]:
        subject.check(a, b, out_dtype=dtypes.BY_NAME[name], alpha=2**-6, beta=1)


def small_integers(like):
    """Every type holds these, and every way of summing a few hundred of their products is exact."""
    return torch.randint(-1, 2, like.shape, device=like.device).float().to(like.dtype)


sizes = st.tuples(st.integers(1, 300), st.integers(1, 300), st.integers(1, 256))
few_examples = settings(max_examples=10, phases=[Phase.generate])  # shrinking takes minutes


@few_examples
@given(sizes)
def test_small_integers_multiply_exactly(subject, size):
    torch.manual_seed(0)
    a, b = (_in_aligned_rows(small_integers(each)) for each in subject.operands(*size))
    wide = torch.complex128 if subject.dtype.is_complex else torch.float64
    assert torch.equal(subject.gemm(a, b).to(wide), a.to(wide) @ b.to(wide).mT)


@few_examples
@given(sizes, st.data())
def test_an_element_depends_only_on_its_own_row_of_a_and_of_b(subject, size, data):
    if subject.dtype.is_complex:
        pytest.skip("the order of a complex sum depends on which operand is the smaller")
    if torch.version.hip:
        subject = replace(subject, config=replace(subject.config, instance="any", split_k=1))
    torch.manual_seed(0)
    a, b = map(_in_aligned_rows, subject.operands(*size))
    top, left = (data.draw(st.integers(0, rows - 1)) for rows in size[:2])
    assert torch.equal(subject.gemm(a[top:], b[left:]), subject.gemm(a, b)[top:, left:])
