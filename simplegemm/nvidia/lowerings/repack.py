"""Copies of operands into the aligned rows, and the major, that a kernel needs."""

import math
from itertools import groupby
from typing import NamedTuple

from ...configs import Config
from ...core.dtypes import FP16
from ...core.operand import VECTOR_BYTES, Operand
from ...core.problem import Problem, ceil_div
from ...core.workspace import Workspace, stored_batch
from ...kernels.interface import COPY_THREADS, ROWS_THREADS, ROWS_WIDTH, RepackSpec, RowsSpec
from ...kernels.records import Address, Copy, Divisor, RepackArguments, RowsArguments, Shape, View
from ..arguments import untouched
from ..launch import Context, Launch, Rest

MAX_LANES_LOG2 = 6
# A warp of a transposing copy reads 128 bytes of each row and writes 64 of each column.
TRANSPOSING_LANES_LOG2 = 3


class Repack(NamedTuple):
    source: Operand
    copy: Operand
    batch: tuple[int, ...]

    @classmethod
    def of(
        cls, matrix: Operand, row_major: bool, batch: tuple[int, ...], workspace: Workspace
    ) -> "Repack":
        batch = stored_batch(matrix, batch)
        return cls(matrix, workspace.matrix(matrix.dtype, matrix.shape, batch, row_major), batch)

    @property
    def transposes(self) -> bool:
        return self.source.is_row_major != self.copy.is_row_major


def applies(problem: Problem, config: Config) -> bool:
    return any(_needs_copies(problem, config))


def lower(problem: Problem, context: Context, rest: Rest) -> list[Launch]:
    repacks, operands = [], problem.factors
    majors = _majors(problem, context.config)
    for side, needs_copy in enumerate(_needs_copies(problem, context.config)):
        if needs_copy:
            source = operands[side]
            repacks.append(Repack.of(source, majors[side] == "k", problem.batch, context.workspace))
            operands[side] = repacks[-1].copy._replace(scale=source.scale)
    copied = problem.with_factors(operands)
    return launches(repacks[:2], context) + launches(repacks[2:], context) + rest(copied, context)


def launches(repacks: list[Repack], context: Context) -> list[Launch]:
    """For one or two matrices of the same element size. Copies of a kind share a launch."""
    kinds = groupby(repacks, key=lambda repack: repack.transposes)
    return [_launch(list(alike), context) for _, alike in kinds]


def aligned_c(problem: Problem, context: Context) -> tuple[Operand, list[Launch]]:
    """What a kernel that stores with TMA reads the old C from, and the copy that writes it."""
    if problem.c.has_whole_vectors or not context.config.partition.is_persistent:
        return problem.c, []
    if not problem.reads_c:
        return untouched(problem.a), []
    repack = Repack.of(problem.c, True, problem.batch, context.workspace)
    return repack.copy, [_launch([repack], context)]


def in_16_bit_rows(
    source: Operand, batch: tuple[int, ...], context: Context, *permutation: Address
) -> tuple[Operand, Launch]:
    """An fp16 copy of fp8, or given a permutation, a 16-bit matrix with its columns reordered."""
    batch, (rows, k) = stored_batch(source, batch), source.shape
    copy = context.workspace.matrix(source.dtype if permutation else FP16, source.shape, batch)
    across, views = ceil_div(k, ROWS_WIDTH * ROWS_THREADS), (View.of(source), View.of(copy))
    sizes = (Divisor.of(across), across * rows * math.prod(batch))
    arguments = RowsArguments(Shape.of(source, batch), *views, permutation, *sizes)
    spec = RowsSpec(FP16 if permutation else source.dtype, bool(permutation), context.config.turing)
    how = "with its columns in the weight's order" if permutation else "to fp16"
    step = Launch(f"copy {source.buffer} {how}", spec, context.device.target, arguments)
    return copy._replace(scale=source.scale), step


def _needs_copies(problem: Problem, config: Config) -> list[bool]:
    def needs_copy(operand: Operand, major: str) -> bool:
        return not config.can_read(operand) or operand.is_row_major != (major == "k")

    return list(map(needs_copy, problem.factors, _majors(problem, config)))


def _majors(problem: Problem, config: Config) -> str:
    """The gate takes B's."""
    layout = config.required_layout(problem)
    return layout + layout[1]


def _launch(repacks: list[Repack], context: Context) -> Launch:
    spec = RepackSpec(repacks[0].source.dtype.size, context.config.turing, repacks[0].transposes)
    first = _copy(repacks[0], spec)
    second = _copy(repacks[1], spec) if repacks[1:] else first._replace(blocks=0)
    names = " and ".join(repack.source.buffer for repack in repacks)
    return Launch(
        f"{'transpose' if spec.transposes else 'copy'} {names} into 16-byte aligned rows",
        spec,
        context.device.target,
        RepackArguments(first, second, first.blocks + second.blocks),
    )


def _copy(repack: Repack, spec: RepackSpec) -> Copy:
    source, copy, batch = repack
    if not source.is_row_major:
        source, copy = source.transposed, copy.transposed
    width = VECTOR_BYTES // source.dtype.size
    most_lanes_log2 = TRANSPOSING_LANES_LOG2 if spec.transposes else MAX_LANES_LOG2
    return tiled(source, copy, batch, width, spec.rows_per_thread, most_lanes_log2)


def tiled(
    source: Operand,
    copy: Operand,
    batch: tuple[int, ...],
    width: int,
    height: int,
    most_lanes_log2: int = MAX_LANES_LOG2,
) -> Copy:
    """Give each thread `width` columns of `height` rows."""
    vectors = ceil_div(source.shape[1], width)
    lanes_log2 = min((vectors - 1).bit_length(), most_lanes_log2)
    rows_per_block = height * COPY_THREADS >> lanes_log2
    across, down = ceil_div(vectors, 2**lanes_log2), ceil_div(source.shape[0], rows_per_block)
    return Copy(
        Shape.of(source, batch),
        View.of(source),
        View.of(copy),
        int(source.is_aligned_by_rows),
        lanes_log2,
        Divisor.of(across),
        Divisor.of(down),
        across * down * math.prod(batch),
    )
