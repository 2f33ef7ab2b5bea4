"""How a quantized weight lies in memory. This is a stored format, the same for every GPU.

Rows are padded to strips of 16, and K to a multiple of 128. A strip is a run of 512-byte chunks
along K. A chunk holds 16 bytes for each lane of a warp: that lane's part of the 16 x 16 operands
of mma.sync and wgmma, for four slices of K at 4 bits or two at 8. Of each slice, lane `4 * g + t`
has four pairs of neighbours along K:

    pair   row      k
    0      2g       2t, 2t + 1
    1      2g + 1   2t, 2t + 1
    2      2g       2t + 8, 2t + 9
    3      2g + 1   2t + 8, 2t + 9

The pairs fill 32-bit words from the low bits up, with one neighbour in each half of the word. So
a shift and a mask leave a pair where two 16-bit numbers lie. Scales and zero points are stored as
groups x rows, with the same padding.
"""

from typing import NamedTuple

from .dtypes import DType

LAYOUT_VERSION = 1
STRIP_ROWS = 16
K_STEP = 128
GROUP_SIZES = (32, 64, 128)
# Stored weights name their format by its place here.
FORMAT_BITS = {"int4": 4, "int8": 8, "fp8": 8, "mxfp4": 4}
# The kernels multiply a bf16 scale of symmetric int4 by 2^(SUBNORMAL_BITS - HEADROOM). A weight
# whose scales would then overflow has its zero points written out, and takes another path.
SUBNORMAL_BITS, HEADROOM = 133, 16
SYMMETRIC_SCALE_LIMIT = 2.0 ** (128 - SUBNORMAL_BITS + HEADROOM)


class Packing(NamedTuple):
    """What a kernel must know of a quantized weight, besides its size."""

    format: str
    group_size: int | None  # None: a scale covers a whole row
    scales: DType
    has_zeros: bool = False
    is_permuted: bool = False  # along K

    @property
    def bits(self) -> int:
        return FORMAT_BITS[self.format]

    @property
    def groups_per_step(self) -> int:
        return K_STEP // (self.group_size or K_STEP)

    def __str__(self) -> str:
        groups = f"in groups of {self.group_size}" if self.group_size else "by rows"
        extras = " with zero points" * self.has_zeros + ", permuted" * self.is_permuted
        return f"{self.format} {groups}{extras}"
