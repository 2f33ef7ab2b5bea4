"""Ampere: a cp.async pipeline and m16n8k16, with all the shared memory that the GPU has."""

from dataclasses import dataclass

from ..core.dtypes import BF16, FP16, FP32, FP64, INT8, DType, Precision
from .atom import Atom
from .mma import MmaConfig


@dataclass(frozen=True, repr=False)
class Sm80(MmaConfig):
    CAPABILITY = (8, 0)
    ATOMS = {
        FP16: (16, 8, 16),
        BF16: (16, 8, 16),
        INT8: (16, 8, 32),
        FP32: (16, 8, 8),
        FP64: (8, 8, 4),
    }
    COPIES_ASYNC = True

    @classmethod
    def atom(cls, dtype: DType, precision: Precision, capability: tuple[int, int]) -> Atom:
        if dtype == FP64 and capability >= (9, 0):  # where Ampere's shape runs at half the rate
            return Atom((16, 8, 4), dtype, precision)
        return super().atom(dtype, precision, capability)
