"""Complex products in emulation: the passes around a real GEMM."""

from dataclasses import replace

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from simplegemm.benchmark.check import WrongResultError
from simplegemm.configs.gfx import BY_TARGET
from simplegemm.core import complex as lowering
from simplegemm.core.dtypes import C64, C128, FP32, FP64

from .harness import functions, run
from .variants import DOUBLE, EVERY_INSTANCE, SINGLE, Variant, each_of, padded, random

# The libraries of the real products.
REAL = [SINGLE, DOUBLE]
if EVERY_INSTANCE:
    REAL += [Variant(target, "skinny", dtype) for target in BY_TARGET for dtype in (FP32, FP64)]


def call_of(variant, shape, batch=(), **changes):
    dtype = {FP32: C64, FP64: C128}[variant.dtype]
    variant = variant._replace(dtype=dtype, **changes)
    return variant.operands(*shape, batch) | {"target": variant.target, "config": variant.config()}


@each_of(REAL)
def test_a_plain_product_is_written_straight_into_c(gpu, variant):
    plan = run(gpu, **call_of(variant, (9, 10, 22)))
    assert (functions(plan)[0], functions(plan)[-1]) == ("expand", "combine")
    assert len(gpu.launched) == len(plan.steps) - 1  # an alpha of 1 needs no last pass
    run(gpu, **call_of(variant, (9, 10, 22)), alpha=2 - 1j)


@each_of(REAL[:2])
@settings(max_examples=8, suppress_health_check=list(HealthCheck))
@given(
    shape=st.tuples(*[st.integers(1, 9).map(lambda size: 2 * size)] * 3),
    layout=st.sampled_from(["kkn", "knm", "mkn", "mnm"]),
    conjugated=st.sets(st.sampled_from(["a", "b", "c", "bias"]), min_size=1),
    alpha=st.sampled_from([0.5 + 2j, 1, -3]),
    beta=st.sampled_from([1j, 0, -1.5]),
)
def test_random_calls(gpu, variant, shape, layout, conjugated, alpha, beta):
    call = call_of(variant, shape, layout=layout, beta=beta)
    call["bias"] = random(shape[1:2], C64 if variant == SINGLE else C128)
    run(gpu, **call | {name: call[name].conj() for name in conjugated}, alpha=alpha)


@each_of(each for each in REAL if each.dtype == FP64)
@pytest.mark.parametrize("shape", [(16, 32, 16), (3, 5, 7)])
def test_complex128_is_exact_on_integers(gpu, variant, shape):
    call = call_of(variant, shape, batch=(2,), beta=2j)
    for name in "abc":
        torch.view_as_real(call[name]).random_(-(2**20), 2**20)
    exact = call["a"] @ call["b"].mH + 2j * call["c"]
    run(gpu, **call | {"b": call["b"].conj()})
    assert torch.equal(call["c"], exact)


@DOUBLE.group
@pytest.mark.parametrize("shape", [(6, 40, 4), (8, 6, 80)], ids=["long N", "long K"])
def test_parts_take_turns_in_a_small_workspace(gpu, monkeypatch, shape):
    monkeypatch.setattr(lowering, "SPARE_WORKSPACE_BYTES", 0)
    call = call_of(DOUBLE, shape, layout="mkn", beta=1 + 1j, bias=C128)
    assert functions(run(gpu, **call, alpha=-2j)).count("combine") > 1


@pytest.mark.parametrize("target", BY_TARGET)
@pytest.mark.parametrize("dtype", [C64, C128], ids=str)
def test_with_no_product_only_the_epilogue_runs(gpu, target, dtype):
    nowhere, c = torch.empty(0, dtype=dtype.torch), padded((2, 6, 70), dtype, column_major=True)
    a, b, bias = nowhere.view(2, 6, 0), nowhere.view(70, 0), random((70,), dtype)
    assert functions(run(gpu, target, a, b, c, bias, beta=3 - 1j)) == ["combine"]


@each_of(REAL)
@pytest.mark.parametrize("function", ["expand", "combine"])
def test_a_planted_wrong_sign_is_caught(gpu, variant, function):
    def flipped(step):
        return replace(step, signs=(-step.signs[0], *step.signs[1:]))

    def edit(plan):
        steps = [flipped(step) if step.function == function else step for step in plan.steps]
        return replace(plan, steps=tuple(steps))

    with pytest.raises(WrongResultError):
        run(gpu, **call_of(variant, (2, 2, 2)), alpha=2, edit=edit)


@DOUBLE.group
def test_the_smaller_operand_is_the_one_that_is_expanded(gpu):
    plan = run(gpu, **call_of(DOUBLE, (2, 40, 6), beta=1 + 1j, bias=C128), alpha=-2j)
    assert [step.problem.a.buffer for step in plan.steps if step.function == "expand"] == ["A"]
