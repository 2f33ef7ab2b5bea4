import json
import os
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest
import stress_on_cpu
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from simplegemm.core.device import for_target
from simplegemm.stress import job as jobs

FP32 = "R_32F R_32F R_32F R_32F"
SIZES = "5 6 7 9 8 10 2"


def line(types=FP32, ops="OP_N OP_T", sizes=SIZES, rest="0.05"):
    return f"stress {types} {ops} {sizes} {rest}".split()


@pytest.fixture
def stress(command, monkeypatch):
    def run(*arguments, gpus=2, disturb=lambda worker: None):
        stress_on_cpu.install(monkeypatch.setattr, gpus, disturb)
        return command(*arguments)

    return run


def at(gpu, iteration, action):
    return lambda worker: (
        (worker.gpu.index, worker.iteration) == (gpu, iteration) and action(worker)
    )


def test_output_has_coralgemms_columns(stress):
    result = stress(*line(rest="1 times hostname threaded"))
    header, *rows = result.out.splitlines()
    columns = "device_0_[GFLOPS] device_1_[GFLOPS] timestamp_[sec] device_0_[us] device_1_[us]"
    assert header == f" {columns}" and len(rows) > 1
    assert all(row.endswith(f"{100:14}{100:14}\t{socket.gethostname()}") for row in rows)
    assert float(rows[-1].split()[2]) >= 1
    assert result.status == 0 and "PASS" in result.err and "power cap" in result.err


@pytest.mark.parametrize(
    ("word", "products"),
    [("ex", 1), ("strided", 3), ("batched", 3), ("strided lt", 1), ("batched lt", 3)],
)
def test_a_span_of_zero_is_one_row(stress, word, products):
    result = stress(*line("C_32F " * 4, sizes="50 50 50 50 50 50 3", rest=f"0 {word}"), gpus=1)
    gflops, _ = result.out.split()
    assert float(gflops) == 8 * 50**3 * products / 100e-6 / 1e9


@pytest.mark.parametrize("rest", ["0", "0 testing", "0 zeroBeta strided"])
@pytest.mark.parametrize(
    "types",
    [
        "R_8B R_8F R_32F R_32F",
        "R_16B R_16B R_32F R_32F",
        "R_16F R_16F R_16F R_16F",
        "R_8I R_8I R_32I R_32I",
        "R_64F R_64F R_64F R_64F",
        "c_64f c_64f c_64f c_64f",
    ],
)
def test_each_precision_passes(stress, types, rest):
    result = stress(*line(types, "OP_C OP_N", rest=rest), gpus=1)
    assert result.status == 0, result.err


@settings(max_examples=25, deadline=None, derandomize=True)
@given(*[st.sampled_from(jobs.OPS)] * 2, *[st.integers(1, 6)] * 3, st.integers(6, 9))
def test_products_follow_the_blas_definition(op_a, op_b, m, n, k, ld):
    job = jobs.parse(line("C_64F " * 4, f"{op_a} {op_b}", f"{m} {n} {k} {ld} {ld} {ld} 2")[1:])
    worker = stress_on_cpu.CpuWorker(job, 0, lambda worker: None)
    worker.warm_up()

    def blas(elements, op, rows, columns):
        i, j = np.ogrid[:rows, :columns]
        picked = elements.numpy().ravel()[i + j * ld if op == "OP_N" else j + i * ld]
        return picked.conj() if op == "OP_C" else picked

    own = worker.verifier
    a, b = blas(own.a.elements[1], op_a, m, k), blas(own.b.elements[1], op_b, k, n)
    expected = 2.71828 * a @ b + 3.14159 * blas(own.initial, "OP_N", m, n)
    np.testing.assert_allclose(blas(own.c.elements[1], "OP_N", m, n), expected)
    assert a.real.min() >= 0 and a.real.max() <= 1


def flip_a_bit(worker):
    worker.c.mT.view(torch.int32)[1, 4, 3] ^= 1


def write_a_nan(worker):
    worker.c[1, 3, 4] = torch.nan


@pytest.mark.parametrize("fault", [flip_a_bit, write_a_nan])
def test_corruption_is_reported_with_its_gpu_time_and_position(stress, fault, tmp_path):
    log, plot = tmp_path / "log.json", tmp_path / "plot.png"
    result = stress(*line(), "--json", log, "--plot", plot, disturb=at(1, 1, fault))
    assert result.status == 1 and "PASS" not in result.err and "FAIL: device_0" not in result.err
    assert "FAIL: device_1 (cuda:1 on node) was wrong in 1 of" in result.err
    assert " s: row 3, column 4 of matrix 1 is" in result.err
    saved = json.loads(log.read_text())
    assert (saved["version"], saved["passed"]) == (1, False)
    assert [device["mismatch_count"] for device in saved["devices"]] == [0, 1]
    assert saved["devices"][0]["history"][0]["watts"] == 650.5
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("rest", ["0.05", "0.05 testing"])
def test_a_gpu_that_is_always_wrong_fails(stress, rest):
    result = stress(*line(rest=rest), gpus=1, disturb=lambda worker: worker.c[1, 3, 4].add_(1))
    assert result.status == 1 and "the first result is wrong: C[1, 3, 4]" in result.err


def test_the_others_go_on_when_a_worker_dies(stress):
    def die(worker):
        raise RuntimeError("CUDA error: uncorrectable ECC error")

    result = stress(*line(rest="0.05 threaded"), disturb=at(0, 1, die))
    assert result.status == 1 and "FAIL: device_0" in result.err and "ECC" in result.err
    dead, alive, _ = result.out.splitlines()[-1].split()
    assert dead == "nan" and alive != "nan"


def test_a_slow_gpu_is_flagged(stress):
    slow = at(2, 0, lambda worker: setattr(worker, "microseconds", 125.0))
    result = stress(*line(), gpus=3, disturb=slow)
    assert result.err.count("SLOW") == 1 and "device_2 (cuda:2 on node) ran at 80%" in result.err


def test_ctrl_c_prints_the_summary(stress):
    interrupt = at(0, 3, lambda worker: os.kill(os.getpid(), signal.SIGINT))
    result = stress(*line(rest="500"), disturb=interrupt)
    assert result.status == 130 and "INTERRUPTED" in result.err and "Fake H100" in result.err


def test_a_run_that_verified_nothing_fails(stress):
    def interrupt(worker):
        raise KeyboardInterrupt

    result = stress(*line(), disturb=interrupt)
    assert result.status == 1
    assert "FAIL: device_0 (cuda:0 on node) verified no iteration" in result.err


def test_words_that_cannot_be_honoured_say_so(stress):
    notes = stress(*line(rest="0 hostA coherentA coherentC")).err
    assert "coherentA has no effect: CUDA" in notes and "without hostC" in notes


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (line(sizes="5 6 7 4 8 10 2"), "LDA is 4; it must be at least 5"),
        (line(ops="OP_T OP_N", sizes="5 6 7 7 6 10 2"), "LDB is 6; it must be at least 7"),
        (line(sizes="5 6 7 9 8 4 2"), "LDC is 4"),
        (line(sizes="5 -1 7 9 8 10 2"), "N is '-1'"),
        (line(sizes="5 6 7 9 8 10 999999"), "strided"),
        (line(rest="1 stridded"), "'stridded'; use one of batched"),
        (line(rest="nan"), "time span is 'nan'"),
        (line(rest=""), "TIME_SPAN is missing"),
        (line(rest="1 --seconds 1"), "pass it alone"),
        (line(rest="1 --venodr"), "No such option: --venodr"),
        (line(ops="OP_N T"), "OP_B is 'T'"),
        (line("R_16F R_16B R_32F R_32F"), "only R_8B and R_8F can be mixed"),
        (line("R_8F R_8F R_8F R_32F"), "R_8F gives R_16B or R_16F or R_32F"),
        (line("R_64F R_64F R_64F R_32F"), "takes R_64F"),
        (line(), "needs a GPU"),
    ],
)
def test_bad_lines_are_refused(refusal, arguments, reason):
    assert reason in refusal(*arguments)


def test_fp8_means_the_cards_own_encoding():
    job = jobs.parse(line("R_8F R_8B R_32F R_32F")[1:])
    for target, suffix in (("sm_90", ""), ("gfx942", "fnuz"), ("gfx950", "")):
        own = job.on(for_target(target))
        assert (own.a.dtype.name, own.b.dtype.name) == (f"e4m3{suffix}", f"e5m2{suffix}")


def test_a_type_that_the_card_lacks_is_named_with_a_way_out(gpu, refusal):
    torch.cuda.get_device_properties(0).major = 8
    reason = refusal(*line("R_8F R_8F R_32F R_32F"))
    assert "R_8F" in reason and "--vendor" in reason


def test_the_full_load_suits_the_gpu():
    turing, hopper = (jobs.parse(jobs.full_load(for_target(x), 60)) for x in ("sm_75", "sm_90"))
    assert (turing.a.dtype.name, hopper.a.dtype.name, hopper.seconds) == ("fp16", "bf16", 60)


def test_rank_0_reports_for_a_rank_that_errs_and_then_dies():
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --local-addr 127.0.0.1"
    torchrun += " --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    result = subprocess.run(
        [sys.executable, *torchrun.split(), stress_on_cpu.__file__, *line(rest="20")],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode != 0
    assert result.stdout.count("device_0_[GFLOPS] device_1_[GFLOPS]") == 1
    assert "row 3, column 4 of matrix 0 is nan" in result.stderr
    assert "FAIL: device_1 (cuda:1 on node) stopped at" in result.stderr
    assert "FAIL: device_0" not in result.stderr
