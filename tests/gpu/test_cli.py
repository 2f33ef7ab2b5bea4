"""The commands on a real GPU. They assert what was measured, never how fast it was."""

import json
import re

import pytest
import torch

import simplegemm
from simplegemm import cli
from simplegemm.benchmark.results import METHODS, Results
from simplegemm.frontend import api

SUITE = """class,dtype,batch,m,n,k,a_major,b_major,options
plain,fp16,1,512,768,1024,k,k,
plain,fp16,4,255,257,129,k,n,
fused,fp16,1,512,768,1024,k,k,bias activation=gelu_tanh
fused,fp16,1,512,768,1024,k,k,beta=1
"""


@pytest.fixture
def output_of(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("SIMPLEGEMM_TABLE_DIR", str(tmp_path / "tables"))

    def invoke(*arguments):
        status = cli.invoke(list(map(str, arguments)))
        out, err = capsys.readouterr()
        assert status == 0, out + err
        return out

    yield invoke
    api.forget_plans()


def test_run_prints_the_three_lines(output_of):
    out = output_of(1024, 768, 512, 30, "--compare")
    lines = re.search(r"Time elapse: (\S+)ms\nTFLOPS: (\S+)\nBandwidth: (\S+)GB/s\n", out)
    ms, tflops, _ = map(float, lines.groups())
    assert tflops == pytest.approx(2 * 1024 * 768 * 512 * 30 / ms / 1e9, rel=1e-4)
    assert torch.cuda.get_device_name() in out and "its time over ours" in out


def test_run_as_json(output_of):
    figures = json.loads(output_of(255, 257, 129, 3, "--layout", "kn", "--batch", 4, "--json"))
    assert 0 < figures["relative_error"] < 2**-11
    assert figures["bandwidth_gb_s"] >= figures["minimum_dram_gb_s"]
    if re.fullmatch(r"NVIDIA H[12]00[^G]*(GB HBM3)?", figures["device"]):  # not a MIG slice
        assert 700 < figures["peak_tflops"] < 1100


def test_too_large_a_problem_is_one_line(capsys):
    assert cli.invoke(["1000000", "1000000", "64", "1"]) == 1
    assert re.fullmatch(r"error: .* GiB of GPU memory, .*\n", capsys.readouterr().err)


def test_bench_by_every_method(output_of, tmp_path):
    suite, saved, plot = (tmp_path / name for name in ("suite.csv", "saved.json", "plot.svg"))
    suite.write_text(SUITE)
    output_of("bench", suite, "--seconds", 0.05, "--json", saved, "--plot", plot)
    results = Results.load(saved)
    assert [tuple(row.times) for row in results.rows] == [METHODS] * 4
    assert 0 < results.overheads["cold_call_s"] < results.overheads["cold_process_s"]
    assert results.overheads["host_us"] > 0 and "<svg" in plot.read_text()


@pytest.mark.skipif(torch.version.hip is not None, reason="cuBLASLt is NVIDIA's")
def test_cublaslt_computes_every_row(output_of, tmp_path):
    suite, saved = tmp_path / "suite.csv", tmp_path / "saved.json"
    suite.write_text(SUITE)
    output_of("bench", suite, "--cublaslt", "--method", "flushed,rotating", "--json", saved)
    for row in Results.load(saved).rows:
        assert row.times["rotating"].cublaslt_us, row.no_cublaslt


def test_later_calls_use_what_tune_saved(output_of, tmp_path):
    output_of("tune", "48x1024x2048", "--candidates", 6, "--json", tmp_path / "tune.json")
    (row,) = json.loads((tmp_path / "tune.json").read_text())["rows"]
    a, b = (torch.empty(rows, 2048, dtype=torch.float16, device="cuda") for rows in (48, 1024))
    plan = simplegemm.plan(a, b)
    assert repr(plan.config) == row["winner"] and str(tmp_path) in plan.reason


def test_info(output_of):
    assert f"config: {simplegemm.configs.for_device()}" in output_of("info")
