"""A complex product as real ones, by the 1m method of Van Zee. Every back end uses this.

A and C are read as real matrices with twice the columns. Each element of B becomes a 2 x 2 block
whose signs hold the conjugations, so the real kernel does the same arithmetic as a complex one.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from .epilogue import Epilogue, Scalar
from .operand import Operand
from .problem import MAX_SIZE, Problem
from .rewrite import cut, swap
from .workspace import Workspace, stored_batch

SPARE_WORKSPACE_BYTES = 64 * 2**20  # beyond padded copies of A, B and C
Steps = TypeVar("Steps")


class BlockSigns(NamedTuple):
    """Each x + iy becomes [[x, upper * y], [lower * y, corner * x]]."""

    upper: int
    lower: int
    corner: int


class Expansion(NamedTuple):
    """A pass that writes whole blocks, or only their first rows if `blocks` is no taller."""

    source: Operand
    blocks: Operand
    batch: tuple[int, ...]
    signs: BlockSigns


def with_smaller_b(problem: Problem) -> Problem:
    """B is the operand that doubles. The swap costs a pass over C, so it must save much more."""
    saves = 4 * problem.m <= problem.n and problem.m <= problem.k
    return swap(problem) if saves and not problem.batch_invariant else problem


def real_product(
    problem: Problem, workspace: Workspace, b_row_major: bool
) -> tuple[Problem, list[Expansion]]:
    """The plain real product, and the passes that write its operands."""
    if max(problem.n, problem.k) > MAX_SIZE // 2:
        raise ValueError(f"{problem} is too large; complex sizes end at {MAX_SIZE // 2:,}")
    a, b, c, expansions = problem.a, problem.b, problem.c, []

    def expanded(source: Operand, height: int, row_major: bool, *signs: int) -> Operand:
        shape = (height * source.shape[0], 2 * source.shape[1])
        batch = stored_batch(source, problem.batch)
        blocks = workspace.matrix(source.dtype.real, shape, batch, row_major)
        expansions.append(Expansion(source, blocks, batch, BlockSigns(*signs)))
        return blocks

    real_a = _as_real(a)
    if real_a is None or not real_a.is_aligned_by_rows:
        real_a = expanded(a, 1, True, 1, 0, 0)
    real_b = expanded(b, 2, b_row_major, -sign(a) * sign(b), sign(b), sign(a))
    real_c = None if problem.reads_c or c.conjugated else _as_real(c)
    real_c = real_c or workspace.matrix(c.dtype.real, (problem.m, 2 * problem.n), problem.batch)
    return problem.plain_product(real_a, real_b, real_c), expansions


def in_parts(
    problem: Problem, multiply: Callable[[Problem, Workspace], Steps], more_bytes: int = 0
) -> list[tuple[Steps, int]]:
    """What `multiply` gives for each part, and the bytes of workspace that it took.

    The problem is halved until every part fits the limit. They use the same memory in turn.
    """
    allowance = Workspace()
    for operand in (problem.a, problem.b, problem.c):
        batch = stored_batch(operand, problem.batch)
        allowance.matrix(operand.dtype, operand.shape, batch, operand.is_row_major)
    waiting, done = [problem], []
    while waiting:
        steps = multiply(part := waiting.pop(), workspace := Workspace())
        if workspace.size <= allowance.size + SPARE_WORKSPACE_BYTES + more_bytes:
            done.append((steps, workspace.size))
        else:
            waiting += _halves(part)[::-1]
    return done


def _halves(problem: Problem) -> tuple[Problem, Problem]:
    """Cut the longest dimension in two. Cutting K changes the order of the sum."""
    sizes: dict[str | int, int] = {"m": problem.m, "n": problem.n, **dict(enumerate(problem.batch))}
    if not problem.batch_invariant or max(sizes.values()) == 1:
        sizes["k"] = problem.k
    axis, size = max(sizes.items(), key=lambda item: item[1])
    middle = size // 2 if size < 1024 else size // 512 * 256  # whole tiles, and as well aligned
    first, second = cut(problem, axis, 0, middle), cut(problem, axis, middle, size - middle)
    if axis == "k":
        second = second._replace(epilogue=Epilogue(problem.epilogue.alpha, beta=Scalar.ONE))
    return first, second


def sign(operand: Operand) -> int:
    return -1 if operand.conjugated else 1


def real_parts(operand: Operand) -> Operand:
    """Each imaginary part follows its real part."""
    return operand._replace(
        dtype=operand.dtype.real,
        strides=(2 * operand.strides[0], 2 * operand.strides[1]),
        batch_strides=tuple(2 * stride for stride in operand.batch_strides),
    )


def _as_real(operand: Operand) -> Operand | None:
    """The same memory with twice the columns, if the rows are contiguous."""
    (rows, columns), parts = operand.shape, real_parts(operand)
    if operand.strides[1] != 1 and columns != 1:
        return None
    strides = (parts.strides[0], 1)
    return parts._replace(shape=(rows, 2 * columns), strides=strides, conjugated=False)
