"""The project's kernels are right in the emulator, and wrong there once they are damaged.

tests/compile also runs one product on every GEMM kernel that it compiles.
"""

import re
from dataclasses import replace

import pytest
import torch
from gpu.harness import checked_gemm, embedded, operands, random

import simplegemm
from simplegemm.benchmark.check import WrongResultError
from simplegemm.configs import Sm80, Sm90
from simplegemm.core.dtypes import BF16, FP16, FP32
from simplegemm.selection import tiling

from . import faults, launchers
from .program import Program

PERSISTENT = Sm90((64, 48, 128), schedule="pingpong", cluster=(2, 1), split_k=1, stream_k=False)
CLUSTER_K = Sm90((16, 64, 128), schedule="cluster_k", split_k=4)
AMPERE = Sm80((32, 32, 32), split_k=1)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def kind_of(config):
    """Its target, and the type and layout that it is compiled for here."""
    return ("sm_80", FP16, "kn") if config is AMPERE else ("sm_90a", BF16, "kk")


@pytest.mark.parametrize("config", [AMPERE, CLUSTER_K], ids=str)
def test_a_ragged_product_amid_nan_with_an_epilogue(emulated, config):
    target, dtype, layout = kind_of(config)
    gpu = emulated(target)
    a, b = (
        embedded(each, pad=-each.shape[major == "k"] % 8 + 8, row_major=major == "k")
        for each, major in zip(operands(70, 75, 1101, dtype), layout, strict=True)
    )
    terms = {"alpha": 3, "beta": 2, "bias": random(75, dtype=FP32), "activation": "gelu"}
    checked_gemm(a, b, config=config, **terms)
    assert len(gpu.launched) == 1


def test_the_passes_around_a_product(emulated):
    gpu = emulated("sm_80")
    checked_gemm(*operands(33, 35, 999, FP16, "kn"), config=replace(AMPERE, split_k=3))
    names = [re.search("(Repack|Mma|Finish)Kernel", name)[1] for name, _ in gpu.launched]
    assert names == ["Repack", "Mma", "Finish"]


@pytest.mark.parametrize(
    "launch", [{}, {"cluster": (2, 2)}, {"cluster": (1, 1, 2)}, {"stream_k": True}], ids=str
)
def test_the_persistent_kernel_gives_the_same_bits_in_any_order_of_warps(emulated, launch):
    gpu, config = emulated("sm_90a", sms=16), replace(PERSISTENT, **launch)
    a, b = operands(600, 248, 520, BF16)
    first = checked_gemm(a, b, config=config)
    gpu.seed = 1
    assert torch.equal(simplegemm.gemm(a, b, config=config), first)


@pytest.mark.parametrize("launch", [{"cluster": (1, 1, 2)}, {"stream_k": True}], ids=str)
@pytest.mark.parametrize("bias_type", [FP16, BF16, FP32], ids=str)
def test_an_activation_of_partial_sums_is_never_stored(emulated, launch, bias_type):
    emulated("sm_90a", sms=16)
    terms = {"alpha": 0.1, "bias": random(248, dtype=bias_type), "activation": "gelu"}
    checked_gemm(*operands(200, 248, 520, BF16), config=replace(PERSISTENT, **launch), **terms)


@pytest.mark.parametrize("busy_sms", [0, 2])
@pytest.mark.parametrize("stream_k", [False, True])
def test_workers_that_keep_pace_all_finish(emulated, monkeypatch, stream_k, busy_sms):
    monkeypatch.setattr(tiling, "keeps_pace", lambda *_: True)
    emulated("sm_90a", sms=8, busy_sms=busy_sms)
    config, (a, b) = replace(PERSISTENT, stream_k=stream_k), operands(250, 330, 2056, BF16)
    (launch,) = simplegemm.plan(a, b, config=config).steps
    assert launch.arguments.schedule.keeps_pace
    checked_gemm(a, b, config=config)


@pytest.mark.parametrize(
    ("config", "pattern", "replacement", "error"),
    [
        (AMPERE, r"cp\.async\.wait_group[^;]*;", "", WrongResultError),
        (AMPERE, r"bar\.sync[^;]*;", "", WrongResultError),
        (PERSISTENT, r"(wgmma\.wait_group\S*)\s+1;", r"\1 2;", faults.RaceError),
        (PERSISTENT, r"fence\.proxy\.async[^;]*;", "", faults.RaceError),
        (PERSISTENT, r"\.multicast::cluster([^;]*), %rs\d+", r"\1", faults.DeadlockError),
        (PERSISTENT, r"griddepcontrol\.wait;", "", faults.RaceError),
        (CLUSTER_K, r"barrier\.cluster\.[^;]*;", "", (faults.RaceError, WrongResultError)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_kernel_fails(emulated, monkeypatch, config, pattern, replacement, error):
    def damaged(ptx, name):
        ptx, count = re.subn(pattern, replacement, ptx)
        assert count
        return Program(ptx, name)

    target, dtype, layout = kind_of(config)
    emulated(target, sms=16)
    a, b = operands(128, 96, 2048, dtype, layout)
    checked_gemm(a, b, config=config)
    monkeypatch.setattr(launchers, "load_program", damaged)
    with pytest.raises(error):
        checked_gemm(a, b, config=config)
