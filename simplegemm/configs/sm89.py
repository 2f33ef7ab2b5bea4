"""Ada: Ampere's instructions and fp8, with tiles and stages that fit 99 KiB."""

from dataclasses import dataclass

from ..core.device import KIB
from ..core.dtypes import OCP_FP8
from .mma import MmaConfig
from .sm80 import Sm80


@dataclass(frozen=True, repr=False)
class Sm89(MmaConfig):
    CAPABILITY = (8, 9)
    ATOMS = Sm80.ATOMS | dict.fromkeys(OCP_FP8, (16, 8, 32))
    COPIES_ASYNC = True
    SHARED_MEMORY_LIMIT = 99 * KIB
