"""Lays out a call's scratch memory."""

import math

from .dtypes import DType
from .operand import VECTOR_BYTES, Operand
from .problem import round_up
from .roles import WORKSPACE

CACHE_LINE_BYTES = 128


class Workspace:
    def __init__(self) -> None:
        self.size = 0

    def reserve(self, size: int) -> int:
        offset, self.size = self.size, round_up(self.size + size, CACHE_LINE_BYTES)
        return offset

    def matrix(
        self, dtype: DType, shape: tuple[int, int], batch: tuple[int, ...], row_major: bool = True
    ) -> Operand:
        """Room for matrices with aligned rows, or aligned columns."""
        if not row_major:
            return self.matrix(dtype, shape[::-1], batch).transposed
        row_bytes = dtype.bytes(shape[1])
        # Rows that start on a cache line load faster; short rows are not worth the padding.
        step = CACHE_LINE_BYTES if row_bytes >= 8 * CACHE_LINE_BYTES else VECTOR_BYTES
        pitch = 8 * round_up(row_bytes, step) // dtype.bits
        batch_strides = tuple(
            math.prod(batch[axis + 1 :]) * shape[0] * pitch if size > 1 else 0
            for axis, size in enumerate(batch)
        )
        offset = self.reserve(dtype.bytes(math.prod(batch) * shape[0] * pitch))
        return Operand(dtype, shape, (pitch, 1), batch_strides, VECTOR_BYTES, WORKSPACE, offset)


def stored_batch(operand: Operand, batch: tuple[int, ...]) -> tuple[int, ...]:
    """The batch sizes without broadcasting, so that a shared matrix is copied once."""
    pairs = zip(batch, operand.batch_strides, strict=True)
    return tuple(size if stride else 1 for size, stride in pairs)


def stored_bytes(operand: Operand, batch: tuple[int, ...]) -> int:
    matrices = math.prod(stored_batch(operand, batch)) if batch else 1
    return operand.dtype.bytes(matrices * operand.shape[0] * operand.shape[1])
