"""Selection and planning for AMD GPUs. Nothing here needs a toolchain."""

import math
import subprocess
import sys
from itertools import product

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from simplegemm import configs, hip, nvidia
from simplegemm.configs import Gfx90a, Gfx942, Sm90
from simplegemm.core.device import for_target
from simplegemm.core.dtypes import (
    BF16,
    C64,
    C128,
    E4M3,
    E4M3FNUZ,
    E5M2,
    E5M2FNUZ,
    FP16,
    FP32,
    FP64,
    INT8,
)
from simplegemm.core.problem import round_up

from .harness import describe, device

MI300X = device("gfx942:sramecc+:xnack-", compute_units=304)


def matrix(shape, dtype, column_major=False, padding=0, step=1):
    *batch, rows, columns = shape
    rows, columns = (columns, rows) if column_major else (rows, columns)
    storage = torch.empty(
        *batch, rows, (columns + padding) * step, dtype=dtype.torch, device="meta"
    )
    view = storage[..., : columns * step : step]
    return view.mT if column_major else view


def dense(m, n, k, dtype=FP16, batch=(), **options):
    a, b = matrix((*batch, m, k), dtype), matrix((*batch, n, k), dtype)
    return describe(a, b, matrix((*batch, m, n), dtype.default_output), **options)


@pytest.mark.parametrize(
    ("shape", "instance", "splits"),
    [
        ((8192, 8192, 8192), "large", False),
        ((8192, 8192, 64), "mid", False),
        ((2048, 2048, 2048), "mid", False),
        ((256, 256, 16384), "mid", True),
        ((4, 256, 16384), "skinny", True),
        ((50257, 1, 768), "skinny", False),
        ((127, 129, 65), "any", False),
    ],
)
def test_selection(shape, instance, splits):
    config = hip.make_plan(dense(*shape), MI300X, None).config
    assert (type(config), config.instance, config.split_k > 1) == (Gfx942, instance, splits)
    assert configs.parse(repr(config)) == config


def test_the_plan_says_why_a_faster_instance_was_passed_over():
    assert "large instance needs A in aligned runs" in str(
        hip.make_plan(dense(8192, 8192, 8191), MI300X, None)
    )


def test_every_m_from_1_to_4096_needs_few_builds():
    plans = (hip.make_plan(dense(m, 4096, 4096), MI300X, None) for m in range(1, 4097))
    assert len({step.build for plan in plans for step in plan.steps}) <= 6


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (Sm90(), "is an AMD GPU; use None or Gfx942"),
        (Gfx90a(), "it is for gfx90a"),
        (Gfx942(instance="large"), "K above 64"),
        (Gfx942(instance="mid"), "needs C in aligned runs"),
        (Gfx942(tile=(8, 8, 8)), "no instance has that tile"),
        (Gfx942(instance="any", tile=(8, 8, 8)), r"has tile \(64, 64, 32\)"),
        (Gfx942(split_k=2), "split_k takes no batch"),
    ],
)
def test_a_config_that_cannot_run_is_refused_with_the_reason(config, message):
    with pytest.raises(ValueError, match=message):
        hip.make_plan(dense(64, 63, 64, batch=(2,)), MI300X, config)


def test_other_refusals_name_their_cause():
    with pytest.raises(ValueError, match="gfx1100; on AMD simplegemm needs gfx90a, gfx942, gfx950"):
        hip.make_plan(dense(8, 8, 8), device("gfx1100"), None)
    with pytest.raises(ValueError, match="instance is 'huge'"):
        Gfx942(instance="huge")
    with pytest.raises(ValueError, match="stages is 3"):
        Gfx942(stages=3)
    with pytest.raises(ValueError, match="no bias or activation"):
        dense(8, 8, 8, INT8, activation="relu")
    with pytest.raises(ValueError, match="it is for gfx942"):
        nvidia.make_plan(dense(8, 8, 8), for_target("sm_90"), Gfx942())


@pytest.mark.parametrize(
    ("target", "dtype", "advice"),
    [
        ("gfx90a", E4M3, "fp16 or bf16"),
        ("gfx90a", E5M2FNUZ, "fp16 or bf16"),
        ("gfx942", E5M2, "e4m3fnuz .* or e5m2fnuz "),
        ("gfx950", E4M3FNUZ, "e4m3 .* or e5m2 "),
    ],
)
def test_an_fp8_encoding_that_the_card_lacks_is_refused_by_name(target, dtype, advice):
    with pytest.raises(TypeError, match=rf"has no {dtype} \({dtype.torch}\); convert to {advice}"):
        hip.make_plan(dense(8, 8, 8, dtype), device(target), None)


@pytest.mark.parametrize("dtype", [BF16, FP64, C64], ids=str)
@pytest.mark.parametrize("k", [4096, 4097])
def test_batch_invariant_plans_differ_only_in_their_sizes(dtype, k):
    libraries = set()
    for m, batch, column_major in product([1, 7, 8192], [(), (3,)], [False, True]):
        a, c = (matrix((*batch, m, size), dtype, column_major) for size in (k, 512))
        problem = describe(a, matrix((512, k), dtype), c, batch_invariant=True)
        steps = hip.make_plan(problem, MI300X, None).steps
        libraries |= {(step.build, step.problem.k) for step in steps if step.function == "gemm"}
    assert len(libraries) == 1


def test_gfx90a_is_not_taken_for_hopper():
    assert configs.family_of(for_target("gfx90a")) == Gfx90a()


def test_planning_imports_nothing_of_nvidia():
    script = (
        "import sys, simplegemm.hip;"
        "print([name for name in sys.modules if name.split('.')[0] in ('cutlass', 'tvm_ffi')])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


@st.composite
def problems(draw, dtypes):
    size = st.integers(1, 300) | st.integers(1, 2**14).map(lambda x: 16 * x) | st.just(2**30 + 8)
    batch = st.sampled_from([(), (3,), (70000,), (2, 3)])

    def fits_in_memory(sizes):
        batch, m, n, k = sizes
        return math.prod(batch) * (m * n + m * k + n * k) < 2**35

    batch, m, n, k = draw(st.tuples(batch, size, size, size).filter(fits_in_memory))
    dtype = draw(st.sampled_from(dtypes))
    layout = st.tuples(st.booleans(), st.sampled_from([0, 0, 1, 16]), st.sampled_from([1, 1, 1, 2]))
    a, b = (matrix((*batch, rows, k), dtype, *draw(layout)) for rows in (m, n))
    return describe(a, b, matrix((*batch, m, n), dtype.default_output, *draw(layout)))


def assert_ck_can_run(step):
    """CK's and HIP's limits, restated from their side."""
    macros = {name.removeprefix("SG_"): value for name, value in step.build.macros}
    problem, tile_m, tile_n = step.problem, int(macros["TILE_M"]), int(macros["TILE_N"])
    for matrix, is_row_major, vector in (
        (problem.a, macros["A_K_MAJOR"] == "1", int(macros["LOAD_VECTOR"])),
        (problem.b, macros["B_K_MAJOR"] == "1", int(macros["LOAD_VECTOR"])),
        (problem.c, True, int(macros["STORE_VECTOR"])),
    ):
        by_rows = matrix if is_row_major else matrix.transposed
        (rows, columns), (pitch, unit) = by_rows.shape, by_rows.strides
        assert unit == 1 or columns == 1
        assert max(rows * columns, (rows - 1) * pitch + columns) * matrix.dtype.size < 2**31
        assert all(stride < 2**31 for stride in matrix.batch_strides)
        starts = (matrix.offset // matrix.dtype.size, pitch, *matrix.batch_strides)
        assert all(count % vector == 0 for count in (columns, *starts))
    rows, columns = round_up(problem.m, tile_m), round_up(problem.n, tile_n)
    assert ((rows - 1) * problem.c.strides[0] + columns) * problem.c.dtype.size < 2**31
    assert rows // tile_m * columns // tile_n * 256 < 2**32 and problem.batch_count < 2**16
    assert macros["PIPELINE"] == "v1" or problem.k > 2 * int(macros["TILE_K"])


@settings(max_examples=400, derandomize=True, deadline=None)
@given(problems([FP16, BF16, FP32, FP64, INT8, E4M3FNUZ]))
def test_any_problem_gets_launches_that_fit_and_cover_it(problem):
    plan = hip.make_plan(problem, MI300X, None)
    repeats = math.prod(plan.host_loop.sizes)
    products = written = copied = 0
    for step in plan.steps:
        part = step.problem
        elements = part.batch_count * part.m * part.n
        if step.function == "gemm":
            assert_ck_can_run(step)
            products += elements * part.k
        if step.function == "copy":
            copied += part.batch_count * part.m * (part.n * part.c.dtype.size + 128)
        written += elements * (part.c.buffer == "C")
    assert written * repeats == problem.batch_count * problem.m * problem.n
    assert products == written * problem.k
    assert plan.workspace_bytes <= copied + 64 * 2**20


@settings(max_examples=100)
@given(problems([C64, C128]))
def test_any_complex_problem_gets_launches_that_fit_and_cover_it(problem):
    assume(max(problem.m, problem.n, problem.k) < 2**29)
    plan = hip.make_plan(problem, MI300X, None)
    products = 0
    for step in plan.steps:
        if step.function == "gemm":
            assert_ck_can_run(step)
            products += step.problem.batch_count * step.problem.m * step.problem.n * step.problem.k
    expected = 4 * problem.batch_count * problem.m * problem.n * problem.k
    assert products * math.prod(plan.host_loop.sizes) == expected
