"""The kernels that run before and after a product."""

import pytest

from simplegemm.benchmark.cases import Case
from simplegemm.configs import Sm75
from simplegemm.core.device import for_target
from simplegemm.core.dtypes import C64, FP32
from simplegemm.kernels.interface import GemmSpec, HalvesSpec, RepackSpec
from simplegemm.nvidia import make_plan

from .machine_code import machine_code


@pytest.mark.parametrize(
    "spec", [RepackSpec(4, transposes=True), HalvesSpec(k_major=False)], ids=str
)
def test_aligned_operands_are_read_in_whole_vectors(spec):
    code = machine_code(spec, "sm_90a")
    assert code.count("LDG.E.128") >= 4 and code.spilled_bytes == 0


def test_the_complex_passes_assemble_for_turing_and_take_what_the_launcher_passes():
    steps = make_plan(Case(C64, 512, 512, 64).problem(), for_target("sm_75"), Sm75()).steps
    expand, combine = (step for step in steps if not isinstance(step.spec, GemmSpec))
    for step in (expand, combine):
        assert step.spec.turing and step.spec.real == FP32
        assert machine_code(step.spec, "sm_75").takes(step.arguments, step.spec)
