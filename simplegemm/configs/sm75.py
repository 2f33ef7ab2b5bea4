"""Turing: m16n8k8, and loads that wait in registers because there is no cp.async."""

from dataclasses import dataclass

from ..core.device import KIB
from ..core.dtypes import FP16, INT8
from .atom import Atom
from .mma import MmaConfig, Tiling


@dataclass(frozen=True, repr=False)
class Sm75(MmaConfig):
    CAPABILITY = (7, 5)
    ATOMS = {FP16: (16, 8, 8), INT8: (8, 8, 16)}
    COPIES_ASYNC = False
    SHARED_MEMORY_LIMIT = 64 * KIB

    @classmethod
    def tilings(cls, atom: Atom, shared_memory: int) -> tuple[Tiling, ...]:
        return (
            Tiling(128, 256, 64, (2, 4)),
            Tiling(128, 128, 64, (2, 2)),
            Tiling(64, 64, 128, (2, 2)),
            Tiling(16, 64, 128, (1, 4)),
        )

    @property
    def turing(self) -> bool:
        return True
