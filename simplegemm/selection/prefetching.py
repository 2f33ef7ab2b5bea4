"""What `kernels.wgmma.prefetch` asks L2 for: the start of K, in the rows of the first wave."""

from ..configs.base import Partition
from ..core.operand import Operand
from ..core.problem import Problem, ceil_div
from ..kernels.records import PREFETCH_BYTES, Divisor, Prefetch, Schedule, Wide

BUDGET = 2**21  # bytes, about what memory delivers before the first real load
LEAST_DEPTH, MOST_DEPTH = 128, 512  # bytes of K


def prefetches(problem: Problem, partition: Partition, schedule: Schedule) -> tuple[Prefetch, ...]:
    """For A and B, as the kernel sees them."""
    (tile_m, tile_n, tile_k), (blocks_m, blocks_n) = partition.tile, partition.multicast
    down, splits = schedule.swizzle.value, schedule.splits.value
    groups, across = divmod(ceil_div(schedule.workers, down * splits) - 1, schedule.tiles_n)
    m = min(problem.m, (groups + 1) * down * blocks_m * tile_m)
    n = problem.n if groups else min(problem.n, (across + 1) * blocks_n * tile_n)
    depth = max(LEAST_DEPTH, min(BUDGET // ((m + n) * splits) & -LEAST_DEPTH, MOST_DEPTH))
    size, split_k = problem.a.dtype.size, schedule.steps_per_split * tile_k
    k = min(depth // size, problem.k - (splits - 1) * split_k)

    def of(operand: Operand, rows: int) -> Prefetch:
        runs, length = (rows, k) if operand.is_row_major else (k, rows)
        pieces, split_pitch = ceil_div(length * size, PREFETCH_BYTES), operand.strides[1] * size
        pitches = Wide(split_k * split_pitch), Wide(operand.pitch_bytes)
        return Prefetch(splits * runs * pieces, Divisor.of(pieces), Divisor.of(runs), *pitches)

    return of(problem.a, m), of(problem.b, n)
