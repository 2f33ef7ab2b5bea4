"""`simplegemm stress` on a real GPU. They assert what was verified, never how fast it was."""

import itertools
import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from simplegemm import cli, configs
from simplegemm.frontend import api
from simplegemm.stress import job as jobs
from simplegemm.stress import worker
from simplegemm.stress.memory import Allowance

from .harness import supports

FP16 = "R_16F R_16F R_32F R_32F"
SIZES = "256 192 320 328 336 264 3"


def line(types=FP16, ops="OP_T OP_N", rest="0"):
    return f"stress {types} {ops} {SIZES} {rest}".split()


@pytest.fixture
def stress(capsys):
    def invoke(*arguments, devices="0"):
        status = cli.invoke([*map(str, arguments), "--devices", devices])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return invoke


def assert_passes(result):
    assert result.status == 0 and "PASS" in result.err, result.err
    assert float(result.out.splitlines()[-1].split()[0]) > 0


@pytest.mark.parametrize(
    "types",
    [
        "R_8B R_8F R_32F R_32F",
        "R_16B R_16B R_16B R_32F",
        "R_8I R_8I R_32I R_32I",
        *(f"{name} " * 4 for name in ("R_32F", "R_64F", "C_32F", "C_64F")),
    ],
)
def test_every_precision(stress, types):
    if not supports(configs.for_device(), jobs.PRECISIONS[types.split()[0]]):
        pytest.skip(f"this GPU does not offer {types}")
    for rest in ("0", "0 testing", "0 hostA hostB hostC"):
        assert_passes(stress(*line(types, "OP_C OP_N", rest)))


@pytest.mark.parametrize("ops", ["OP_N OP_N", "OP_N OP_T", "OP_T OP_C"])
def test_every_op(stress, ops):
    assert_passes(stress(*line(ops=ops)))


def test_every_word_with_two_workers(stress):
    together = ["hostA coherentA sharedA threaded", "hostC coherentC strided zeroBeta"]
    for words in [*jobs.WORDS, *together]:
        result = stress(*line(rest=f"0.01 {words}"), devices="0,0")
        assert_passes(result)
        assert "device_1_[GFLOPS]" in result.out


def test_matrices_lie_where_the_words_say():
    job = jobs.parse(line(rest="0 hostA sharedB")[1:])
    first, second = worker.make_workers(job, [0, 0])
    first.warm_up()
    second.warm_up()
    (a, b, c), (other_a, other_b, other_c) = first.batches, second.batches
    assert a.owner.is_pinned() and a.memory.is_cuda and a.memory.data_ptr() == a.owner.data_ptr()
    assert b.memory.data_ptr() == other_b.memory.data_ptr()
    assert a.memory.data_ptr() != other_a.memory.data_ptr() and c.memory is not other_c.memory


def test_the_vendors_blas_replaces_ours(stress, monkeypatch):
    monkeypatch.setattr(api, "gemm", None)
    for rest in ("0.01", "0.01 strided", "0.01 batched"):
        assert_passes(stress(*line("R_16F " * 3 + "R_32F", rest=rest), "--vendor"))


@pytest.mark.parametrize("name", ["R_16F", "R_16B"])
def test_the_vendors_16_bit_results_pass(stress, name):
    assert_passes(stress(*line(f"{name} " * 3 + "R_32F"), "--vendor"))


def test_a_job_keeps_to_the_memory_that_is_free(stress, monkeypatch):
    """The vendor's calls take no workspace of ours, so all that is left goes to verifying."""
    own, spare = 16 * 4096 * (2 * 64 * 2 + 4096 * 4), 2**28
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (own + spare, own + spare))
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    assert_passes(stress(*f"stress {FP16} OP_T OP_N 4096 4096 64 64 64 4096 16 0 --vendor".split()))
    assert torch.cuda.max_memory_reserved() - before <= own + spare


def flip_a_bit(c):
    c.view(torch.int32)[40, 30] ^= 1


def write_a_nan(c):
    c[40, 30] = torch.nan


@pytest.mark.parametrize("copies_c", [True, False])
@pytest.mark.parametrize("fault", [flip_a_bit, write_a_nan])
def test_one_wrong_element_is_caught(stress, monkeypatch, tmp_path, fault, copies_c):
    monkeypatch.setattr(worker, "allowances", lambda *_: [Allowance(copies_c, 2**16)])
    gemm, calls, log = api.gemm, itertools.count(), tmp_path / "log.json"
    second_call_after_warm_up = 1 + 3 + 1

    def faulty(a, b, c, **terms):
        gemm(a, b, c, **terms)
        if next(calls) == second_call_after_warm_up:
            fault(c)

    monkeypatch.setattr(api, "gemm", faulty)
    result = stress(*line(rest="0.05"), "--json", log)
    assert result.status == 1 and "row 30, column 40 of matrix 1" in result.err
    (device,) = json.loads(log.read_text())["devices"]
    assert device["mismatch_count"] == 1 and "FAIL: device_0 (cuda:0" in result.err
    assert torch.version.hip or device["history"][0]["celsius"] > 0


def test_a_hung_gpu_counts_as_dead(stress, monkeypatch):
    start = worker.Worker.start

    def stall(self):
        self.patience = 0.005
        with torch.cuda.stream(self.stream):
            torch.cuda._sleep(200_000_000)
        start(self)

    monkeypatch.setattr(worker.Worker, "start", stall)
    result = stress(*line(rest="5"))
    torch.cuda.synchronize()
    assert result.status == 1 and "did not finish" in result.err


def test_two_ranks_give_one_report():
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --local-addr 127.0.0.1"
    torchrun += " --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 -m simplegemm"
    result = subprocess.run(
        [sys.executable, *torchrun.split(), *line(rest="0.1 --devices 0,0")],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0 and result.stderr.count("PASS") == 1, result.stderr
    assert result.stdout.count("device_0_[GFLOPS] device_1_[GFLOPS]") == 1
