"""What the passes of `fp8` are compiled for, and what a launch passes to them."""

from dataclasses import dataclass
from typing import NamedTuple

from ...core.dtypes import DType
from ..records import Divisor, Shape, View

THREADS = 128
WIDTH = 8  # columns for each thread
ROWS_PER_THREAD = 4  # when quantizing, which keeps enough loads in flight


@dataclass(frozen=True)
class QuantizeSpec:
    dtype: DType
    turing = False
    kernel_class = "passes.fp8.QuantizeKernel"


@dataclass(frozen=True)
class WidenSpec:
    dtype: DType
    turing: bool = False
    kernel_class = "passes.fp8.WidenKernel"


class QuantizeArguments(NamedTuple):
    source: View
    codes: View
    scales: View
    rows: int
    columns: int
    is_aligned: int  # the source
    across: Divisor  # blocks of K
    blocks: int


class WidenArguments(NamedTuple):
    shape: Shape
    source: View
    destination: View
    across: Divisor  # blocks
    blocks: int
