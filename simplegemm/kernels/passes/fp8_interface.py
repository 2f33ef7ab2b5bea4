"""What the pass of `fp8` is compiled for, and what a launch passes to it."""

from dataclasses import dataclass
from typing import NamedTuple

from ...core.dtypes import DType
from ..records import Divisor, View

THREADS = 128
WIDTH = 8  # columns for each thread
ROWS_PER_THREAD = 4  # when quantizing, which keeps enough loads in flight


@dataclass(frozen=True)
class QuantizeSpec:
    dtype: DType
    turing = False
    kernel_class = "passes.fp8.QuantizeKernel"


class QuantizeArguments(NamedTuple):
    source: View
    codes: View
    scales: View
    rows: int
    columns: int
    is_aligned: int  # the source
    across: Divisor  # blocks of K
    blocks: int
