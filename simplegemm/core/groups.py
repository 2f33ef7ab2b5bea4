"""Grouped products, whose group sizes only the GPU knows. The batch is the groups."""

import math

from .operand import Operand
from .problem import Problem, ceil_div


def typical(problem: Problem) -> Problem:
    """A batch of equal products that costs about as much, for selection to weigh."""
    assert problem.groups
    axis, (count,) = problem.groups.axis, problem.batch
    total = getattr(problem, axis)
    if axis == "k":
        return problem.resized(k=ceil_div(total, count))
    # Rows dealt at random leave some groups empty, and make others larger than the mean.
    active = max(1, round(count * (1 - (1 - 1 / count) ** total)))
    mean = total / active
    rows = min(total, math.ceil(mean + math.sqrt(mean)))
    return problem.resized(m=rows)._replace(batch=(active,))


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
