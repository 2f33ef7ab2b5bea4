"""Plans of the direct kernel, what it refuses, and when it is picked."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from test_enable import H100

from simplegemm.benchmark.cases import LAYOUTS, Case
from simplegemm.benchmark.populations import draw
from simplegemm.benchmark.results import Results
from simplegemm.benchmark.suite import parse_dtype
from simplegemm.configs import Direct, Sm90, parse
from simplegemm.configs.direct import MMA_TILE
from simplegemm.core.device import describe, for_target
from simplegemm.core.dtypes import BF16, C64, C128, E4M3, FP16, FP32, FP64, INT8
from simplegemm.nvidia import make_plan
from simplegemm.selection import tables

THIN = [
    Case(FP32, 3, 3, 3, batch=100_000),
    Case(FP32, 32, 32, 32, batch=20_000),
    Case(BF16, 10**6, 16, 16),
    Case(FP32, 1, 1, 10**7),
    Case(C64, 1, 4096, 4096),
    Case(BF16, 1, 50257, 768, layout="kn"),
    Case(FP32, 16, 4096, 4096, layout="kn", precision="tf32"),
    Case(FP32, 9, 1031, 517),
    Case(BF16, 2048, 4096, 4),
]
SIZES = st.floats(0, 16).map(lambda power: int(2**power))


def config_of(case, config=None):
    return make_plan(case.problem(), H100, config).config


@pytest.mark.parametrize("case", THIN, ids=str)
def test_thin_products_take_it_unless_a_family_is_asked_for(case):
    assert isinstance(config_of(case), Direct)
    assert not isinstance(config_of(case, Sm90()), Direct)


def test_decoding_large_and_batch_invariant_products_keep_their_tiles():
    for case in (Case(BF16, 1, 4096, 4096), Case(BF16, 16, 14336, 4096), Case(FP32, 999, 999, 999)):
        assert not isinstance(config_of(case), Direct)
    invariant = THIN[0].problem()._replace(batch_invariant=True)
    assert not isinstance(make_plan(invariant, H100, None).config, Direct)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.sampled_from((FP16, E4M3, INT8, FP32, FP64, C64, C128)),
    st.tuples(SIZES, st.integers(1, 20), SIZES).flatmap(st.permutations),
    st.sampled_from(LAYOUTS),
)
def test_no_operand_is_ever_copied(dtype, sizes, layout):
    plan = make_plan(Case(dtype, *sizes, layout=layout).problem(), H100, Direct())
    first, *others = map(str, plan.steps)
    assert first.startswith("DirectKernel") and parse(repr(plan.config)) == plan.config
    assert all("partial sums" in each or "epilogue" in each for each in others)
    assert bool(others) == bool(plan.workspace_bytes) == (plan.config.split_k > 1)


@pytest.mark.parametrize(
    ("case", "config", "target", "reason"),
    [
        (THIN[0], Direct(tile=(5, 5, 5)), "sm_90", r"has the tiles \(\(1, 1, 16\)"),
        (THIN[0], Direct(stages=1, k_lanes=3), "sm_90", "power of two"),
        (THIN[0], Direct(stages=3), "sm_90", "2 for shared memory"),
        (THIN[0], Direct(stages=2), "sm_75", "needs sm_80"),
        (THIN[0], Direct(tile=(32, 32, 8)), "sm_90", "needs precision='tf32'"),
        (Case(FP32, 4096, 4096, 4096), Direct(split_k=2), "sm_90", "63 MiB"),
        (Case(FP16, 64, 64, 6), Direct(tile=MMA_TILE), "sm_90", "8 bytes"),
        (Case(E4M3, 1, 64, 64), Direct(), "sm_80", "fp8 needs sm_89"),
        (Case(BF16, 1, 64, 64), Direct(), "sm_75", "bf16 needs sm_80"),
    ],
)
def test_a_refusal_names_its_cause(case, config, target, reason):
    with pytest.raises(ValueError, match=reason):
        make_plan(case.problem(), for_target(target), config)


def test_a_tuned_winner_overrides_the_rule_either_way():
    case = THIN[0]
    tiled, winner = config_of(case, Sm90()), Direct((1, 1, 16), stages=1, split_k=1, k_lanes=2)
    tables.save(tables.user_folder(), H100, {case.problem(): winner})
    assert config_of(case) == winner and config_of(case, Sm90()) == tiled
    tables.save(tables.user_folder(), H100, {case.problem(): tiled})
    assert config_of(case) == tiled


def test_a_tuned_entry_that_cannot_run_is_passed_over():
    case = THIN[0]
    broken = replace(config_of(case, Direct()), tile=(5, 5, 5))
    tables.save(tables.user_folder(), H100, {case.problem(): broken})
    with pytest.warns(match="ignores an entry"):
        assert config_of(case).tile != broken.tile


@pytest.mark.parametrize("dtype", ["fp32", "c64"])
def test_tune_races_it_and_later_calls_take_the_winner(command, gpu, dtype):
    case = Case(parse_dtype(dtype), 3, 3, 3, batch=50)
    arguments = ("tune", "50x3x3x3", "--dtype", dtype, "--candidates", 3)
    gpu.our_time = lambda config: 50.0 if getattr(config, "k_lanes", 0) == 2 else 100.0
    assert command(*arguments).status == 0 and case.plan().config.k_lanes == 2
    gpu.our_time = lambda config: 200.0 if isinstance(config, Direct) else 100.0
    assert command(*arguments).status == 0
    assert not isinstance(case.plan().config, Direct)


def test_bench_gives_the_share_of_bandwidth(command, gpu, tmp_path):
    (suite := tmp_path / "suite.csv").write_text("dtype,batch,m,n,k\nfp32,20000,4,4,4\n")
    gpu.our_time = lambda config: 20000 * 192 / describe(0).memory_rate / 0.62
    out = command("bench", suite, "--method", "flushed", "--json", tmp_path / "r").out
    assert "62%" in out and Results.load(tmp_path / "r").rows[0].config.startswith("Direct")


@pytest.mark.parametrize("dtype", [FP16, C64], ids=str)
def test_precompile_covers_every_variant(command, gpu, dtype):
    command("precompile", "--target", "sm_90", "--dtype", dtype, "--config", "Direct")
    assert 10 < len(gpu.compiled) < 40
    for case in draw("any", 0, 30):
        problem = replace(case, dtype=dtype, precision=None).problem()
        assert {step.spec for step in make_plan(problem, H100, Direct()).steps} <= gpu.compiled


def test_the_population_any_starts_at_1_and_has_every_type_and_layout():
    cases = draw("any", 3, 200)
    assert cases[:20] == draw("any", 3, 20) != draw("any", 4, 20)
    assert len({(x.dtype, x.precision) for x in cases}) == 9
    assert {x.layout for x in cases} == {*LAYOUTS}
    for sizes in zip(*((x.batch, x.m, x.n, x.k) for x in cases), strict=True):
        assert min(sizes) == 1 and max(sizes) > 100_000
