"""The mma.sync families, compiled for the GPUs that they are meant for."""

import pickle

import pytest

from simplegemm.benchmark.cases import Case
from simplegemm.configs import Sm75
from simplegemm.core.device import for_target
from simplegemm.core.dtypes import BF16, E4M3, E5M2, FP16, FP32, FP64, INT8
from simplegemm.kernels.interface import GemmSpec
from simplegemm.nvidia import make_plan

from .machine_code import machine_code


def large(dtype, **options):
    """It gets the family's largest tile, which has the fewest registers to spare."""
    return Case(dtype, 16384, 16384, 4096, **options)


@pytest.mark.parametrize(
    ("target", "case", "instruction"),
    [
        ("sm_75", large(FP16), "HMMA.1688.F32"),
        ("sm_75", large(INT8, scales="row", out_dtype=BF16), "IMMA.8816.S8.S8"),
        ("sm_80", large(BF16, layout="kn"), "HMMA.16816.F32.BF16"),
        ("sm_80", large(INT8), "IMMA.16832.S8.S8"),
        ("sm_80", large(FP32, layout="kn", precision="tf32"), "HMMA.1688.F32.TF32"),
        ("sm_80", large(FP32, precision="fp16x3"), "HMMA.16816.F32"),
        ("sm_80", large(FP64, layout="mk"), "DMMA.884"),
        ("sm_86", large(FP16, layout="mn", out_dtype=FP32), "HMMA.16816.F32"),
        ("sm_89", large(BF16), "HMMA.16816.F32.BF16"),
        ("sm_89", large(E4M3, b_dtype=E5M2), "QMMA.16832.F32.E4M3.E5M2"),
        ("sm_90", large(FP64, layout="kn"), "DMMA.16x8x4"),
        ("sm_100", large(BF16), "HMMA.16816.F32.BF16"),
        ("sm_120", large(FP16), "HMMA.16816.F32"),
        ("sm_120", large(E5M2, precision="fast"), "QMMA.16832.F32.E5M2.E5M2"),
    ],
    ids=str,
)
def test_a_card_gets_its_tensor_cores_and_a_kernel_that_fits(
    check_product, target, case, instruction
):
    device = for_target(target)
    plan = make_plan(case.problem(), device, None)
    (spec,) = (step.spec for step in plan.steps if isinstance(step.spec, GemmSpec))
    # Parallel compiles get a pickled copy, which must make the same kernel.
    code = machine_code(pickle.loads(pickle.dumps(spec)), device.target)
    assert {name for name in code.opcodes if "MMA." in name and "HFMA2" not in name} == {
        instruction
    }
    assert code.spilled_bytes == 0
    assert 0 < code.shared_bytes <= device.shared_memory
    assert code.registers * spec.config.threads <= 2**16
    assert (code.count("LDGSTS") > 0) == (target != "sm_75"), "cp.async came with Ampere"
    assert code.count("STG.E.128") > 0
    check_product(target, case, plan.config, spec)


def test_every_launch_of_a_turing_plan_assembles_and_takes_what_the_launcher_passes():
    case = Case(FP16, 3, 127, 16383, bias=True, activation="relu")
    steps = make_plan(case.problem(), for_target("sm_75"), Sm75()).steps
    assert len(steps) == 3, "a copy, the product and the sum of its splits"
    for step in steps:
        assert step.spec.turing
        code = machine_code(step.spec, "sm_75")
        assert code.takes(step.arguments, step.spec)
        assert code.spilled_bytes == 0
