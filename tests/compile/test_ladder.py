"""The ladder's steps, compiled for Ampere and Ada."""

import pytest
from gpu.harness import embedded, operands, random

from simplegemm.benchmark.check import check, poison
from simplegemm.core.device import for_target
from simplegemm.core.dtypes import FP32
from simplegemm.ladder import STEPS, launch

from .machine_code import EVERY_INSTANCE, machine_code


@pytest.mark.parametrize("target", ["sm_80", "sm_89"] if EVERY_INSTANCE else ["sm_80"])
@pytest.mark.parametrize("step", range(1, len(STEPS) + 1))
def test_a_step_compiles_to_what_it_teaches(emulated, step, target):
    emulated(target)
    # Of step 11's search, the first tiling that no other step compiles.
    for spec in launch.specs(step)[: 1 if step == 11 else None]:
        code, t = machine_code(spec, for_target(target).target), spec.tiling
        assert code.spilled_bytes == 0
        assert code.registers * t.threads <= 2**16
        assert (code.count("LDS") > 0) == (step >= 3)
        assert (code.count("LDG.E.128") > 0) == (step >= 6)
        assert code.count("BAR") == (0 if step < 3 else 2 if step < 8 else 1)
        assert code.count("FFMA") >= t.rows * t.columns * (t.k if step >= 3 else 1)
        a, b = map(embedded, operands(67, 70, 44, FP32))
        launch.gemm(spec, a, b, c := poison(random(67, 70, dtype=FP32)))
        check(c, a, b)
