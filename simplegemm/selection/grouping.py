"""The config and schedule of a grouped product, whose tiles only the GPU can count."""

from functools import lru_cache

from .. import selection
from ..configs import Config
from ..core.device import Device
from ..core.problem import Problem, ceil_div, round_up
from ..core.rewrite import with_both_weights
from ..kernels.records import Schedule
from . import tables
from .tiling import make_schedule

# Of the mean: the middles of six equal shares of a log-normal spread with a sigma of 0.5.
GROUP_SIZES = (0.45, 0.64, 0.81, 1.0, 1.26, 1.8)


def choose(problem: Problem, device: Device, config: Config | None) -> tuple[Config, str]:
    """For a `typical` problem. A tile that fits the mean group exactly would suit few groups."""
    has_many_rows = problem.groups and problem.groups.axis == "m" and problem.batch
    if not has_many_rows or any(tables.entries_for(problem, device)):
        return selection.choose(problem, device, config)
    coarse = round_up(problem.m, 1 << max(problem.m.bit_length() - 4, 0))
    best, time = _best_for_uneven_groups(problem.resized(m=coarse), device, config)
    return best, f"the cost model expects {time:.1f} us, if the groups are uneven"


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
        problem = problem.resized(**{axis: most * length})._replace(batch=())
    schedule = make_schedule(with_both_weights(problem), config, device)
    if schedule.items >= 2**30:
        raise ValueError(f"{count:,} groups cut the problem into 2^30 pieces or more")
    if not partition.is_persistent:
        return schedule
    workers = min(schedule.items, device.clusters(partition.sharers))
    is_dynamic = schedule.is_dynamic and workers < schedule.items
    return schedule._replace(workers=workers, is_dynamic=is_dynamic)
