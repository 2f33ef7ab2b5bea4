"""Where a batch of matrices lies, without its address."""

import math
from typing import NamedTuple

from .dtypes import DType
from .packing import Packing
from .roles import WORKSPACE

VECTOR_BYTES = 16  # the widest load, and the alignment that TMA needs


class Operand(NamedTuple):
    """Strides count elements, and are 0 along a size of 1."""

    dtype: DType
    shape: tuple[int, int]
    strides: tuple[int, int]
    batch_strides: tuple[int, ...]
    alignment: int  # of the first element, in bytes, up to VECTOR_BYTES
    buffer: str  # one of `roles.BUFFERS`
    offset: int = 0  # bytes from the buffer's address
    conjugated: bool = False  # the values are the conjugates of what memory holds
    scale: "Operand | None" = None  # a factor for each element, so its stride along K is 0
    is_blocked: bool = False  # of a scale: its strides count the blocks of `block_scales`
    packing: Packing | None = None  # of a quantized weight. The rest describes it as dequantized.

    @property
    def transposed(self) -> "Operand":
        scale = self.scale and self.scale.transposed
        return self._replace(shape=self.shape[::-1], strides=self.strides[::-1], scale=scale)

    @property
    def block_scale(self) -> "Operand | None":
        """The main loop applies this, and the epilogue a `row_scale`."""
        return self.scale if self.scale and self.scale.is_blocked else None

    @property
    def row_scale(self) -> "Operand | None":
        return None if self.block_scale else self.scale

    @property
    def is_aligned_by_rows(self) -> bool:
        """Whether every row is contiguous and starts on a 16-byte boundary."""
        return (self.strides[1] == 1 or self.shape[1] == 1) and self._steps_evenly(self.strides[0])

    @property
    def is_aligned(self) -> bool:
        """Whether every row or every column is."""
        has_columns = self.strides[0] == 1 or self.shape[0] == 1
        return self.is_aligned_by_rows or (has_columns and self._steps_evenly(self.strides[1]))

    def _steps_evenly(self, pitch: int) -> bool:
        step_bits = math.gcd(pitch, *self.batch_strides) * self.dtype.bits
        return self.alignment == VECTOR_BYTES and step_bits % (8 * VECTOR_BYTES) == 0

    @property
    def has_whole_vectors(self) -> bool:
        """Whether rows can be written 16 bytes at a time, as TMA does. Workspace is padded."""
        ends_evenly = self.dtype.bytes(self.shape[1]) % VECTOR_BYTES == 0
        return self.is_aligned_by_rows and (ends_evenly or self.buffer == WORKSPACE)

    @property
    def is_row_major(self) -> bool:
        """Whether memory is better walked along rows than along columns."""
        if self.is_aligned_by_rows:
            return True
        between_rows, along_row = (stride or math.inf for stride in self.strides)
        return not self.is_aligned and along_row <= between_rows

    @property
    def pitch_bytes(self) -> int:
        """From one row to the next, or from one column to the next if those are contiguous."""
        return self.dtype.bytes(self.strides[0 if self.is_row_major else 1])
