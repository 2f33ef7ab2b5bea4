import json
import math
import re
import subprocess
import sys

import pytest

from simplegemm.benchmark import metrics
from simplegemm.benchmark.cases import Case
from simplegemm.core import dtypes
from simplegemm.core.device import Device, for_target
from simplegemm.frontend import reference

PARSED_LINES = re.compile(
    r"^Time elapse: ([\d.]+)ms\nTFLOPS: ([\d.]+)\nBandwidth: ([\d.]+)GB/s$", re.MULTILINE
)


def test_without_a_gpu_it_says_so_first_and_times_the_reference():
    done = subprocess.run(
        [sys.executable, "-m", "simplegemm", "3", "2", "1", "4", "--device", "cpu"],
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith("No GPU") and "Device: CPU reference path" in done.stdout
    ms, tflops, _ = map(float, PARSED_LINES.search(done.stdout).groups())
    assert tflops == pytest.approx(2 * 3 * 2 * 1 * 4 / ms / 1e9, rel=1e-4)


def test_json_is_all_that_standard_output_holds(command):
    result = command("--json", 8, 8, 8, 2, "--dtype", "BF16", "--batch", 3, "--compare")
    figures = json.loads(result.out)
    assert figures["problem"] == "3x8x8x8 bf16 kk" and figures["peak_tflops"] is None
    assert result.err.startswith("No GPU was found") and "--compare" in result.err


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        (
            "--dtype e4m3 --b-dtype e5m2 --scales row --precision fast",
            "e4m3,e5m2 kk row scales fast",
        ),
        ("--dtype int8 --scales tensor --out-dtype bf16", "int8 kk to bf16 tensor scales"),
        ("--dtype int8 --layout kn", "int8 kn"),
        ("--dtype fp32 --precision TF32", "fp32 kk tf32"),
        ("--dtype c128", "c128 kk"),
    ],
)
def test_every_kind_of_type(command, options, problem):
    figures = json.loads(command(8, 8, 8, 2, "--json", *options.split()).out)
    assert figures["problem"] == f"8x8x8 {problem}"


def test_figures_follow_their_definitions(command, gpu):
    result = command(300, 500, 64, 45, "--config", "Sm90(tile=(128, 256, 64))", "--compare")
    ms, tflops, bandwidth = map(float, PARSED_LINES.search(result.out).groups())
    assert ms == pytest.approx(4.5)
    assert tflops == pytest.approx(2 * 300 * 500 * 64 / 100e-6 / 1e12)
    assert bandwidth == pytest.approx((300 * 64 * 2 + 500 * 64 * 3 + 300 * 500) * 2 / 100e-6 / 1e9)
    assert "Minimum DRAM traffic: 4.024GB/s" in result.out
    assert "Device: Fake H100" in result.out and "Config: Sm90(tile=(128, 256, 64)" in result.out
    assert "of 1071 TFLOPS" in result.out and "its time over ours is 1.500" in result.out
    assert result.out.count("TFLOPS:") == 1


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "Missing argument"),
        ("8 8 8", "ITERS"),
        ("8 8 x 1", "'K'"),
        ("-8 8 8 1", "M is -8"),
        ("8 0 8 1", "N is 0"),
        ("8 8 8 0", "ITERS"),
        ("8 8 8 1 --comprae", "--comprae"),
        ("bnech", "bnech"),
        ("8 8 8 1 --dtype fp61", "'fp61' is unknown"),
        ("8 8 8 1 --dtype int32", "cannot be int32"),
        ("8 8 8 1 --out-dtype bf16", "torch.float16 or torch.float32"),
        ("8 8 8 1 --layout nk", "kk, kn, mk, mn"),
        ("8 8 8 1 --config Sm90(tile=3)", "tile is 3"),
        ("8 8 8 1 --device cuda", "needs a GPU"),
        ("8 8 8 1 --device tpu", "'tpu'"),
        ("9999999 9999999 8 1", "GiB of host memory"),
        ("99999999999 8 8 1", "2,147,418,112"),
    ],
)
def test_bad_arguments_give_one_line(refusal, line, cause):
    assert cause in refusal(*line.split())


def test_gpu_refusals(refusal, gpu):
    assert "GiB of GPU memory, and 80.0 GiB is free" in refusal(10**6, 10**6, 8, 1)
    assert "the last GPU is cuda:0" in refusal(8, 8, 8, 1, "--device", "cuda:1")
    assert "cannot run" in refusal(8, 8, 8, 1, "--config", "Sm90(tile=(100, 100, 64))")


def test_a_nan_or_an_impossible_rate_fails(refusal, gpu):
    gpu.our_time = lambda config: 1e-4
    assert "above the card's peak" in refusal(64, 64, 64, 1)
    gpu.our_time = lambda config: math.nan
    assert "timed at nan" in refusal(64, 64, 64, 1)
    gpu.corrupt = lambda c: c[5, 7].fill_(math.nan)
    assert "C[5, 7] is nan" in refusal(64, 64, 64, 1)


def test_the_cpu_path_is_checked_too(refusal, monkeypatch):
    right = reference.gemm
    monkeypatch.setattr(reference, "gemm", lambda *arguments: right(*arguments) + 1)
    assert "should be" in refusal(8, 8, 8, 1)


def test_peak_is_derived_or_unknown():
    case = Case(dtypes.BF16, 8, 8, 8)
    a100 = Device("NVIDIA A100", (8, 0), 108, 0, 0)
    assert metrics.peak_tflops(case, a100, 1410) == pytest.approx(312, abs=0.5)  # its data sheet
    sheet = {(dtypes.INT8, None): 624, (dtypes.FP32, "tf32"): 156, (dtypes.FP32, "fp16x3"): 104}
    sheet |= {(dtypes.FP32, None): 19.5, (dtypes.C128, None): 19.5}
    for (dtype, precision), rate in sheet.items():
        other = Case(dtype, 8, 8, 8, precision=precision)
        assert metrics.peak_tflops(other, a100, 1410) == pytest.approx(rate, rel=0.01)
    assert metrics.peak_tflops(case, a100, None) is None
    assert metrics.peak_tflops(case, for_target("sm_89"), 2520) is None
    assert metrics.peak_tflops(case, Device("NVIDIA H20", (9, 0), 78, 0, 0), 1980) is None


def test_info_without_a_gpu(command, tmp_path):
    out = command("info").out
    assert "GPU: none found" in out and "nvidia-cutlass-dsl: " in out
    assert f"Kernel cache: {tmp_path / 'cache'}" in out


def test_info_shows_each_gpu(command, gpu, tmp_path):
    (tmp_path / "user").mkdir()
    (costs := tmp_path / "user" / "fake-h100.costs.json").touch()
    out = command("info").out
    assert f"fitted costs: {costs}" in out
    assert "GPU 0: Fake H100, sm_90a, 132 SMs" in out and "config: Sm90()" in out
