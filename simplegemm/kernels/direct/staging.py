"""Lays a problem over the staged kernel's blocks: their tile, its stages, and the walks over it."""

from functools import lru_cache
from typing import NamedTuple

from ...configs.direct import STAGED_THREADS, Direct, has_vectors
from ...core.device import KIB
from ...core.operand import VECTOR_BYTES, Operand
from ...core.problem import Problem, ceil_div, round_up
from ..direct_interface import ANY_STRIDES, DirectSpec, Loop, Staging, Walk, run_of
from ..records import Divisor, Wide

STAGE_BYTES = 22 * KIB
SHARED_BYTES = 48 * KIB  # the most that a launch may ask for without opting in
SEGMENT_BYTES = 64  # that neighbouring threads should cover, before they move to the next matrix


class Tiling(NamedTuple):
    spec: DirectSpec
    matrices: int  # in a block
    members: tuple[int, int]  # its patches in each, down and across
    groups: tuple[int, int]  # blocks for one matrix
    lanes: int
    depth: int  # terms in a stage
    steps: int  # of one split
    blocks: int  # of one split

    @property
    def shape(self) -> tuple[int, int]:
        m, n, _ = self.spec.config.blk
        return self.members[0] * m, self.members[1] * n

    @property
    def pitch(self) -> int:
        return _padded(self.matrices * sum(self.shape) * self.spec.staged_size)

    @property
    def sums_pitch(self) -> int:
        return _padded(self.shape[1] * self.spec.staged_size)

    @property
    def shared_bytes(self) -> int:
        sums = self.lanes * self.matrices * self.shape[0] * self.sums_pitch
        return max(sums, min(self.steps, 2) * self.depth * self.pitch)


def tile_up(problem: Problem, config: Direct) -> Tiling:
    """For an `oriented` problem and a complete config."""
    a, lanes, splits = problem.a, config.k_lanes or 1, config.split_k or 1
    spec = _spec(
        config.compiled, a.dtype, problem.b.dtype, problem.c.dtype, ANY_STRIDES, problem.fusion
    )
    (m, n, chunk), (down, across) = config.blk, config.patch_counts(problem)
    patches, batch0 = config.most_lanes(a.dtype) // lanes, (*problem.batch, 1)[0]
    members = _members(down, across, m, n, patches)
    groups = ceil_div(down, members[0]), ceil_div(across, members[1])
    matrices = min(patches // (members[0] * members[1]), batch0)
    blocks = groups[0] * groups[1] * ceil_div(batch0, matrices) * (problem.batch_count // batch0)

    pitch = _padded(matrices * (members[0] * m + members[1] * n) * spec.staged_size)
    hop, share = lanes * chunk, ceil_div(max(problem.k, 1), splits)
    most = max(STAGE_BYTES // (pitch * hop), 1) * hop
    steps = 1 if 2 * share <= 3 * most else ceil_div(share, most)  # one step needs only one stage
    depth = round_up(ceil_div(share, steps), hop)
    return Tiling(spec, matrices, members, groups, lanes, depth, ceil_div(share, depth), blocks)


_spec = lru_cache(maxsize=256)(DirectSpec)


@lru_cache(maxsize=1024)
def _members(down: int, across: int, m: int, n: int, patches: int) -> tuple[int, int]:
    """The tile that takes the fewest blocks and loads."""

    def cost(members: tuple[int, int]) -> float:
        blocks = ceil_div(down, members[0]) * ceil_div(across, members[1])
        return blocks * (members[0] * m + members[1] * n + 2 * (patches * m * n) ** 0.5)

    heights = {ceil_div(down, ceil_div(down, x)) for x in range(1, min(patches, down, 24) + 1)}
    widths = ((x, ceil_div(across, ceil_div(across, patches // x))) for x in sorted(heights))
    return min(widths, key=cost)


def _padded(size: int) -> int:
    """An odd number of vectors, so that neighbouring lines start in different banks."""
    return size | VECTOR_BYTES


def staging_of(problem: Problem, tiling: Tiling, splits: int) -> Staging:
    (rows, columns), size, pitch = tiling.shape, tiling.spec.staged_size, tiling.pitch
    sums_pitch, matrices = tiling.sums_pitch, tiling.matrices
    a, b, c = runs_of(problem, tiling)
    return Staging(
        matrices=Divisor.of(matrices),
        depth=tiling.depth,
        pitch=pitch,
        b_offset=matrices * rows * size,
        stage_bytes=tiling.depth * pitch,
        sums_pitch=sums_pitch,
        lane_bytes=matrices * rows * sums_pitch,
        shared_bytes=tiling.shared_bytes,
        leaps=tuple(
            Wide(x.dtype.bytes(splits * tiling.depth * x.strides[1])) for x in problem.factors
        ),
        a=_walk(problem.a, (matrices, rows, tiling.depth), (rows * size, size, pitch), a),
        b=_walk(problem.b, (matrices, columns, tiling.depth), (columns * size, size, pitch), b),
        c=_walk(problem.c, (matrices, rows, columns), (rows * sums_pitch, sums_pitch, size), c),
    )


def is_plain(problem: Problem) -> bool:
    """Whether alpha is the only term, and each element of C takes one store."""
    is_whole = all(has_vectors(each, (1, 1)) for each in problem.results)
    return is_whole and not (problem.is_fused or problem.is_scaled or problem.c.conjugated)


def runs_of(problem: Problem, tiling: Tiling) -> tuple[int, int, int]:
    """The elements of A, of B and of C that move at once."""
    run = run_of(problem.a.dtype)
    a, b = (run if has_vectors(each, (run, 1)) else 1 for each in problem.factors)
    is_copied = tiling.lanes == 1 and is_plain(problem)
    c = run if is_copied and has_vectors(problem.c, (1, run)) else 1
    return a, b, c


def share_out(
    operand: Operand, tile: tuple[int, int, int], run: int
) -> tuple[int, list[int], list[int]]:
    """The fast axis (1 for rows, 2 for columns), then sizes and threads: matrices, fast, slow."""
    between_rows, between_columns = operand.strides
    fast = 1 if between_rows and (not between_columns or between_rows < between_columns) else 2
    matrices = tile[0]
    along, across = (max(min(tile[x], operand.shape[x - 1]), 1) for x in (fast, 3 - fast))
    along //= run
    side_by_side = ceil_div(along, ceil_div(along, STAGED_THREADS))
    lines = STAGED_THREADS // side_by_side
    least = min(ceil_div(SEGMENT_BYTES, operand.dtype.bytes(side_by_side * run)), across, lines)
    at_once = ceil_div(matrices, ceil_div(matrices, lines // least))
    return fast, [matrices, along, across], [at_once, side_by_side, min(lines // at_once, across)]


def _walk(
    operand: Operand, tile: tuple[int, int, int], shared_steps: tuple[int, int, int], run: int
) -> Walk:
    fast, _, threads = share_out(operand, tile, run)
    strides = ((*operand.batch_strides, 0)[0], *operand.strides)
    loops = []
    for axis, count, length in zip((0, fast, 3 - fast), threads, (1, run, 1), strict=True):
        step = Wide(operand.dtype.bytes(length * strides[axis]))
        shared = length * shared_steps[axis]
        loops.append(Loop(Divisor.of(count), step, shared, Wide(count * step), count * shared))
    return Walk(loops[0], loops[1], loops[2], fast == 1, run.bit_length() - 1)
