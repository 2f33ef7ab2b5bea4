"""One mma.sync instruction, and how a main loop must use it for a given precision."""

from typing import NamedTuple

from ..core.dtypes import DType, Precision, promotes

SLICE_BYTES = 32  # of K, that one ldmatrix reads from each row


class Atom(NamedTuple):
    shape: tuple[int, int, int]
    dtype: DType  # of A. fp32 stands for tf32.
    precision: Precision = Precision.NATIVE

    @property
    def size(self) -> int:
        return self.dtype.size

    @property
    def is_halved(self) -> bool:
        """Whether K alternates between high halves and their residuals, 16 of each."""
        return self.precision == Precision.FP16X3

    @property
    def promotes(self) -> bool:
        """Tensor cores truncate as they add. If that matters, each K tile gets a fresh sum."""
        return promotes(self.dtype, self.precision)

    @property
    def slice_depth(self) -> int:
        """The part of K that a warp holds in one set of fragments."""
        return max(self.shape[2], SLICE_BYTES // self.size) * (2 if self.is_halved else 1)

    @property
    def registers_per_sum(self) -> int:
        return self.dtype.sum_type.size // 4 * (2 if self.promotes else 1)

    def uses_ldmatrix(self, k_major: bool) -> bool:
        """It deals out 32-bit words, and can transpose only 16-bit elements."""
        return self.size == 2 or (k_major and self.size <= 4)
