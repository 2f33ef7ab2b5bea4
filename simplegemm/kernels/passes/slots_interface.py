"""What the passes of `slots` are compiled for, and what a launch passes to them."""

from dataclasses import dataclass
from typing import NamedTuple

from ...core.dtypes import DType
from ..records import Address, Divisor

SORT_THREADS, MOVE_THREADS = 1024, 128


@dataclass(frozen=True)
class SortSpec:
    turing = False
    kernel_class = "passes.slots.SortKernel"


@dataclass(frozen=True)
class SpreadSpec:
    slots_per_token: int
    turing = False
    kernel_class = "passes.slots.SpreadKernel"


@dataclass(frozen=True)
class CollectSpec:
    slots_per_token: int
    dtype: DType
    turing = False
    kernel_class = "passes.slots.CollectKernel"


class SortArguments(NamedTuple):
    """The arrays are those of `experts.Sorting`. All but `ends` have an int64 for each slot."""

    chosen: Address
    experts: Address
    order: Address
    ends: Address
    tokens: Address
    rows: Address
    slots: int  # of all tokens
    slots_per_token: Divisor
    slots_per_warp: int
    blocks: int  # one for each expert


class MoveArguments(NamedTuple):
    """Both matrices are contiguous, and their rows are whole vectors of 16 bytes."""

    by_token: Address
    by_row: Address
    rows: Address
    vectors_per_row: Divisor
    vectors: int  # in `by_token`
    blocks: int
