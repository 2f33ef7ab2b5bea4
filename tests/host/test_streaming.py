"""Products that outgrow L2: their rounds of blocks, their items and their eviction policies."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from simplegemm.benchmark.cases import LAYOUTS, Case
from simplegemm.configs import Sm90
from simplegemm.core.device import for_target
from simplegemm.core.dtypes import BF16
from simplegemm.core.problem import ceil_div
from simplegemm.kernels.interface import GemmSpec
from simplegemm.kernels.records import PREFETCH_BYTES
from simplegemm.nvidia import make_plan
from simplegemm.nvidia.arguments import EVICT_FIRST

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
    assert (
        launch.spec.config.is_persistent
        and (launch.arguments.blocks > HOPPER.sms) == oversubscribes
    )


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    sizes, sizes, sizes, st.sampled_from([1, 3, 70]), st.sampled_from([0, 1, 2, 3]), st.booleans()
)
@example(4096, 4096, 70_000, 1, 1, False)
def test_items_cover_every_tile_once_and_leave_no_block_idle(m, n, k, batch, parts, multicasts):
    blocks = 1 + multicasts
    config = Sm90((128, 128, 64), None, parts or 1, (blocks, blocks), "pingpong", bool(parts))
    (launch,) = launches(m, n, k, batch, config)
    schedule, steps = launch.arguments.schedule, ceil_div(k, 64)
    shared, rest = divmod(schedule.shared_steps, schedule.pitch.value)
    assert schedule.whole_items + shared == batch * ceil_div(m, 128 * blocks) * ceil_div(
        n, 128 * blocks
    )
    assert not rest and 0 <= schedule.pitch.value - steps < schedule.share.value
    shares = schedule.items - schedule.whole_items
    assert shares == ceil_div(schedule.shared_steps, schedule.share.value) <= schedule.workers
    assert schedule.workers <= schedule.items
    if shares:  # these blocks wait for each other, so they must all fit at once
        assert launch.arguments.blocks <= HOPPER.sms and not schedule.whole_items % schedule.workers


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
    schedule = "cluster_k" if shape[0] < 64 else "pingpong"
    config = Sm90((64, 64, 64), cluster=(1, 1), schedule=schedule, stream_k=False)
    arguments = launches(*shape, config=config)[0].arguments
    evicted = [name for name in "abc" if getattr(arguments, f"{name}_policy") == EVICT_FIRST]
    assert "".join(evicted) == expected


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.tuples(*[st.integers(1, 1500)] * 3), st.sampled_from(LAYOUTS), st.sampled_from([1, 2, 3]))
def test_prefetches_start_inside_their_operands(eighths, layout, splits):
    m, n, k = (8 * each for each in eighths)
    config = Sm90((128, 128, 64), schedule="pingpong", cluster=(1, 1, splits), split_k=1)
    (launch,) = make_plan(Case(BF16, m, n, k, layout=layout).problem(), HOPPER, config).steps
    for rows, plan in zip((m, n), launch.arguments.prefetches, strict=True):
        run, piece = divmod(plan.count - 1, plan.pieces.value)
        split, run = divmod(run, plan.runs.value)
        last = split * plan.split_pitch + run * plan.pitch + piece * PREFETCH_BYTES
        assert 0 <= last < 2 * rows * k
