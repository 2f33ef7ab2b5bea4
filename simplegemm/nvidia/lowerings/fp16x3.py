"""An fp32 product as three fp16 products: of the high halves, and of each with a residual."""

import math
from dataclasses import replace
from typing import NamedTuple

from ...configs import Config
from ...core.device import Device
from ...core.dtypes import FP16, FP32
from ...core.problem import MAX_SIZE, Matrix, Problem, ceil_div, round_up
from ...core.rewrite import Workspace, stored_batch
from ...kernels.interface import SPLIT_GROUP, SPLIT_VECTOR, Divisor, SplitArguments, SplitSpec
from ..arguments import place_of, shape_of, strides_of
from ..launch import Launch

VECTORS_PER_THREAD = 4  # along K, before more threads share a row
# An M- or N-major operand is read in strips of 128 bytes, or of 32 if that leaves most SMs idle.
STRIP_LANES_LOG2, NARROW_LANES_LOG2 = 3, 1


class Split(NamedTuple):
    source: Matrix
    given_scales: Matrix | None
    halves: Matrix
    scales: Matrix
    batch: tuple[int, ...]

    def launch(self, config: Config, device: Device) -> Launch:
        source, given = self.source, self.given_scales or self.scales
        spec = SplitSpec(source.is_row_major, config.turing)
        rows, k = source.shape
        if spec.k_major:
            lanes = min(ceil_div(k, SPLIT_VECTOR * VECTORS_PER_THREAD), spec.threads)
            lanes_log2 = max((lanes - 1).bit_length(), 2)  # four lanes write one 32-byte sector
            down = ceil_div(rows, spec.threads >> lanes_log2)
        else:
            strips = math.prod(self.batch) * ceil_div(rows, SPLIT_VECTOR << STRIP_LANES_LOG2)
            usual = STRIP_LANES_LOG2 if 8 * strips > device.sms else NARROW_LANES_LOG2
            lanes_log2 = _strip_lanes_log2(rows, k, spec.threads, usual)
            down = ceil_div(rows, SPLIT_VECTOR << lanes_log2)
        arguments = SplitArguments(
            shape_of(source, self.batch),
            strides_of(source),
            strides_of(self.halves),
            strides_of(given),
            strides_of(self.scales),
            int(source.is_aligned),
            int(self.given_scales is not None),
            lanes_log2,
            Divisor.of(down),
            down * math.prod(self.batch),
        )
        return Launch(
            f"scale the rows of {source.buffer.name} and split them into fp16 halves",
            spec,
            device.target,
            tuple(map(place_of, (source, self.halves, given, self.scales))),
            arguments,
        )


def split_operands(problem: Problem, workspace: Workspace) -> tuple[Problem, list[Split]]:
    """The fp16 problem that a main loop sees, and the splits that write its operands."""
    if problem.precision != "fp16x3":
        return problem, []
    if 2 * problem.k > MAX_SIZE:
        raise ValueError(f"K is too long for precision='fp16x3'; the limit is {MAX_SIZE // 2:,}")
    a = _split(problem.a, problem.scale_a, problem.batch, workspace)
    b = _split(problem.b, problem.scale_b, problem.batch, workspace)
    return replace(problem, a=a.halves, b=b.halves, scale_a=a.scales, scale_b=b.scales), [a, b]


def _split(
    operand: Matrix, given: Matrix | None, batch: tuple[int, ...], workspace: Workspace
) -> Split:
    rows, k = operand.shape
    batch = tuple(map(max, stored_batch(operand, batch), stored_batch(given or operand, batch)))
    shape = (rows, 2 * round_up(k, SPLIT_GROUP))
    halves = workspace.matrix(FP16, shape, batch, operand.is_row_major)
    return Split(operand, given, halves, workspace.matrix(FP32, (rows, 1), batch, False), batch)


def _strip_lanes_log2(rows: int, k: int, threads: int, usual: int) -> int:
    """Wider strips where K is too short to give every thread some of it."""
    spare = threads // ceil_div(round_up(k, SPLIT_GROUP), VECTORS_PER_THREAD)
    widest = max(spare.bit_length() - 1, usual)
    return min((ceil_div(rows, SPLIT_VECTOR) - 1).bit_length(), widest)
