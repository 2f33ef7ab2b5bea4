"""Rules for products whose data passes through L2 and does not stay.

Blocks share a load only while they keep pace: one that falls behind reads from memory again.
"""

from typing import NamedTuple

from ..configs.base import Partition
from ..core.device import Device
from ..core.operand import Operand
from ..core.problem import Problem
from ..core.workspace import CACHE_LINE_BYTES, stored_bytes
from ..kernels.records import Schedule

# In multiples of L2's size.
OVERFLOW = 2
LONG_STREAM = 6  # past this, evicting lines first slows the stream more than it saves
ROUND = 0.55

PACED_DEPTH = 8192  # bytes of K. Waves of shorter tiles fit in L2 however they drift.
MEMORY_BOUND = 120  # multiply-adds for each element moved
MIN_ROUNDS, MIN_TILES_PER_BLOCK = 5, 3  # each round refills the pipeline


class EvictedFirst(NamedTuple):
    a: bool
    b: bool
    c: bool


def evicted_first(
    problem: Problem, partition: Partition, schedule: Schedule, device: Device
) -> EvictedFirst:
    """An operand whose readers all come together, or a C that would push the operands out of L2."""
    inputs, output = (size / device.l2_bytes for size in moved_bytes(problem))
    is_one_wave = (
        partition.is_persistent
        and schedule.whole_items == schedule.workers
        and schedule.splits.value <= partition.cluster_splits
        and not schedule.shared_steps
    )

    def is_read_once(operand: Operand, readers: int) -> bool:
        come_together = is_one_wave or (readers == 1 and all(operand.batch_strides))
        if not come_together or output > 1:
            return False
        if operand.pitch_bytes % CACHE_LINE_BYTES and operand.is_aligned:
            # Two loads straddle each line, and the second must follow soon.
            return inputs <= (OVERFLOW if is_one_wave or not partition.is_persistent else 0)
        return inputs <= LONG_STREAM

    return EvictedFirst(
        a=is_read_once(problem.a, schedule.tiles_n),
        b=is_read_once(problem.b, schedule.tiles_m),
        c=output > OVERFLOW and inputs <= 1,
    )


def rounds(problem: Problem, partition: Partition, items: int, device: Device) -> int:
    """How many times as many blocks as fit at once, for a long batch that waits on memory.

    Some SMs get less bandwidth than others, and the GPU then gives them fewer of the blocks.
    """
    m, n, k = problem.m, problem.n, problem.k
    if not problem.batch:
        return 1
    wanted = int(sum(moved_bytes(problem)) / device.l2_bytes / ROUND)
    if wanted < MIN_ROUNDS or m * n * k > MEMORY_BOUND * (m * k + n * k + m * n):
        return 1
    waves = items // device.clusters(partition.sharers)
    return max(1, min(wanted, waves // MIN_TILES_PER_BLOCK))


def keeps_pace(problem: Problem, partition: Partition, steps: int, device: Device) -> bool:
    """Whether the workers should line up again after each tile of so many steps."""
    depth = problem.a.dtype.bytes(steps * partition.tile[2])
    return depth >= PACED_DEPTH and moved_bytes(problem)[0] > OVERFLOW * device.l2_bytes


def moved_bytes(problem: Problem) -> tuple[int, int]:
    """Of A and B together, and of C."""
    inputs = stored_bytes(problem.a, problem.batch) + stored_bytes(problem.b, problem.batch)
    return inputs, problem.c.dtype.bytes(problem.batch_count * problem.m * problem.n)
