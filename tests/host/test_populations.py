import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from simplegemm.benchmark import populations
from simplegemm.benchmark.models import MODELS
from simplegemm.benchmark.populations import GPU_COUNTS, POPULATIONS, draw
from simplegemm.benchmark.results import Results, RowResult, Times

SHARDS = [
    (layer, gpus, layer.on_one_of(gpus))
    for model in MODELS.values()
    for layer in model
    for gpus in GPU_COUNTS
]
WEIGHTS = {shard[:2] for *_, shard in SHARDS}


def test_every_layer_splits_evenly_into_aligned_rows():
    for layer, gpus, shard in SHARDS:
        assert shard.n * shard.k * (gpus if layer.split else 1) == layer.n * layer.k
        assert shard.n % 8 == shard.k % 8 == 0
    assert {(6144, 4096), (28672, 4096), (8192, 3584)} <= WEIGHTS


@settings(max_examples=10, deadline=None, derandomize=True)
@given(seed=st.integers())
def test_a_population_keeps_to_its_definition(seed):
    for name, tokens in (("decode", range(1, 65)), ("serve", range(65, 2049))):
        for case in draw(name, seed, 8):
            assert case.m in tokens and (case.n, case.k) in WEIGHTS and case.layout == "kk"
    for case in draw("train", seed, 8):
        m, n, k = case.m, case.n, case.k
        tokens, *weight = {"kk": (m, n, k), "kn": (m, k, n), "mn": (k, m, n)}[case.layout]
        assert 2048 <= tokens <= 16384 and tuple(weight) in WEIGHTS and case.bytes <= 2**31
    for case in draw("random", seed, 8):
        assert all(size in range(256, 12289, 8) for size in (case.m, case.n, case.k))


@pytest.mark.parametrize("name", POPULATIONS)
def test_a_seed_decides_the_draw(name):
    assert draw(name, 3, 8)[:4] == draw(name, 3, 4) != draw(name, 4, 4)


@pytest.fixture
def small_shapes(monkeypatch):
    for name in POPULATIONS:
        monkeypatch.setitem(POPULATIONS, name, lambda draws: (draws.randint(32, 64), 64, 64, "kk"))


def test_bench_draws_populations_and_saves_their_figures(command, gpu, small_shapes, tmp_path):
    saved = tmp_path / "r.json"
    options = ("--population", "Train,serve", "--seed", 3, "--count", 2, "--json", saved)
    result = command("bench", *options, "--plot", tmp_path / "r.svg")
    assert "serve (2 shapes)" in (tmp_path / "r.svg").read_text()
    assert result.status == 0 and "seed 3" in result.out and "together" in result.out
    body = json.loads(saved.read_text())
    expected = [str(case) for name in ("serve", "train") for case in populations.draw(name, 3, 2)]
    assert [row["problem"] for row in body["rows"]] == expected and body["seed"] == 3
    figures = {"rows": 2, "mean": pytest.approx(1.5), "worst": 1.5, "share_below_0.98": 0}
    assert body["summary"]["serve"] == {"flushed": figures, "rotating": figures}


def test_the_share_of_losses():
    rows = [RowResult("a", "", times={"flushed": Times(100, peer)}) for peer in (97, 98, 99, 120)]
    assert Results("", "", {}, 1, rows=rows).overall("flushed").losing_share == 0.25


def test_tune_and_precompile_take_populations(command, refusal, gpu, small_shapes):
    drawn = ("--population", "all", "--count", 1)
    assert command("precompile", *drawn).status == 0
    precompiled = set(gpu.compiled)
    assert precompiled and command("bench", *drawn, "--method", "flushed").status == 0
    assert gpu.compiled == precompiled
    assert command("tune", *drawn, "--candidates", 2).out.count("bf16 kk") >= 3
    assert "use one of decode" in refusal("tune", "--population", "prefill")
