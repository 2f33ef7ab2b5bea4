"""Problems in terms of other problems that a kernel finds easier."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from .operand import Operand
from .problem import MAX_SIZE, Problem
from .roles import BUFFERS


def swap(problem: Problem) -> Problem:
    """The same product, read as C.T = B @ A.T."""
    flipped = problem.map(
        lambda each, axes: each if "k" in axes else each.transposed, problem.batch
    )
    groups = problem.groups
    if groups and groups.axis != "k":
        groups = groups._replace(axis="n" if groups.axis == "m" else "m")
    return flipped._replace(a=problem.b, b=problem.a, groups=groups)


def with_row_major_c(problem: Problem) -> Problem:
    """A gate pairs columns, and a group's first row has no alignment, so those stay as they are."""
    is_lopsided = problem.gate or problem.b.packing or problem.has_block_scales
    stays = is_lopsided or (problem.groups and problem.groups.axis == "m")
    return problem if stays or problem.c.is_row_major else swap(problem)


def with_both_weights(problem: Problem) -> Problem:
    """As wide as the tiles see it: each has columns of B and as many of the gate."""
    return problem.resized(n=2 * problem.n) if problem.gate else problem


def merge_batches(problem: Problem) -> Problem:
    """Join batch dimensions that step through memory as one, and fold a shared B's into M."""
    if not problem.batch or problem.groups:
        return problem
    sizes: dict[int, int] = {}  # by the innermost of the axes that each has joined
    for axis, size in enumerate(problem.batch):
        if size == 1:
            continue
        outer = max(sizes, default=None)
        strides = (each.batch_strides for each, _ in problem.operands())
        joins = outer is not None and all(each[outer] == each[axis] * size for each in strides)
        sizes[axis] = size * (sizes.popitem()[1] if joins else 1)

    def merged(operand: Operand, _: str) -> Operand:
        return operand._replace(batch_strides=tuple(operand.batch_strides[axis] for axis in sizes))

    return _fold_batch_into_rows(problem.map(merged, tuple(sizes.values())))


def _fold_batch_into_rows(problem: Problem) -> Problem:
    if not problem.batch or (rows := problem.m * problem.batch[-1]) > MAX_SIZE:
        return problem

    def can_fold(operand: Operand, axes: str) -> bool:
        step = operand.batch_strides[-1]
        return problem.m == 1 or step == problem.m * operand.strides[0] if "m" in axes else not step

    def folded(operand: Operand, axes: str) -> Operand:
        *outer, step = operand.batch_strides
        if "m" in axes:
            strides = (step // problem.m, operand.strides[1])
            operand = operand._replace(shape=(rows, operand.shape[1]), strides=strides)
        return operand._replace(batch_strides=tuple(outer))

    if all(can_fold(*each) for each in problem.operands()):
        return problem.map(folded, problem.batch[:-1])
    return problem


def cut(problem: Problem, axis: str | int, start: int, length: int) -> Problem:
    """The part along "m", "n", "k" or a batch dimension."""

    def part(operand: Operand, axes: str) -> Operand:
        steps = dict(zip(axes, operand.strides, strict=True)) | dict(
            enumerate(operand.batch_strides)
        )
        skipped = operand.dtype.bytes(start * steps.get(axis, 0))
        sizes = zip(axes, operand.shape, strict=True)
        rows, columns = (length if own == axis else size for own, size in sizes)
        return operand._replace(
            shape=(rows, columns),
            offset=operand.offset + skipped,
            alignment=math.gcd(operand.alignment, skipped),
        )

    batch = tuple(length if own == axis else size for own, size in enumerate(problem.batch))
    return problem.map(part, batch)


@dataclass(frozen=True)
class HostLoop:
    """Batch dimensions that a kernel has no room for: the host launches once for each index."""

    sizes: tuple[int, ...] = ()
    byte_strides: tuple[tuple[int, tuple[int, ...]], ...] = ()  # by index into BUFFERS

    def moved(self, addresses: list[int]) -> Iterator[list[int]]:
        """The addresses for each launch."""
        for index in product(*map(range, self.sizes)):
            own = list(addresses)
            for buffer, strides in self.byte_strides:
                own[buffer] += sum(map(int.__mul__, index, strides))
            yield own


def peel_batches(problem: Problem, keep: int) -> tuple[Problem, HostLoop]:
    """Leave the `keep` largest batch dimensions to the kernel, and the others to the host."""
    if len(problem.batch) <= keep:
        return problem, HostLoop()
    axes = sorted(range(len(problem.batch)), key=lambda axis: -problem.batch[axis])
    inner, outer = sorted(axes[:keep]), sorted(axes[keep:])

    def steps(operand: Operand) -> tuple[int, ...]:
        return tuple(operand.dtype.bytes(operand.batch_strides[axis]) for axis in outer)

    def peeled(operand: Operand, _: str) -> Operand:
        return operand._replace(
            batch_strides=tuple(operand.batch_strides[axis] for axis in inner),
            alignment=math.gcd(operand.alignment, *steps(operand)),
        )

    moves = tuple((BUFFERS.index(each.buffer), steps(each)) for each, _ in problem.operands())
    host_loop = HostLoop(tuple(problem.batch[axis] for axis in outer), moves)
    return problem.map(peeled, tuple(problem.batch[axis] for axis in inner)), host_loop
