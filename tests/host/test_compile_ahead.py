"""A missing kernel starts the compiles of those that are likely to follow it."""

import os
from functools import partial

import pytest
from test_workers import wait_until

from simplegemm import nvidia
from simplegemm.benchmark.cases import Case
from simplegemm.benchmark.models import MODELS
from simplegemm.core.device import for_target
from simplegemm.core.dtypes import BF16, FP16, FP32
from simplegemm.frontend import calls
from simplegemm.jit import ahead, kernels, workers
from simplegemm.kernels.interface import FinishSpec, RepackSpec
from simplegemm.nvidia.ahead import likely_specs

pytestmark = pytest.mark.xdist_group("workers")
# The server starts in 4 s, and a compile takes 1.7 s. After a miss, a call waits for its own kernel
# and a later one for the predicted ones, so this many misses fit in 30 s.
MAX_MISSES = 7


def misses(cases, device):
    """How many of these calls find a kernel that nothing has started to compile."""
    started, count = set(), 0
    for problem in (case.problem() for case in cases):
        needed = {step.spec for step in nvidia.make_plan(problem, device, None).steps}
        if not needed <= started:
            started |= needed | set(likely_specs(problem, device, None))
            count += 1
    return count


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_a_server_s_row_counts_are_foreseen(target):
    rows = [*range(1, 300), *range(300, 4097, 7)]
    assert misses((Case(BF16, m, 4096, 4096) for m in rows), for_target(target)) <= MAX_MISSES


@pytest.mark.parametrize("model", list(MODELS)[:3])
def test_a_training_step_is_foreseen(model):
    layers = [layer[:2] for layer in MODELS[model]]
    cases = [Case(BF16, 2048, n, k) for n, k in layers]
    for n, k in layers[::-1]:
        cases += [Case(BF16, 2048, k, n, layout="kn"), Case(BF16, n, k, 2048, layout="mn")]
    assert misses(cases, for_target("sm_90")) <= MAX_MISSES


def test_the_plan_s_other_kernels_and_the_predicted_ones_reach_the_cache(monkeypatch):
    monkeypatch.delenv("SIMPLEGEMM_COMPILE_AHEAD")
    first, second, predicted = FinishSpec(FP32, FP16), RepackSpec(2), RepackSpec(4)
    ahead.compile_ahead([first, second], partial(list, [predicted]), "sm_90a")
    wait_until(lambda: all(kernels.is_compiled(spec, "sm_90a") for spec in (second, predicted)))
    assert not kernels.is_compiled(first, "sm_90a")
    assert workers.run(partial(os.nice, 0)) == os.nice(0)


@pytest.mark.parametrize("setting, is_warm, jobs", [("", False, 1), ("0", False, 0), ("", True, 0)])
def test_binding_a_plan_starts_work_only_on_a_miss(monkeypatch, gpu, setting, is_warm, jobs):
    monkeypatch.setenv("SIMPLEGEMM_COMPILE_AHEAD", setting)
    monkeypatch.setattr(kernels, "is_compiled", lambda *_: is_warm)
    monkeypatch.setattr(kernels, "get", lambda *_: None)
    monkeypatch.setattr(workers, "submit", (submitted := []).append)
    calls.forget_plans()
    calls.bind(Case(BF16, 4096, 4096, 4096).problem(), 0, None)
    calls.forget_plans()
    assert len(submitted) == jobs
