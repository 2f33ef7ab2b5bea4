"""The schedule of a grouped product, whose tiles `kernels.groups` counts on the GPU."""

from ..configs import Config
from ..core.device import Device
from ..core.problem import Problem, ceil_div
from ..core.rewrite import with_both_weights
from ..kernels.records import Schedule
from .tiling import make_schedule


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
