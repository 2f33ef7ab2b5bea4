"""Kernels that follow an array of pointers compile, and no other kernel holds that code."""

import pytest

from simplegemm.benchmark.cases import Case
from simplegemm.configs import Sm75
from simplegemm.core.device import for_target
from simplegemm.core.dtypes import BF16, C64, FP16
from simplegemm.kernels.interface import WithPointers
from simplegemm.nvidia import make_plan
from simplegemm.nvidia.pointers import PointerArray, with_pointers

from .machine_code import machine_code

HOPPER = for_target("sm_90")
ARRAYS = dict.fromkeys("ABC", PointerArray(2**40, 2, 2**30))


@pytest.mark.parametrize(
    "case",
    [
        Case(BF16, 1024, 1536, 256, 3, beta=0.5),
        Case(BF16, 16, 256, 8192, 3),
        Case(FP16, 255, 257, 129, 3, config=Sm75()),
        Case(C64, 65, 67, 33, 3),
    ],
    ids=str,
)
def test_only_a_kernel_with_pointers_loads_them(case):
    steps = with_pointers(make_plan(case.problem(), HOPPER, case.config), ARRAYS).steps
    following = [step for step in steps if isinstance(step.spec, WithPointers)]
    assert following
    for step in following:
        code, plain = (machine_code(each, HOPPER.target) for each in (step.spec, step.spec.spec))
        assert code.count("LDG.E.64") > plain.count("LDG.E.64")
        assert not step.spec.turing or code.takes(step.arguments, step.spec)
