"""The launch of a grouped product that takes A's rows from another matrix, by a list."""

from dataclasses import replace

from ..configs import Sm90
from ..core.device import Device
from ..core.operand import VECTOR_BYTES
from ..core.plans import Plan
from ..core.roles import INPUTS
from ..kernels.interface import GATHERED_STEP_BYTES, GemmSpec
from ..kernels.records import address
from .planner import launches, simplified

LIST = INPUTS[-1]  # the buffer whose place it takes
MAX_HEIGHT = 128  # of a tile: a register holds the offset of each eighth row
# Every column of tiles gathers again, slower than TMA would load. At 2816 that equals the copy.
MAX_COLUMNS = 2048  # of both weights together
MAX_VECTORS = 2**31  # of A, which those offsets count


def gathering(copied: Plan, device: Device) -> Plan | None:
    """`copied` multiplies a sorted copy of the rows. None if that is the better way."""
    config, problem = copied.config, copied.problem
    if not isinstance(config, Sm90) or not config.is_persistent or config.is_swapped:
        return None
    (height, _, depth), size = config.blk, problem.a.dtype.bytes
    if height > MAX_HEIGHT or size(depth) != GATHERED_STEP_BYTES or problem.k % depth:
        return None
    if 2 * problem.n > MAX_COLUMNS or size(problem.m * problem.k) >= MAX_VECTORS * VECTOR_BYTES:
        return None
    config = replace(config, cluster=(config.partition.multicast[0], 1))  # none can share A
    (launch, *others), workspace_bytes = launches(simplified(problem)[0], config, device)
    if others or not isinstance(launch.spec, GemmSpec) or launch.spec.grouped_axis != "m":
        return None
    if launch.arguments.schedule.shared_steps:  # the gather starts at K's first step
        return None
    arguments = launch.arguments._replace(gathered=(address(LIST, 0),))
    launch = replace(launch, spec=replace(launch.spec, gathers=True), arguments=arguments)
    return replace(copied, config=config, steps=(launch,), workspace_bytes=workspace_bytes)
