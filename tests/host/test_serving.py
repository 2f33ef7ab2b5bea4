"""A server whose M changes with every request needs only kernels that `precompile` builds."""

import pytest

from simplegemm import nvidia
from simplegemm.benchmark.cases import Case
from simplegemm.core.device import for_target
from simplegemm.core.dtypes import BF16, E4M3, FP16
from simplegemm.nvidia import catalog


@pytest.mark.parametrize("target", ["sm_75", "sm_80", "sm_89", "sm_90"])
def test_m_from_1_to_4096_needs_only_precompiled_kernels(target):
    device = for_target(target)
    problems = (Case(FP16, m, 4096, 4096).problem() for m in range(1, 4097))
    plans = (nvidia.make_plan(problem, device, None) for problem in problems)
    needed = {step.spec for plan in plans for step in plan.steps}
    assert 1 < len(needed) <= 40
    assert needed <= set(catalog.specs(device, FP16, FP16, ["kk"], [catalog.Epilogue()]))


@pytest.mark.parametrize("scales", ["tensor", "row"])
def test_precompile_has_the_kernels_for_each_kind_of_scale(scales):
    device = for_target("sm_90")
    problems = (Case(E4M3, m, 4096, 4096, scales=scales).problem() for m in (1, 100, 700, 4096))
    needed = {step.spec for each in problems for step in nvidia.make_plan(each, device, None).steps}
    ready = catalog.specs(device, E4M3, BF16, ["kk"], [catalog.Epilogue()], scales=scales)
    assert needed <= set(ready)
