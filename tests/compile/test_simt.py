"""The CUDA-core kernel, compiled for the GPUs that it is meant for."""

import re

import pytest

from simplegemm.benchmark.cases import Case
from simplegemm.configs import Simt, Sm89
from simplegemm.core.device import for_target
from simplegemm.core.dtypes import FP32, FP64
from simplegemm.kernels.interface import GemmSpec
from simplegemm.nvidia import make_plan

from .machine_code import machine_code

LARGE = (16384, 16384, 4096)


def compiled(target, case):
    device = for_target(target)
    plan = make_plan(case.problem(), device, case.config)
    (spec,) = (step.spec for step in plan.steps if isinstance(step.spec, GemmSpec))
    assert isinstance(spec.config, Simt)
    return spec, machine_code(spec, device.target)


@pytest.mark.parametrize(
    ("target", "case"),
    [
        ("sm_75", Case(FP32, *LARGE)),
        ("sm_75", Case(FP64, *LARGE, layout="mk")),
        ("sm_80", Case(FP32, 64, 4096, 4096, layout="kn")),
        ("sm_89", Case(FP32, 8, 4096, 4096, config=Sm89())),
        ("sm_90", Case(FP32, *LARGE)),
        ("sm_120", Case(FP32, 512, 512, 512, layout="mn")),
    ],
    ids=str,
)
def test_a_card_gets_a_kernel_that_fits_and_rounds_no_input(check_product, target, case):
    spec, code = compiled(target, case)
    config = spec.config
    rows, columns = config.thread_tile
    assert code.count("FFMA" if case.dtype is FP32 else "DFMA") >= rows * columns * config.tile[2]
    assert not [name for name in code.opcodes if re.match("[HD]G?MMA", name)]
    assert code.spilled_bytes == 0
    assert 0 < code.shared_bytes <= for_target(target).shared_memory
    assert code.registers * config.threads <= 2**16
    assert {"LDG", "LDS", "STG"} <= {name[:3] for name in code.opcodes if ".128" in name}
    check_product(target, case, config, spec)


def test_multiply_adds_read_their_sum_and_their_new_factor_from_different_banks():
    """Registers alternate between two banks. Short of registers, the assembler gets half wrong."""
    _, code = compiled("sm_90", Case(FP32, *LARGE))
    pairs = re.findall(r"FFMA R\d+, R\d+\.reuse, R(\d+)\S*, R(\d+)", code.sass)
    conflicts = [pair for pair in pairs if int(pair[0]) % 2 == int(pair[1]) % 2]
    assert len(pairs) > 700 and len(conflicts) < len(pairs) / 10
