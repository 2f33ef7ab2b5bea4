"""An fp32 product as three fp16 products: of the high halves, and of each with a residual."""

import math
from typing import NamedTuple

from ...configs import Config
from ...core.dtypes import FP16, FP32, Precision
from ...core.operand import Operand
from ...core.problem import MAX_SIZE, Problem, ceil_div, round_up
from ...core.workspace import Workspace, stored_batch
from ...kernels.interface import HALVES_GROUP, HALVES_VECTOR, HalvesSpec
from ...kernels.records import Divisor, HalvesArguments, Shape, View
from ..launch import Context, Launch, Rest

VECTORS_PER_THREAD = 4  # along K, before more threads share a row
# An M- or N-major operand is read in strips of 128 bytes, or of 32 if that leaves most SMs idle.
STRIP_LANES_LOG2, NARROW_LANES_LOG2 = 3, 1


class Halving(NamedTuple):
    source: Operand
    halves: Operand
    scales: Operand
    batch: tuple[int, ...]


def applies(problem: Problem, config: Config | None) -> bool:
    return problem.precision == Precision.FP16X3


def product(problem: Problem) -> Problem:
    return _halved(problem, Workspace())[0]


def lower(problem: Problem, context: Context, rest: Rest) -> list[Launch]:
    halved, halvings = _halved(problem, context.workspace)
    return [_launch(each, context) for each in halvings] + rest(halved, context)


def _halved(problem: Problem, workspace: Workspace) -> tuple[Problem, list[Halving]]:
    """The fp16 problem that a main loop sees, and the passes that write its operands."""
    if 2 * problem.k > MAX_SIZE:
        raise ValueError(f"K is too long for precision='fp16x3'; the limit is {MAX_SIZE // 2:,}")
    halvings = []
    for source in problem.factors:
        stored = (stored_batch(each, problem.batch) for each in (source, source.scale or source))
        batch, rows = tuple(map(max, *stored)), source.shape[0]
        shape = (rows, 2 * round_up(problem.k, HALVES_GROUP))
        halves = workspace.matrix(FP16, shape, batch, source.is_row_major)
        scales = workspace.matrix(FP32, (rows, 1), batch, row_major=False)
        scales = scales._replace(shape=shape, strides=(1, 0))
        halvings.append(Halving(source, halves._replace(scale=scales), scales, batch))
    return problem.with_factors([each.halves for each in halvings]), halvings


def _launch(halving: Halving, context: Context) -> Launch:
    source, halves, scales, batch = halving
    spec, (rows, k) = HalvesSpec(source.is_row_major, context.config.turing), source.shape
    if spec.k_major:
        lanes = min(ceil_div(k, HALVES_VECTOR * VECTORS_PER_THREAD), spec.threads)
        lanes_log2 = max((lanes - 1).bit_length(), 2)  # four lanes write one 32-byte sector
        down = ceil_div(rows, spec.threads >> lanes_log2)
    else:
        strips = math.prod(batch) * ceil_div(rows, HALVES_VECTOR << STRIP_LANES_LOG2)
        usual = STRIP_LANES_LOG2 if 8 * strips > context.device.sms else NARROW_LANES_LOG2
        lanes_log2 = _strip_lanes_log2(rows, k, spec.threads, usual)
        down = ceil_div(rows, HALVES_VECTOR << lanes_log2)
    arguments = HalvesArguments(
        shape=Shape.of(source, batch),
        source=View.of(source),
        halves=View.of(halves),
        given_scales=View.of(source.scale or scales),
        scales=View.of(scales),
        is_aligned=source.is_aligned,
        has_given_scales=source.scale is not None,
        lanes_log2=lanes_log2,
        down=Divisor.of(down),
        blocks=down * math.prod(batch),
    )
    description = f"scale the rows of {source.buffer} and split them into fp16 halves"
    return Launch(description, spec, context.device.target, arguments)


def _strip_lanes_log2(rows: int, k: int, threads: int, usual: int) -> int:
    """Wider strips where K is too short to give every thread some of it."""
    spare = threads // ceil_div(round_up(k, HALVES_GROUP), VECTORS_PER_THREAD)
    widest = max(spare.bit_length() - 1, usual)
    return min((ceil_div(rows, HALVES_VECTOR) - 1).bit_length(), widest)
