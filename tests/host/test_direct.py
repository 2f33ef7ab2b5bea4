"""Plans of the direct kernel, what it refuses, and the switch that makes it automatic."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from test_enable import H100

from simplegemm.benchmark.cases import LAYOUTS, Case
from simplegemm.configs import Direct, Sm90, parse
from simplegemm.configs.direct import MMA_TILE
from simplegemm.core.device import for_target
from simplegemm.core.dtypes import BF16, C64, C128, E4M3, FP16, FP32, FP64, INT8
from simplegemm.nvidia import make_plan
from simplegemm.selection import direct, tables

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


@pytest.fixture
def automatic(monkeypatch):
    monkeypatch.setattr(direct, "AUTOMATIC", True)


@pytest.mark.parametrize("case", THIN, ids=str)
def test_the_switch_decides_whether_thin_products_take_it(case, monkeypatch):
    for is_on in (False, True):
        monkeypatch.setattr(direct, "AUTOMATIC", is_on)
        assert isinstance(config_of(case), Direct) == is_on
    assert not isinstance(config_of(case, Sm90()), Direct)


def test_decoding_large_and_batch_invariant_products_keep_their_tiles(automatic):
    for case in (Case(BF16, 1, 4096, 4096), Case(BF16, 16, 14336, 4096), Case(FP32, 99, 99, 99)):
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
        (THIN[0], Direct(tile=(5, 5, 5)), "sm_90", r"one of \(\(1, 1, 16\)"),
        (THIN[0], Direct(k_lanes=3), "sm_90", "power of two"),
        (THIN[0], Direct(stages=2), "sm_90", "it has none"),
        (Case(FP32, 4096, 4096, 4096), Direct(split_k=2), "sm_90", "63 MiB"),
        (Case(FP16, 64, 64, 6), Direct(tile=MMA_TILE), "sm_90", "8 bytes"),
        (Case(E4M3, 1, 64, 64), Direct(), "sm_80", "fp8 needs sm_89"),
        (Case(BF16, 1, 64, 64), Direct(), "sm_75", "bf16 needs sm_80"),
    ],
)
def test_a_refusal_names_its_cause(case, config, target, reason):
    with pytest.raises(ValueError, match=reason):
        make_plan(case.problem(), for_target(target), config)


def test_a_tuned_winner_overrides_the_rule_either_way(monkeypatch):
    case = THIN[0]
    tiled, winner = config_of(case), Direct(tile=(1, 1, 16), split_k=1, k_lanes=2)
    tables.save(tables.user_folder(), H100, {case.problem(): winner})
    assert config_of(case) == winner and config_of(case, Sm90()) == tiled
    monkeypatch.setattr(direct, "AUTOMATIC", True)
    tables.save(tables.user_folder(), H100, {case.problem(): tiled})
    assert config_of(case) == tiled


def test_a_tuned_entry_that_cannot_run_is_passed_over():
    case = THIN[0]
    broken = replace(config_of(case, Direct()), tile=(5, 5, 5))
    tables.save(tables.user_folder(), H100, {case.problem(): broken})
    with pytest.warns(match="ignores an entry"):
        assert not isinstance(config_of(case), Direct)
