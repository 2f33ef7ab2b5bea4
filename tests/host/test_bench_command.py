import json
import math
from itertools import product
from pathlib import Path

import pytest
import torch

from simplegemm.benchmark import cublaslt, overheads
from simplegemm.benchmark.cases import LAYOUTS, Case
from simplegemm.benchmark.peers import NoPeerError
from simplegemm.benchmark.results import Results, RowResult, Times
from simplegemm.core import dtypes

SUITE = """class,dtype,batch,m,n,k,a_major,b_major,options
plain,bf16,1,64,64,64,k,k,
plain,fp16,2,32,48,40,m,n,
[/bold] $\\x$,fp16,1,32,32,32,k,k,bias activation=relu
refused,bf16,1,8,8,8,k,k,config=Sm75
huge,fp16,1,1000000,1000000,8,k,k,
"""
TIMED = ("--method", "flushed,rotating,sustained")


@pytest.fixture
def suite(tmp_path):
    path = tmp_path / "suite.csv"
    path.write_text(SUITE)
    return path


def test_bench_measures_saves_and_is_shown_again(command, gpu, suite, tmp_path):
    saved, plot = tmp_path / "results.json", tmp_path / "chart.png"
    result = command("bench", suite, *TIMED, "--json", saved, "--plot", plot)
    assert (result.status, result.err) == (0, "")
    assert plot.read_bytes().startswith(b"\x89PNG")
    body = json.loads(saved.read_text())
    assert (body["version"], body["gpu"]) == (2, "Fake H100") and "torch" in body["versions"]
    first, *_, refused, huge = body["rows"]
    assert first["class"] == "plain" and first["config"].startswith(("Sm90(", "Direct("))
    times = {"ours_us": 100, "peer_us": 150, "cublaslt_us": None, "rivals_us": {}}
    assert first["times"]["rotating"] == times
    assert first["extra_bytes"] == 512
    assert "cannot run" in refused["skipped"] and "too large" in huge["skipped"]
    assert "[/bold] $\\x$" in result.out and gpu.compiled
    assert command("report", saved).out == result.out


def test_graphs_rotate_three_times_l2_for_a_millisecond(command, gpu, suite):
    assert command("bench", suite, "--class", "Plain", "--method", "rotating").status == 0
    ours, peers = gpu.graphs
    operands = {launch.args[0].data_ptr(): launch.args for launch in ours}
    assert sum(tensor.nbytes for each in operands.values() for tensor in each) >= 3 * 2**16
    assert 1000 <= 100 * len(ours) < 3000 and 1000 <= 150 * len(peers) < 3000


def test_the_stronger_peer_has_columns_of_its_own(command, gpu, suite, monkeypatch, tmp_path):
    def fastest(case, data):
        if case.batch > 1:
            raise NoPeerError("cuBLASLt offers no kernel")
        return lambda data: lambda: setattr(gpu, "last_config", "cuBLASLt")

    monkeypatch.setattr(cublaslt, "fastest", fastest)
    gpu.our_time = lambda config: 125.0 if config == "cuBLASLt" else 100.0
    saved, plot = tmp_path / "r.json", tmp_path / "r.svg"
    result = command("bench", suite, *TIMED, "--cublaslt", "--json", saved, "--plot", plot)
    plain = Results.load(saved).by_class()["plain"]
    assert (plain["rotating"].ratios, plain["rotating (Lt)"].ratios) == ([1.5, 1.5], [1.25])
    assert "offers no kernel" in result.out and command("report", saved).out == result.out
    assert "flushed (Lt)" in plot.read_text()


def test_every_row_of_the_small_suite_is_one_that_gemm_takes(command):
    listed = command("bench", Path(__file__).parents[2] / "bench" / "small.csv", "--list").out
    assert "9x1031x517 fp32 kk" in listed and "2048x4096x4 bf16 kk" in listed


def test_overheads(command, gpu, monkeypatch):
    monkeypatch.setattr(overheads, "LARGE_SIZE", 32)
    out = command("bench", "--method", "overhead").out
    assert "repeated call: 10.0 us" in out and "torch.mm: 15.0 us" in out and "512 bytes" in out


def test_a_failed_cold_call_is_reported(refusal, gpu, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "the cold first call failed" in refusal("bench", "--method", "cold")


def test_a_wrong_row_fails_the_run_and_keeps_the_others(refusal, gpu, suite, tmp_path):
    gpu.corrupt = lambda c: c.dtype == torch.bfloat16 and c[1, 2].fill_(math.nan)
    saved = tmp_path / "results.json"
    assert "1 of 5 rows failed: C[1, 2] is nan" in refusal("bench", suite, *TIMED, "--json", saved)
    wrong, right, *_ = Results.load(saved).rows
    assert wrong.failed and not wrong.times and right.times


def test_an_impossible_rate_fails(refusal, gpu, suite):
    gpu.peer_time = 1e-6
    assert "above the card's peak" in refusal("bench", suite, "--method", "flushed")


def test_an_interrupted_run_keeps_its_rows(command, gpu, suite, tmp_path):
    def interrupt(c):
        if c.ndim == 3:
            raise KeyboardInterrupt

    gpu.corrupt = interrupt
    assert command("bench", suite, *TIMED, "--json", tmp_path / "r.json").status == 130
    assert [row.problem for row in Results.load(tmp_path / "r.json").rows] == ["64x64x64 bf16 kk"]


def test_options_are_checked_before_measuring(refusal, gpu, suite, tmp_path):
    assert "cannot write in" in refusal("bench", suite, "--json", tmp_path / "no" / "r.json")
    assert "overwritten" in refusal("bench", suite, "--json", suite)
    assert "not a regular file" in refusal("bench", suite, "--json", tmp_path)
    assert ".png" in refusal("bench", suite, "--plot", tmp_path / "chart.txt")
    assert "use one of plain" in refusal("bench", suite, "--class", "plane")
    assert "use one of flushed" in refusal("bench", suite, "--method", "fast")
    assert "positive" in refusal("bench", suite, "--seconds", "nan")
    assert "No such file" in refusal("bench", tmp_path / "missing.csv")
    assert "no row was timed" in refusal("bench", suite, *TIMED, "--class", "refused")
    assert not gpu.compiled and suite.read_text() == SUITE


def test_without_a_gpu_only_listing_works(command, refusal):
    assert "needs a GPU" in refusal("bench")
    assert "4095x4097x4093 bf16 kk" in command("bench", "--list", "--class", "odd").out


def test_a_class_is_its_geometric_mean_and_worst_row():
    rows = [RowResult("a", "", times={"flushed": Times(1, peer)}) for peer in (0.5, 8)]
    summary = Results("", "", {}, 1, rows=rows).by_class()["a"]["flushed"]
    assert (summary.mean, summary.worst) == (pytest.approx(2), 0.5)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "not valid JSON"),
        ("[]", "simplegemm-bench"),
        ('{"format": "simplegemm-bench", "version": 3}', "version 3"),
        ('{"format": "simplegemm-bench", "version": 1, "rows": [3]}', "damaged"),
    ],
)
def test_report_names_what_is_wrong_with_a_file(refusal, tmp_path, text, cause):
    (tmp_path / "r.json").write_text(text)
    assert cause in refusal("report", tmp_path / "r.json")


@pytest.mark.parametrize(("layout", "batch"), list(product(LAYOUTS, (1, 3))))
def test_a_case_has_its_layout_and_its_peer_computes_the_same(layout, batch):
    for terms in ({}, {"beta": 0.5}, {"bias": True}):
        case = Case(dtypes.FP32, 8, 16, 24, batch, layout, **terms)
        data = case.operands("cpu")
        assert case.problem().layout == layout
        assert case.verify(data, case.peer(data)).of_bound <= 1


@pytest.mark.parametrize("dtype", [dtypes.E4M3, dtypes.INT8, dtypes.FP64, dtypes.C64], ids=repr)
def test_the_peers_of_the_other_types_compute_the_same(dtype):
    scales = [] if dtype.is_complex else [{"scales": each} for each in Case.SCALES]
    beta = 2j if dtype.is_complex else 2
    for terms in ({}, *scales, {"batch": 2, "layout": "mn", "alpha": -1, "beta": beta}):
        output = dtypes.FP32 if dtype == dtypes.E4M3 else None
        case = Case(dtype, 32, 48, 64, out_dtype=output, **terms)
        data = case.operands("cpu")
        assert case.verify(data, case.peer(data)).of_bound <= 1


@pytest.mark.parametrize("precision", [None, "tf32", "fp16x3"])
def test_only_the_tf32_peer_may_use_tf32(precision, monkeypatch):
    monkeypatch.setattr(torch, "mm", lambda *_, out: torch.backends.cuda.matmul.allow_tf32)
    case = Case(dtypes.FP32, 8, 8, 8, precision=precision)
    assert case.peer(case.operands("cpu"))() == (precision == "tf32")
    assert not torch.backends.cuda.matmul.allow_tf32
