"""The steps around the product: which there are, and how much memory they take."""

import math
from collections import Counter
from itertools import product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from simplegemm.benchmark.cases import Case
from simplegemm.configs import Sm90
from simplegemm.core.complex import SPARE_WORKSPACE_BYTES, _halves
from simplegemm.core.device import for_target
from simplegemm.core.dtypes import C64, C128, E4M3, E4M3FNUZ, FP32, FP64, INT8
from simplegemm.core.problem import round_up
from simplegemm.frontend import operands
from simplegemm.kernels.interface import GemmSpec
from simplegemm.nvidia import catalog, make_plan
from simplegemm.nvidia.planner import normalize

HOPPER = for_target("sm_90")
layouts = st.sampled_from(["kk", "kn", "mk", "mn"])
sizes = st.sampled_from([1, 7, 64, 1000, 4096, 20_001])
batches = st.sampled_from([(), (3,), (70, 2)])


def describe(dtype, m, n, k, layout="kk", batch=(), has_bias=False, **terms):
    def empty(rows, columns, row_major=True, dtype=dtype):
        shape = (rows, columns) if row_major else (columns, rows)
        tensor = torch.empty(*batch, *shape, dtype=dtype.torch, device="meta")
        return tensor if row_major else tensor.mT

    a, b = empty(m, k, layout[0] == "k"), empty(n, k, layout[1] == "k")
    c = empty(m, n, dtype=dtype.default_output)
    return operands.describe(a, b, c, c.new_empty(n) if has_bias else None, **terms)


def steps(problem):
    return [str(step) for step in make_plan(problem, HOPPER, None).steps]


@pytest.mark.parametrize(("layout", "names"), [("kn", "B"), ("mk", "A"), ("mn", "A and B")])
def test_8_bit_operands_arrive_k_major(layout, names):
    transpose, product = make_plan(describe(INT8, 4096, 4096, 4096, layout), HOPPER, None).steps
    assert str(transpose).startswith(f"transpose {names} ") and product.spec.layout == "kk"


def test_selection_sees_the_problem_that_the_kernel_runs():
    split, _ = normalize(describe(FP32, 64, 48, 20, "kn", precision="fp16x3"))
    assert str(split) == "64x48x64 fp16 -> fp32, layout kn, scales, fp16x3"
    real, _ = normalize(describe(C128, 64, 48, 20, has_bias=True, reads_c=True))
    assert str(real) == "64x96x40 fp64 -> fp64, layout kk"


def test_a_plain_complex_product_copies_neither_a_nor_c():
    plan = make_plan(describe(C128, 4096, 4096, 4096), HOPPER, None)
    assert len(plan.steps) == 3 and plan.workspace_bytes == 2 * 4096**2 * C128.size


def test_the_smaller_complex_operand_is_the_one_that_doubles():
    assert steps(describe(C64, 512, 8192, 8192))[0].startswith("expand A")


@settings(max_examples=150, deadline=None, derandomize=True)
@given(sizes, sizes, sizes, layouts, batches, st.sampled_from([None, "tf32", "fp16x3"]), st.data())
def test_complex_workspace_is_at_most_padded_copies(m, n, k, layout, batch, precision, data):
    reads_c = data.draw(st.booleans())
    problem = describe(C64, m, n, k, layout, batch, precision=precision, reads_c=reads_c)
    padded = sum(round_up(x, 16) * round_up(y, 16) for x, y in ((m, k), (n, k), (m, n)))
    limit = math.prod(batch) * padded * C64.size + SPARE_WORKSPACE_BYTES
    assert make_plan(problem, HOPPER, None).workspace_bytes <= limit


def multiplications(problem):
    """The addresses of the two factors and of the sum, for each."""

    def at(matrix, *index):
        strides = (*matrix.batch_strides, *matrix.strides)
        return matrix.offset + matrix.dtype.size * sum(map(int.__mul__, index, strides))

    indices = product(*map(range, (*problem.batch, problem.m, problem.n, problem.k)))
    return Counter(
        (at(problem.a, *x, i, p), at(problem.b, *x, j, p), at(problem.c, *x, i, j))
        for *x, i, j, p in indices
    )


@settings(max_examples=60, deadline=None, derandomize=True)
@given(*[st.integers(2, 5)] * 3, layouts, st.lists(st.integers(2, 6), max_size=2))
def test_halves_multiply_the_same_elements(m, n, k, layout, batch):
    problem = describe(C64, m, n, k, layout, batch, has_bias=True)
    first, second = _halves(problem)
    assert multiplications(first) + multiplications(second) == multiplications(problem)
    assert (first.k < k) == second.reads_c == (second.bias is None)
    assert second.c.offset % second.c.alignment == second.a.offset % second.a.alignment == 0


@pytest.mark.parametrize(
    ("dtype", "precision"),
    [(INT8, None), (E4M3, "fast"), (FP32, "tf32"), (FP32, "fp16x3"), (FP64, None), (C64, None)],
    ids=str,
)
@pytest.mark.parametrize("layout", ["kk", "mk", "kn"])
def test_the_catalog_holds_every_kernel_of_a_plan(dtype, precision, layout):
    terms = [catalog.Epilogue()]
    known = catalog.specs(HOPPER, dtype, dtype.default_output, [layout], terms, precision=precision)
    family = Sm90()  # The catalog leaves out the direct kernel.
    for m, n, k in product((3, 257, 4096), (48, 1001, 8192), (0, 33, 4096)):
        plan = make_plan(describe(dtype, m, n, k, layout, precision=precision), HOPPER, family)
        assert {step.spec for step in plan.steps} <= set(known), plan
        assert k == 0 or any(isinstance(step.spec, GemmSpec) for step in plan.steps)


@pytest.mark.parametrize("types", [(E4M3FNUZ, E4M3FNUZ), (E4M3, E4M3FNUZ)], ids=str)
def test_amds_fp8_encodings_are_refused_by_name(types):
    problem = Case(types[0], 64, 64, 64, b_dtype=types[1]).problem()
    with pytest.raises(TypeError, match=r"no e4m3fnuz \(torch.float8_e4m3fnuz\); convert to e4m3 "):
        make_plan(problem, for_target("sm_90"), None)
