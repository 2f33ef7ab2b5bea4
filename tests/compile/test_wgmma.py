"""The Hopper kernels compile to the instructions that they are written for, and spill no sums."""

from dataclasses import replace

import pytest

from simplegemm import selection
from simplegemm.benchmark.cases import Case
from simplegemm.configs import Sm90
from simplegemm.core.device import for_target
from simplegemm.core.dtypes import BF16, E4M3, E5M2, FP16, FP32, INT8
from simplegemm.kernels.interface import FinishSpec, GemmSpec
from simplegemm.nvidia import make_plan
from simplegemm.nvidia.planner import normalize

from .machine_code import EVERY_INSTANCE, machine_code

HOPPER = for_target("sm_90")
PLAIN = Case(BF16, 4096, 4096, 4096)
PROMOTED = replace(PLAIN, dtype=E4M3, b_dtype=E5M2, scales="row")
UNALIGNED = replace(PLAIN, k=4095)
FUSED = replace(PLAIN, beta=1.0, bias=True, activation="gelu")


def kernels_for(case):
    configs = selection.survey(normalize(case.problem())[0], HOPPER, None)[1].configs
    return list(dict.fromkeys(config.compiled for config in configs))


SAMPLE = kernels_for(PLAIN) if EVERY_INSTANCE else kernels_for(PLAIN)[2::4]


@pytest.fixture
def compiled(check_product):
    def compiled(case, config):
        config = replace(config, cluster=(1, 1), split_k=1, stream_k=False)
        steps = make_plan(case.problem(), HOPPER, config).steps
        (spec,) = (step.spec for step in steps if isinstance(step.spec, GemmSpec))
        code = machine_code(spec, HOPPER.target)
        # For some tiles the assembler parks one scalar of the current task on the stack.
        assert code.spilled_bytes <= 8 * config.is_persistent
        check_product(HOPPER.target, case, config, spec)
        return code

    return compiled


def largest(case, schedule):
    """The kernel that is shortest of registers."""
    configs = [config for config in kernels_for(case) if config.schedule == schedule]
    return max(configs, key=lambda config: config.accumulators)


@pytest.mark.parametrize("config", SAMPLE + kernels_for(UNALIGNED)[-1:], ids=repr)
def test_kernels_use_wgmma_and_tma(compiled, config):
    code = compiled(PLAIN, config)
    assert code.count("HGMMA") >= 4
    # ptxas waits after each wgmma when it cannot prove that the accumulators are left alone.
    assert code.count("WARPGROUP.DEPBAR") < code.count("HGMMA")
    assert bool(code.count("UTMALDG")) != config.unaligned_loads
    assert bool(code.count("UTMASTG")) == config.is_persistent
    assert any("MULTICAST" in name for name in code.opcodes) == config.is_persistent
    assert code.ptx.count(".param .") <= 24, "the driver copies each by itself, at every launch"


@pytest.mark.parametrize(
    "config", [each for each in kernels_for(PROMOTED) if each.is_persistent], ids=repr
)
def test_promoted_fp8_adds_short_sums_on_cuda_cores(compiled, config):
    code = compiled(PROMOTED, config)
    assert code.count(f"QGMMA.64x{config.tile[1]}x32.F32.E4M3.E5M2") >= 4
    assert code.count("FADD") >= config.accumulators


@pytest.mark.parametrize(
    ("case", "schedule", "instruction"),
    [
        (replace(PLAIN, dtype=FP16, layout="mn", out_dtype=FP32), "cooperative", "HGMMA"),
        (replace(PLAIN, dtype=FP16, layout="kn"), "cluster_k", "HGMMA"),
        (replace(PLAIN, layout="mk", n=4095, bias=True), "cooperative", "HGMMA"),
        (FUSED, "cooperative", "HGMMA"),
        (FUSED, "pingpong", "HGMMA"),
        (replace(PLAIN, beta=1.0), "cooperative", "HGMMA"),
        (replace(PROMOTED, precision="fast", bias=True, activation="silu"), "pingpong", "QGMMA"),
        (replace(PROMOTED, precision="fast", bias=True), "cooperative", "QGMMA"),
        (PROMOTED, "cluster_k", "QGMMA"),
        (replace(PLAIN, dtype=INT8), "pingpong", "IGMMA"),
        (replace(PLAIN, dtype=FP32, precision="tf32"), "cooperative", "TF32"),
        (replace(PLAIN, dtype=FP32, precision="fp16x3"), "cooperative", "HGMMA"),
    ],
    ids=str,
)
def test_other_types_layouts_and_epilogues(compiled, case, schedule, instruction):
    code = compiled(case, largest(case, schedule))
    assert any(instruction in name for name in code.opcodes)


def test_no_sum_is_atomic(compiled):
    split = Sm90(tile=(128, 128, 64), cluster=(1, 1), schedule="pingpong")
    for code in (compiled(PLAIN, split), machine_code(FinishSpec(FP32, BF16), HOPPER.target)):
        assert code.spilled_bytes == code.count("RED") == 0
        # The counter of work items has 64 bits. A sum would be a float.
        assert all(".64" in name for name in code.opcodes if name.startswith("ATOM"))
