"""Gated, residual, grouped and quantized cases: their checks, their peers and the commands."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial, partialmethod
from pathlib import Path

import pytest
import torch

import simplegemm
from simplegemm.benchmark import rivals, suite
from simplegemm.benchmark.cases import Case
from simplegemm.benchmark.check import WrongResultError
from simplegemm.benchmark.layer_cases import LayerCase
from simplegemm.benchmark.results import Results
from simplegemm.cli.options import example_case
from simplegemm.core.device import describe, for_target
from simplegemm.core.dtypes import BF16, E4M3, FP16
from simplegemm.frontend import api
from simplegemm.nvidia import make_plan

pytestmark = pytest.mark.filterwarnings("ignore:.*reference path")

GATED = LayerCase(BF16, 24, 32, 64, gate=True, activation="silu")
CASES = [
    GATED,
    LayerCase(FP16, 24, 32, 64, epilogue="residual", bias=True, activation="gelu"),
    LayerCase(BF16, 40, 32, 64, groups=9),
    LayerCase(BF16, 6, 32, 64, groups=9, gate=True, activation="gelu_tanh", epilogue="residual"),
    LayerCase(BF16, 24, 32, 96, layout="mn", k_groups=3),
    LayerCase(BF16, 5, 32, 256, weights="int4"),
    LayerCase(BF16, 9, 32, 64, weights="mxfp4", groups=3, gate=True, activation="silu"),
    LayerCase(E4M3, 16, 32, 64, scales="row", gate=True, activation="relu"),
    LayerCase(E4M3, 16, 32, 64, scales="tensor", gate=True, groups=2),
    LayerCase(BF16, 5, 32, 256, weights="int4", zero_point=True, scale_dtype=FP16),
    LayerCase(E4M3, 16, 200, 300, scales="block"),
]


@pytest.fixture(autouse=True)
def no_inductor(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(torch.compiler, "reset", lambda: None)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_check_passes_our_result_and_no_other(case):
    data = case.operands("cpu")
    assert case.verify(data).of_bound <= 1
    first = data.a.float()
    first[:, 0] = 0
    for wrong in (data._replace(a=first.to(data.a.dtype)), data._replace(c=data.c.clone())):
        with pytest.raises(WrongResultError):
            case.verify(data, case.ours(wrong))


@pytest.mark.parametrize("case", CASES[:4] + CASES[5:8], ids=str)
def test_the_peer_computes_the_same_thing(case):
    """It rounds between its steps, so our bound is not its own."""
    data = case.operands("cpu").clone()
    ours = case.ours(data)().float()
    data.c.zero_()
    assert (case.peer(data)().float() - ours).norm() < 0.02 * ours.norm()


def test_routing_is_uneven_and_only_the_weights_that_are_met_count():
    sizes = LayerCase(BF16, 32768, 8, 8, groups=128).group_sizes
    assert sum(sizes) == 32768 and max(sizes) > 4 * min(sizes)
    few = LayerCase(BF16, 1, 64, 64, groups=128, gate=True, weights="int4")
    assert (few.traffic, few.flops) == (2 * 64 * 2 + 64 * 64, 4 * 64 * 64)


def test_every_shipped_row_has_a_plan_on_hopper():
    rows = suite.read(Path(__file__).parents[2] / "bench" / "layers.csv")
    for row in {row.group: row for row in rows}.values():
        assert make_plan(row.case.problem(), for_target("sm_90"), None).steps


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("epilogue=x+1", "use residual"),
        ("groups=0", "whole number"),
        ("groups=2 k_groups=2", "one of groups and k_groups"),
        ("groups=99999", "65,536"),
        ("gate beta=1", "no batch, alpha or beta"),
        ("weights=int3", "int4"),
        ("group_size=64", "add weights"),
        ("zero_point", "add weights"),
        ("weights=int4 scale_dtype=int8", "use fp16, bf16 or fp32"),
        ("weights=int4 group_size=48", "group_size"),
        ("scales=block", "for fp8"),
        ("scales=blocks", "tensor, row, block"),
    ],
)
def test_a_bad_option_is_named(tmp_path, refusal, options, message):
    (path := tmp_path / "suite.csv").write_text(f"m,n,k,options\n8,128,128,{options}\n")
    line = refusal("bench", path, "--list")
    assert "line 2" in line and message in line


def test_options_are_read_in_any_case_and_spacing():
    typed = example_case(
        "bf16", None, None, None, None, None, " GATE  Activation = SiLU Groups=8.0"
    )
    assert (typed.gate, typed.activation, typed.groups) == (True, "silu", 8)
    with pytest.raises(ValueError, match="precision is in --options"):
        example_case("fp32", None, None, "tf32", None, None, "precision=ieee")


@pytest.fixture
def layers(gpu, monkeypatch, tmp_path):
    """A suite file, on a fake GPU that runs layers on the reference path."""

    def gemm(*, config, **arguments):
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_available", lambda: False)
            simplegemm.gemm(**arguments)
        gpu.last_config = config or "default"

    monkeypatch.setattr(api, "gemm", gemm)
    monkeypatch.setattr(LayerCase, "operands", partialmethod(_on_the_host, LayerCase.operands))
    monkeypatch.setattr(rivals, "_process", lambda name: ThreadPoolExecutor(1))
    monkeypatch.setattr(rivals, "RIVALS", {})
    path = tmp_path / "layers.csv"
    path.write_text(
        "class,dtype,m,n,k,options\ngated,bf16,64,128,256,gate activation=silu\n"
        "grouped,bf16,64,128,256,groups=4\nint4,bf16,4,128,256,weights=int4\n"
    )
    return path


def _on_the_host(case, operands, place="cpu"):
    return operands(case, place)


def test_bench_times_rivals_and_names_those_that_fail(command, layers, tmp_path):
    suits = {"suits": lambda case: case.gate}
    rivals.RIVALS |= {
        "copycat": rivals.Rival("torch", work=LayerCase.peer, **suits),
        "wrong": rivals.Rival("torch", work=lambda case, data: partial(data.c.fill_, 1), **suits),
        "absent": rivals.Rival("no_such_package", work=LayerCase.peer, **suits),
    }
    saved, plot = tmp_path / "results.json", tmp_path / "results.svg"
    result = command(
        "bench", layers, "--method", "flushed,rotating", "--json", saved, "--plot", plot
    )
    assert result.status == 0, result.err
    gated, grouped, int4 = Results.load(saved).rows
    assert grouped.ratios == int4.ratios == {"flushed": 1.5, "rotating": 1.5}
    assert gated.ratios == int4.ratios | {"flushed (copycat)": 1.5, "rotating (copycat)": 1.5}
    assert gated.no_rivals == {"wrong": "ValueError: its result is not the product"}
    assert "is not the product" in result.out and command("report", saved).out == result.out
    assert "flushed (copycat)" in plot.read_text()


def test_tune_saves_a_winner_for_the_layer_alone(command, layers, gpu, tmp_path):
    plain = Case(BF16, 64, 256, 256).problem()
    before = make_plan(plain, describe(0), None).reason
    result = command("tune", "--suite", layers, "--candidates", 2, "--json", tmp_path / "t.json")
    assert result.status == 0, result.err
    assert all("tuned" in row.case.plan().reason for row in suite.read(layers))
    assert make_plan(plain, describe(0), None).reason == before
    assert json.loads((tmp_path / "t.json").read_text())["rows"][1]["groups"] == 4


def test_a_fit_takes_no_groups(refusal, layers):
    assert "no groups" in refusal("tune", "--fit", "--suite", layers)


@pytest.mark.parametrize("options", ["gate activation=silu", "groups=8", "weights=int4 zero_point"])
def test_precompile_covers_layers_of_other_sizes(command, gpu, options):
    common = ("--target", "sm_89", "--dtype", "fp16", "--layout", "kk")
    assert command("precompile", *common, "--options", options).status == 0
    for m, n, k in ((3, 4096, 4096), (200, 768, 2048), (9000, 14336, 512)):
        case = LayerCase(FP16, m, n, k, **suite.parse_options(options))
        steps = make_plan(case.problem(), for_target("sm_89"), None).steps
        assert {step.spec for step in steps} <= gpu.compiled
