"""Which mma.sync config a card gets, and why one is refused."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from simplegemm.benchmark.cases import Case
from simplegemm.benchmark.tuning import normalized
from simplegemm.configs import Sm75, Sm80, Sm89, Sm90, family_of
from simplegemm.core.device import KIB, SHARED_MEMORY, Device, for_target
from simplegemm.core.dtypes import BF16, E4M3, FP16, FP32, FP64, INT8
from simplegemm.nvidia import make_plan

TARGETS = [f"sm_{major}{minor}" for major, minor in SHARED_MEMORY]
KINDS = [(FP16, None), (INT8, None), (FP32, "tf32"), (FP32, "fp16x3"), (FP64, None)]


def pick(target, config=None, dtype=FP16, shape=(4096, 4096, 4096), precision=None):
    device = for_target(target) if isinstance(target, str) else target
    return make_plan(Case(dtype, *shape, precision=precision).problem(), device, config).config


@pytest.mark.parametrize(
    ("targets", "family"),
    [("75", Sm75), ("80 86 87", Sm80), ("90", Sm90), ("89 100 103 110 120 121", Sm89)],
)
def test_each_card_has_a_family(targets, family):
    for number in targets.split():
        assert family_of(for_target(f"sm_{number}")) == family()


def test_a_card_older_than_turing_is_refused():
    with pytest.raises(ValueError, match="V100 is sm_70.*Turing"):
        family_of(Device("V100", (7, 0), 80, 96 * KIB, 6 * KIB * KIB))


@pytest.mark.parametrize("target", ["sm_89", "sm_100", "sm_120"])
def test_fp8_needs_no_config_from_ada_on(target):
    assert isinstance(pick(target, dtype=E4M3), Sm89)


@pytest.mark.parametrize(
    ("target", "config", "dtype", "precision", "reason"),
    [
        ("sm_75", None, BF16, None, "no bf16 on tensor cores, only fp16, int8$"),
        ("sm_75", None, FP32, "tf32", "no tf32"),
        ("sm_75", None, FP32, "fp16x3", "no fp16x3"),
        ("sm_80", None, E4M3, None, "no e4m3 .* fp16, bf16, int8, tf32, fp64, fp16x3$"),
        ("sm_75", Sm80(), FP16, None, "needs sm_80 or newer"),
        ("sm_86", Sm89(), FP16, None, "needs sm_89 or newer"),
        ("sm_80", Sm80(tile=(96, 128, 64)), FP16, None, "needs an M and an N from"),
        ("sm_80", Sm80(tile=(64, 64, 32)), INT8, None, r"K from \(64, 128, 256\) for int8"),
        ("sm_80", Sm80(tile=(64, 64, 32)), FP32, "fp16x3", r"K from \(64, 128\)"),
        ("sm_80", Sm80(tile=(64, 64, 64), warps=(3, 1)), FP16, None, "evenly"),
        ("sm_80", Sm80(tile=(16, 256, 32), warps=(1, 4)), FP16, None, "too many"),
        ("sm_80", Sm80(tile=(128, 16, 8), warps=(1, 1)), FP64, None, "too few"),
        ("sm_80", Sm80(tile=(256, 256, 32)), FP16, None, "registers"),
        ("sm_80", Sm80(tile=(128, 256, 16), warps=(2, 4)), FP64, None, "registers"),
        ("sm_80", Sm80(stages=9), FP16, None, "2 to 8"),
        ("sm_75", Sm75(stages=3), FP16, None, "exactly 2"),
        ("sm_86", Sm80(tile=(128, 256, 64), stages=3), FP16, None, "144 KiB.*sm_86 has 99"),
        ("sm_90", Sm89(tile=(128, 256, 64), stages=3), FP16, None, "144 KiB.*Sm89 has 99"),
    ],
)
def test_a_refusal_gives_its_reason(target, config, dtype, precision, reason):
    with pytest.raises(ValueError, match=reason):
        pick(target, config, dtype, precision=precision)


@pytest.mark.parametrize("target", [each for each in TARGETS if each != "sm_75"])
def test_a_family_can_run_all_of_its_own_kernels(target):
    device = for_target(target)
    for dtype, precision in KINDS:
        problem = normalized(Case(dtype, 512, 512, 512, precision=precision))
        reasons = [each.why_not(problem, device) for each in Sm80().candidates(problem, device)]
        assert len(reasons) >= 4 and not any(reasons)


def test_selection_reads_the_number_of_sms():
    few, many = (replace(for_target("sm_80"), sms=sms) for sms in (4, 108))
    assert pick(few, shape=(256, 512, 32768)).split_k == 1
    assert pick(many, shape=(256, 512, 32768)).split_k > 1


def test_a_few_rows_get_the_flattest_tile_though_memory_bounds_every_candidate():
    assert pick("sm_90", Sm80(), shape=(16, 14336, 4096)).tile[0] == 16


sides = st.sampled_from([8, 16, 24, 32, 64, 128, 256])
counts = st.none() | st.integers(1, 5)


@given(
    st.sampled_from(TARGETS),
    st.sampled_from([Sm75, Sm80, Sm89]),
    st.sampled_from(KINDS[:3]),
    st.none() | st.tuples(sides, sides, sides),
    st.none() | st.tuples(st.integers(1, 4), st.integers(1, 4)),
    counts,
    counts,
)
def test_any_fields_are_kept_and_fit_or_are_refused(
    target, family, kind, tile, warps, stages, split
):
    wanted = family(tile=tile, warps=warps, stages=stages, split_k=split)
    try:
        config = pick(target, wanted, kind[0], (300, 500, 700), kind[1])
    except ValueError as error:
        assert f"config {wanted} cannot run" in str(error)
        return
    assert wanted.fixed.items() <= config.fixed.items()
    m, n, k = config.tile
    assert config.stages * (m + n) * k * kind[0].size <= for_target(target).shared_memory
    assert m % (16 * config.warps[0]) == n % (16 * config.warps[1]) == 0
