"""The tiles and schedules that grouped and gated products get on Hopper."""

from dataclasses import replace

import pytest

from simplegemm.benchmark.layer_cases import LayerCase
from simplegemm.configs import Sm90
from simplegemm.core.device import for_target
from simplegemm.core.dtypes import BF16
from simplegemm.nvidia import make_plan
from simplegemm.nvidia.gathering import gathering

HOPPER = for_target("sm_90")
EXPERTS = LayerCase(BF16, 16384, 1024, 2048, groups=64)
GATED = replace(EXPERTS, gate=True, activation="silu")
DEEP = LayerCase(BF16, 12000, 2048, 12288, groups=8)


def planned(case, config=None, **changes):
    return make_plan(case.problem()._replace(**changes), HOPPER, config)


@pytest.mark.parametrize("case", [EXPERTS, GATED, DEEP, replace(EXPERTS, k=512)], ids=str)
def test_large_groups_draw_tiles_that_narrow(case):
    plan = planned(case)
    (launch,) = plan.steps
    assert plan.config.part_size(BF16, launch.spec.precision)
    assert launch.arguments.schedule.is_dynamic


def test_a_given_config_is_kept():
    assert planned(EXPERTS, Sm90((64, 64, 64))).config.tile == (64, 64, 64)


def test_only_long_tiles_are_halved_and_never_for_invariant_bits():
    def shared_steps(plan):
        return plan.steps[0].arguments.schedule.shared_steps

    assert shared_steps(planned(DEEP))
    assert not shared_steps(planned(DEEP, batch_invariant=True))
    assert not shared_steps(planned(replace(DEEP, k=4096)))


def test_only_narrow_experts_with_whole_steps_gather_their_tokens():
    assert gathering(planned(GATED), HOPPER).steps[0].spec.gathers
    for changes in ({"n": 4096}, {"k": 2040}, {"k": 16384}):
        assert gathering(planned(replace(GATED, **changes)), HOPPER) is None
    assert gathering(make_plan(GATED.problem(), for_target("sm_80"), None), HOPPER) is None


@pytest.mark.parametrize("m", [200, 700, 3000])
def test_a_gate_takes_no_cooperative_tile_unless_asked(m):
    case = LayerCase(BF16, m, 11008, 4096, gate=True, activation="silu")
    assert planned(case).config.schedule != "cooperative"
    assert planned(case, Sm90(schedule="cooperative")).config.schedule == "cooperative"
