"""Grouped products, whose group sizes only the GPU knows. The batch is the groups."""

from .operand import Operand
from .problem import MAX_SIZE, Problem, ceil_div

# Up to here a group's product waits for its weights, as one in decoding does.
FEW_ROWS = 48


def typical(problem: Problem) -> Problem:
    """Equal products that cost about as much, for selection to weigh."""
    assert problem.groups
    axis, (count,) = problem.groups.axis, problem.batch
    total = getattr(problem, axis)
    if axis == "k":
        return problem.resized(k=ceil_div(total, count))
    # Rows dealt at random leave some groups empty.
    active = max(1, round(count * (1 - (1 - 1 / count) ** total)))
    rows = ceil_div(total, active)
    if rows > FEW_ROWS or problem.n * active > MAX_SIZE:
        return problem.resized(m=rows)._replace(batch=(active,))
    # A group that outgrows its tile reads its weights again, so leave room for the larger ones.
    wide = problem.resized(m=min(2 * rows, total), n=problem.n * active)
    return wide.map(lambda operand, _: operand._replace(batch_strides=()), ())


def right_aligned(operand: Operand, axes: str, problem: Problem) -> Operand:
    """The operand for batch coordinates (end, group), in which each group ends at the edge.

    Index i of the grouped axis then stands for index i + end - size in memory. So the checks that
    keep every kernel, and TMA, inside a matrix also keep it from passing a group's end.
    """
    assert problem.groups
    axis = problem.groups.axis
    step = operand.strides[axes.index(axis)] if axis in axes else 0
    return operand._replace(
        batch_strides=(step, *(operand.batch_strides or (0,))),
        offset=operand.offset - operand.dtype.bytes(step * getattr(problem, axis)),
    )


def as_kernel_sees(problem: Problem) -> Problem:
    """Everything is right-aligned, but for A's or B's rows: reading past a group's does no harm."""
    assert problem.groups
    batch = (getattr(problem, problem.groups.axis) + 1, *problem.batch)
    seen = problem.map(lambda operand, axes: right_aligned(operand, axes, problem), batch)
    if (side := {"m": "a", "n": "b"}.get(problem.groups.axis)) is None:
        return seen
    rows = getattr(problem, side)._replace(batch_strides=(0, 0), scale=getattr(seen, side).scale)
    return seen._replace(**{side: rows})
