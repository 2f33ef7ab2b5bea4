"""Products that outgrow L2: their rounds of blocks, their launches and their eviction policies."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from simplegemm.benchmark.cases import Case
from simplegemm.configs import Sm90
from simplegemm.core.device import for_target
from simplegemm.core.dtypes import BF16
from simplegemm.core.problem import ceil_div
from simplegemm.kernels.interface import GemmSpec
from simplegemm.nvidia import make_plan
from simplegemm.nvidia.arguments import EVICT_FIRST
from simplegemm.selection.streaming import MAX_LAUNCHES

HOPPER = for_target("sm_90")
sizes = st.sampled_from([1, 64, 1000, 4096, 20_001, 70_000])


def launches(m, n, k, batch=1, config=None):
    plan = make_plan(Case(BF16, m, n, k, batch).problem(), HOPPER, config)
    return [step for step in plan.steps if isinstance(step.spec, GemmSpec)]


@pytest.mark.parametrize(
    ("batch", "k", "oversubscribes"),
    [(256, 64, True), (16, 64, False), (256, 1024, False)],
    ids=["waits on memory", "too short", "waits on arithmetic"],
)
def test_only_a_long_memory_bound_batch_has_more_blocks_than_sms(batch, k, oversubscribes):
    (launch,) = launches(1024, 1024, k, batch)
    config = launch.spec.config
    blocks = launch.arguments.schedule.workers.value * config.blocks_per_worker
    assert config.is_persistent and (blocks > HOPPER.sms) == oversubscribes


@pytest.mark.parametrize(
    ("shape", "is_cut"),
    [((16384, 16384, 16384), True), ((4096, 4096, 14336), False), ((32768, 32768, 512), False)],
    ids=["long", "too short", "operands stay in L2"],
)
def test_only_a_long_product_with_large_operands_takes_several_launches(shape, is_cut):
    assert (len(launches(*shape)) > 1) == is_cut


@settings(max_examples=150, deadline=None, derandomize=True)
@given(sizes, sizes, sizes, st.sampled_from([1, 3, 70]), st.booleans(), st.sampled_from([1, 2]))
@example(4096, 4096, 70_000, 1, True, 1)
@example(1000, 4096, 200_000, 1, False, 2)
def test_launches_take_every_tile_once_and_leave_no_block_idle(m, n, k, batch, stream_k, blocks):
    config = Sm90((128, 128, 64), split_k=1, cluster=(blocks, blocks), stream_k=stream_k)
    parts = [launch.arguments.schedule for launch in launches(m, n, k, batch, config)]
    done = 0
    for part in parts:
        assert part.first_tile == done
        done += part.whole_items + part.shared_steps // ceil_div(k, 64)
        if part.shared_steps:  # these blocks wait for each other, so they must all fit at once
            assert part is parts[-1] and part.workers.value * blocks**2 <= HOPPER.sms
            assert part.whole_items % part.workers.value == 0
        else:
            assert part.workers.value <= part.whole_items
    assert done == batch * ceil_div(m, 128 * blocks) * ceil_div(n, 128 * blocks)
    assert len(parts) <= MAX_LAUNCHES


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((8, 4096, 4096), "b"),
        ((8, 32768, 16384), ""),
        ((64, 64, 64, 4096), "ab"),
        ((64, 64, 64, 40_000), ""),
        ((64, 64, 72, 4096), ""),
        ((16384, 16384, 128), "c"),
        ((8192, 8192, 8192), ""),
    ],
    ids=["weights", "long stream", "batch", "long batch", "off the line", "large C", "reused"],
)
def test_what_is_evicted_first(shape, expected):
    arguments = launches(*shape)[0].arguments
    evicted = [name for name in "abc" if getattr(arguments, f"{name}_policy") == EVICT_FIRST]
    assert "".join(evicted) == expected
