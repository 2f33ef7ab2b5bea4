"""What these kernels are compiled for, and the records that their launches pass."""

from dataclasses import dataclass
from typing import NamedTuple

from ..interface import FinishSpec, GemmSpec
from ..records import Divisor, EpilogueArguments, GemmArguments, Shape, View

THREADS = 256
# A group of K is shared by 16 threads, so that they read 128 contiguous bytes and write 128.
K_GROUP, RESIDUES_PER_THREAD = 128, 8
COLUMN_GROUP = 16  # of the int8 products, within which columns are shuffled
GUARD_TILE = 128  # C goes to the native kernel in squares of this side
REBUILT_ROWS = 64  # by one block, of such a square
SPREAD_FRACTION_BITS = 12


@dataclass(frozen=True)
class ResiduesSpec:
    turing: bool = False
    streams: bool = True  # which loses where several warps share a line, as in a column
    kernel_class = "ozaki.residues.ResiduesKernel"


@dataclass(frozen=True)
class RebuildSpec(FinishSpec):
    has_terms: bool = True  # besides alpha and beta
    kernel_class = "ozaki.rebuild.RebuildKernel"


class ModularSpec(GemmSpec):
    """An int8 product that stores each sum modulo the modulus of its matrix."""

    @property
    def kernel_class(self) -> str:
        return "ozaki.modular.Modular" + self.config.kernel_class.rpartition(".")[2]


class GuardedSpec(GemmSpec):
    """An fp64 product of only those tiles that the guard refuses."""

    @property
    def kernel_class(self) -> str:
        return "ozaki.guard.Guarded" + self.config.kernel_class.rpartition(".")[2]


class RowFacts(NamedTuple):
    """An int32 for each row of an operand."""

    exponents: View  # of the power of two that the row's integers count
    spreads: View  # summed over K, in fixed point


class Guard(NamedTuple):
    a: RowFacts
    b: RowFacts
    limit: int  # of the sum of two rows' spreads


class ResiduesArguments(NamedTuple):
    shape: Shape  # rows x K
    source: View
    residues: View  # batch0 steps from one modulus to the next, and batch1 through the batch
    facts: RowFacts
    lanes_log2: int  # threads that share a row
    lane_shift: int  # where a thread's index has its lane's bits. The others are its row's.
    down: Divisor  # blocks for one matrix
    blocks: int


class RebuildArguments(NamedTuple):
    residues: View
    guard: Guard
    epilogue: EpilogueArguments
    across: Divisor  # blocks
    down: Divisor
    blocks: int


class GuardedArguments(NamedTuple):
    product: GemmArguments
    guard: Guard
    blocks: int
