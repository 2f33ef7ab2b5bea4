"""A producer for K-major operands that TMA cannot address: a warpgroup loads through registers.

When each element is used only a few times, this beats reading, rewriting and rereading it.
"""

from typing import NamedTuple

import cutlass
from cutlass import Int32, Int64, cute

from ...core.dtypes import DType
from ..common import numeric, offset, pointer
from ..records import Shape, Strides, View
from ..scheduler import Work
from ..unaligned import OVERREAD_BYTES, gather_vector, load_vector
from .pipeline import Pipeline, wait_until_empty

LOADER_THREADS = 128
ROWS_PER_PASS, LANES_PER_ROW = 16, 8


class UnalignedOperand(NamedTuple):
    start: cute.Pointer
    shape: Shape
    strides: Strides

    @classmethod
    def of(cls, dtype: DType, view: View, shape: Shape) -> "UnalignedOperand":
        return cls(pointer(numeric(dtype), view.address), shape, view.strides)


class Piece(NamedTuple):
    """16 bytes of every K tile that one thread moves."""

    source: cute.Pointer  # in the first K tile
    column: Int32
    destination: cute.Tensor  # (vector, stage)


def _pieces(
    operand: UnalignedOperand, stages: cute.Tensor, first_row: Int32, batch: tuple[Int32, Int32]
) -> list[Piece]:
    thread = cute.arch.thread_idx()[0] & (LOADER_THREADS - 1)
    vector = 128 // stages.element_type.width
    rows, columns = cute.size(stages, [0]), cute.size(stages, [1])
    pieces = []
    for top in range(0, rows, ROWS_PER_PASS):
        row = top + thread // LANES_PER_ROW
        # Rows past the edge repeat the last one; their results are never stored.
        inside = cutlass.min(first_row + row, operand.shape.rows - 1)
        start = operand.start + offset(operand.strides, inside, Int32(0), batch)
        for left in range(0, columns // vector, LANES_PER_ROW):
            index = left + thread % LANES_PER_ROW
            destination = cute.local_tile(stages[row, None, None], (vector,), (index, None))
            pieces.append(Piece(start + index * vector, index * vector, destination))
    return pieces


@cute.jit
def load_unaligned_steps(
    pipeline: Pipeline,
    operands: tuple[UnalignedOperand, UnalignedOperand],
    stages: tuple[cute.Tensor, cute.Tensor],
    origin: tuple[Int32, Int32],
    batch: tuple[Int32, Int32],
    work: Work,
) -> None:
    pieces = _pieces(operands[0], stages[0], origin[0], batch) + _pieces(
        operands[1], stages[1], origin[1], batch
    )
    tile_k, k = cute.size(stages[0], [1]), operands[0].shape.columns
    length = 128 // stages[0].element_type.width  # A and B may differ in type, but not in width
    for step in cutlass.range(work.steps, unroll=1):
        left = (work.first_step + step) * tile_k
        vectors = [cute.make_rmem_tensor(length, piece.source.dtype) for piece in pieces]
        if left + tile_k + OVERREAD_BYTES <= k:
            for i in cutlass.range_constexpr(len(pieces)):
                load_vector(pieces[i].source + left, vectors[i])
        else:
            for i in cutlass.range_constexpr(len(pieces)):
                count = k - left - pieces[i].column
                gather_vector(pieces[i].source + left, Int64(1), count, vectors[i])
        stage = wait_until_empty(pipeline, step)
        for i in cutlass.range_constexpr(len(pieces)):
            cute.autovec_copy(vectors[i], pieces[i].destination[None, stage])
        cute.arch.fence_proxy("async.shared", space="cta")
        cute.arch.mbarrier_arrive(pipeline.full.iterator + stage)
