"""`simplegemm ladder`, on a GPU that is faked."""

import json
import math

import pytest

from simplegemm.ladder import STEPS, launch
from simplegemm.ladder.common import Tiling
from simplegemm.ladder.step10_more_accumulators import fits


@pytest.fixture
def steps(gpu, monkeypatch):
    """A step multiplies on the CPU, and takes longer the smaller its tile is."""

    def gemm(spec, a, b, c):
        gpu.corrupt(c.copy_(a @ b.T))
        gpu.last_config = spec.tiling

    monkeypatch.setattr(launch, "gemm", gemm)
    gpu.our_time = lambda t: 50 if t == "default" else 2**24 / (t.m * t.n) + t.k + len(t.spread)
    return gpu


def test_every_step_is_listed_with_its_best_tiling_and_saved(steps, command, tmp_path):
    file, chart = tmp_path / "ladder.json", tmp_path / "ladder.png"
    result = command("ladder", 40, 50, 60, "--json", file, "--plot", chart)
    assert result.status == 0 and "1. naive" in result.out and "300.0%" in result.out
    saved = json.loads(file.read_text())
    assert (saved["format"], saved["version"]) == ("simplegemm-ladder", 1)
    *_, tuned, ieee, split, peer = rungs = saved["rungs"]
    assert len(rungs) == len(STEPS) + 3
    assert tuned["config"].startswith("128x256x8")
    assert tuned["microseconds"] <= min(tuned["slower"].values())
    assert ieee["config"].startswith(("Simt", "Direct")) and split["name"] == "simplegemm fp16x3"
    assert ieee["tflops"] == pytest.approx(2 * 40 * 50 * 60 / 50e6)
    assert (ieee["share"], peer["share"]) == (3, 1)
    assert chart.read_bytes().startswith(b"\x89PNG")


def test_one_step_compiles_and_runs_alone(steps, command):
    out = command("ladder", 8, 8, 8, "--step", 3).out
    assert steps.compiled == set(launch.specs(3))
    assert "3. shared tiles" in out and "naive" not in out and "ieee" not in out


def test_a_nan_is_a_failure_and_not_a_time(steps, refusal):
    steps.corrupt = lambda c: c[2, 3].fill_(math.nan)
    assert "10. more accumulators: C[2, 3] is nan" in refusal("ladder", 8, 8, 8, "--step", 10)


def test_a_rate_above_the_peak_is_a_failure(steps, refusal):
    steps.our_time = lambda t: 0.4
    error = refusal("ladder", 256, 256, 256, "--step", 10)
    assert "10. more accumulators: 83.9 TFLOPS is above the card's peak of 66.9" in error


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("64 64", "give M, N and K, or none"),
        ("64 -1 64", "N is -1"),
        ("--step 12", "--step is '12'; use one of 1, 2"),
        ("--plot chart.gif", "must end in .png"),
        ("1000000 1000000 8", "too large"),
    ],
)
def test_bad_arguments_are_named(steps, refusal, arguments, reason):
    assert reason in refusal("ladder", *arguments.split())


def test_no_gpu_is_named(refusal):
    assert "needs a GPU" in refusal("ladder")


def test_128_sums_a_thread_fit_256_threads_but_not_512():
    assert fits(Tiling(128, 256, 8, 256, 8, 16))
    assert not fits(Tiling(256, 256, 8, 512, 8, 16))
