"""Copies of operands into the aligned rows, and the major, that a kernel needs."""

import math
from itertools import groupby
from typing import NamedTuple

from ...configs import Config
from ...core.device import Device
from ...core.problem import VECTOR_BYTES, Matrix, ceil_div
from ...core.rewrite import Workspace, stored_batch
from ...kernels import interface
from ...kernels.interface import Divisor, RepackSpec
from ..arguments import place_of, shape_of, strides_of
from ..launch import Launch

MAX_LANES_LOG2 = 6
# A warp of a transposing copy reads 128 bytes of each row and writes 64 of each column.
TRANSPOSING_LANES_LOG2 = 3


class Repack(NamedTuple):
    source: Matrix
    copy: Matrix
    batch: tuple[int, ...]

    @classmethod
    def of(
        cls, matrix: Matrix, row_major: bool, batch: tuple[int, ...], workspace: Workspace
    ) -> "Repack":
        batch = stored_batch(matrix, batch)
        return cls(matrix, workspace.matrix(matrix.dtype, matrix.shape, batch, row_major), batch)

    @property
    def transposes(self) -> bool:
        return self.source.is_row_major != self.copy.is_row_major


def repack_launches(repacks: list[Repack], config: Config, device: Device) -> list[Launch]:
    """For one or two matrices of the same element size. Copies of a kind share a launch."""
    kinds = groupby(repacks, key=lambda repack: repack.transposes)
    return [_launch(list(alike), config, device) for _, alike in kinds]


def _launch(repacks: list[Repack], config: Config, device: Device) -> Launch:
    first, second = repacks[0], repacks[-1]
    spec = RepackSpec(first.source.dtype.size, config.turing, first.transposes)
    last = _copy(second, spec) if repacks[1:] else _copy(first, spec)._replace(blocks=0)
    names = " and ".join(repack.source.buffer.name for repack in repacks)
    return Launch(
        f"{'transpose' if spec.transposes else 'copy'} {names} into 16-byte aligned rows",
        spec,
        device.target,
        tuple(map(place_of, (first.source, first.copy, second.source, second.copy))),
        interface.RepackArguments(_copy(first, spec), last),
    )


def _copy(repack: Repack, spec: RepackSpec) -> interface.Copy:
    source, copy, batch = repack
    if not source.is_row_major:
        source, copy = source.transposed, copy.transposed
    width = VECTOR_BYTES // source.dtype.size
    most_lanes_log2 = TRANSPOSING_LANES_LOG2 if spec.transposes else MAX_LANES_LOG2
    return tiled(source, copy, batch, width, spec.rows_per_thread, most_lanes_log2)


def tiled(
    source: Matrix,
    copy: Matrix,
    batch: tuple[int, ...],
    width: int,
    height: int,
    most_lanes_log2: int = MAX_LANES_LOG2,
) -> interface.Copy:
    """Give each thread `width` columns of `height` rows."""
    vectors = ceil_div(source.shape[1], width)
    lanes_log2 = min((vectors - 1).bit_length(), most_lanes_log2)
    rows_per_block = height * interface.COPY_THREADS >> lanes_log2
    across, down = ceil_div(vectors, 2**lanes_log2), ceil_div(source.shape[0], rows_per_block)
    return interface.Copy(
        shape_of(source, batch),
        strides_of(source),
        strides_of(copy),
        int(source.is_aligned_by_rows),
        lanes_log2,
        Divisor.of(across),
        Divisor.of(down),
        across * down * math.prod(batch),
    )
