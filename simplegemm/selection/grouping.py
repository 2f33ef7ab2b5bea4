"""The config and schedule of a grouped product, whose tiles only the GPU can count."""

from dataclasses import replace
from functools import lru_cache

from .. import selection
from ..configs import Config, Sm90, family_of, kernel_family
from ..core.device import Device
from ..core.problem import Problem, ceil_div, round_up
from ..core.rewrite import with_both_weights
from ..kernels.records import Divisor, Schedule
from . import tables
from .tiling import can_draw, make_schedule

# Of the mean: the middles of six equal shares of a log-normal spread with a sigma of 0.5.
GROUP_SIZES = (0.45, 0.64, 0.81, 1.0, 1.26, 1.8)

# Hopper's tiles narrow to the rows that they have, which the cost model does not count.
WIDE = Sm90((128, 256, 64), schedule="cooperative")
TALL = Sm90((192, 128, 64), schedule="pingpong")  # narrows in steps of 32 rows, and WIDE of 64
GATED = Sm90((128, 192, 64), stages=5, schedule="pingpong")
SQUARE = Sm90((128, 128, 64), schedule="pingpong")  # has registers for any epilogue
MIN_OUTPUTS_PER_SM = 2 * 128 * 256  # with fewer, smaller tiles may fill the GPU better
TALL_ROWS, TALL_DEPTH = 512, 2048  # at most in the mean group, and at least of K
# Rows x columns x bytes of K. Up to here, halving the last tiles costs as much as it saves.
LONG_TILE = 128 * 256 * 2**14


def choose(problem: Problem, device: Device, config: Config | None) -> tuple[Config, str]:
    """For a `typical` problem. A tile that fits the mean group exactly would suit few groups."""
    has_many_rows = problem.groups and problem.groups.axis == "m" and problem.batch
    if not has_many_rows or any(tables.entries_for(problem, device)):
        return selection.choose(problem, device, config)
    if config in (None, Sm90()) and (narrowing := _narrowing_config(problem, device)):
        return narrowing, "its tiles narrow to fit uneven groups"
    coarse = round_up(problem.m, 1 << max(problem.m.bit_length() - 4, 0))
    best, time = _best_for_uneven_groups(problem.resized(m=coarse), device, config)
    return best, f"the cost model expects {time:.1f} us, if the groups are uneven"


def _narrowing_config(problem: Problem, device: Device) -> Config | None:
    is_large = problem.batch_count * problem.m * problem.n >= MIN_OUTPUTS_PER_SM * device.sms
    is_hopper = isinstance(kernel_family(family_of(device), problem), Sm90)
    if not (is_large and is_hopper and problem.a.dtype.size == 2 and problem.n >= WIDE.blk[1]):
        return None
    if problem.gate or problem.epilogue.outputs:
        preferred = (GATED, SQUARE) if problem.gate else (SQUARE,)
    else:
        preferred = (TALL, WIDE) if problem.m <= TALL_ROWS and problem.k >= TALL_DEPTH else (WIDE,)
    for kernel in preferred:
        # Two tiles of the same rows are equally long, so they can share the loads of those.
        cluster = (1, 2 - ceil_div(problem.n, kernel.blk[1]) % 2)
        wanted = replace(kernel, cluster=cluster, split_k=1, stream_k=False)
        if not (config := next(wanted.candidates(problem, device))).why_not(problem, device):
            return config
    return None


@lru_cache(maxsize=1024)
def _best_for_uneven_groups(
    problem: Problem, device: Device, config: Config | None
) -> tuple[Config, float]:
    sized = (problem.resized(m=round(problem.m * share)) for share in GROUP_SIZES)
    rankings = [selection.ranked(each, device, config) for each in sized]
    shared = [each for each in rankings[0] if all(each in other for other in rankings)]
    means = {each: sum(other[each] for other in rankings) / len(rankings) for each in shared}
    return min((means or rankings[-1]).items(), key=lambda item: item[1])


def make_grouped_schedule(problem: Problem, config: Config, device: Device) -> Schedule:
    """With items for the most tiles that any ends could need."""
    assert problem.groups
    partition, axis, (count,) = config.partition, problem.groups.axis, problem.batch
    if axis != "k":
        side, size = "mn".index(axis), getattr(problem, axis)
        length = partition.tile[side] * partition.multicast[side]
        most = min(size, ceil_div(size, length) + count - 1)
        problem = problem.resized(**{axis: most * length})
        problem = problem.map(lambda operand, _: operand._replace(batch_strides=()), ())
    schedule = make_schedule(with_both_weights(problem), config, device)
    if schedule.items >= 2**30:
        raise ValueError(f"{count:,} groups cut the problem into 2^30 pieces or more")
    if not partition.is_persistent:
        return schedule
    workers = min(schedule.items, device.clusters(partition.sharers))
    (height, width, _), depth = partition.tile, problem.a.dtype.bytes(problem.k)
    loaded = (height + width) * depth // (count if axis == "k" else 1)
    is_dynamic = workers < schedule.items and can_draw(workers, schedule.items + workers, loaded)
    schedule = schedule._replace(workers=workers, is_dynamic=is_dynamic, keeps_pace=False)
    is_long = axis != "k" and height * width * depth > LONG_TILE
    if is_dynamic and is_long and not problem.batch_invariant:
        return _with_halved_tail(schedule)
    return schedule


def _with_halved_tail(schedule: Schedule) -> Schedule:
    """Ends with half a tile's K for each worker, so that they finish closer together."""
    tiles, share = schedule.workers // 2, ceil_div(schedule.steps, 2)
    return schedule._replace(
        whole_items=schedule.items - tiles,
        items=schedule.items + tiles,
        pitch=Divisor.of(2 * share),
        share=Divisor.of(share),
        shared_steps=2 * share * tiles,
    )
