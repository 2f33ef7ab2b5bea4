"""What a kernel is compiled for (its spec), and what each launch passes to it (its arguments)."""

from dataclasses import dataclass
from typing import NamedTuple, NewType

from ..configs import Config
from ..core.dtypes import DType

Wide = NewType("Wide", int)  # passed as 64 bits; a plain int is passed as 32

# L2 eviction policies, as the `createpolicy` instruction encodes them.
EVICT_NORMAL = Wide(0x1000000000000000)
EVICT_FIRST = Wide(0x12F0000000000000)

STREAM_K_FLAG_BYTES = 2**15
COPY_THREADS = 256
COPY_ROWS_PER_THREAD = 4
SPLIT_GROUP = 16  # fp16x3: so many high halves, then their residuals, and so on along K
SPLIT_VECTOR = 4
FINISH_THREADS = 128
FINISH_MAX_BLOCKS = 2**16
FINISH_COLUMNS = 4  # that one thread finishes at a time


class Strides(NamedTuple):
    row: Wide
    column: Wide
    batch0: Wide
    batch1: Wide


class Shape(NamedTuple):
    rows: int
    columns: int
    batch0: int
    batch1: int


class Divisor(NamedTuple):
    """Division by a multiplication: a real one would delay every kernel's first load."""

    value: int
    multiplier: int
    shift: int

    @classmethod
    def of(cls, value: int) -> "Divisor":
        shift = (value - 1).bit_length()
        multiplier = 2 ** (32 + shift) // value + 1 - 2**33  # the low 32 bits, read as signed
        return cls(value, multiplier if multiplier >= -(2**31) else multiplier + 2**32, shift)


class Schedule(NamedTuple):
    """How tiles are dealt to workers. A worker is a block, or a multicast cluster."""

    workers: Divisor
    tiles_m: int
    tiles_n: int
    tiles_per_matrix: Divisor
    band: Divisor  # rows of tiles that are walked together, to share their loads in L2
    last_band: Divisor
    tiles_per_band: Divisor
    batch0: Divisor
    steps: Divisor  # K tiles in the whole of K
    splits: Divisor
    steps_per_split: int
    whole_items: int  # (tile, split) pairs that are dealt round the workers
    shared_steps: int  # stream-K: the steps of the remaining tiles, laid end to end
    share: Divisor  # ... and how many of those each worker takes
    first_tile: int = 0  # earlier launches take the tiles before this one


class Scale(NamedTuple):
    """Where the factor for each row of A, or of B, lies."""

    is_given: int
    row: Wide
    batch0: Wide
    batch1: Wide


class EpilogueArguments(NamedTuple):
    c: Strides
    c_is_aligned: int
    is_plain: int  # C is aligned, and alpha is the only term
    reads_c: int
    bias_type: int  # 0 for none, or 1 + an index into dtypes.BIASES
    bias_row_stride: Wide
    bias_column_stride: Wide
    activation: int  # 0 for none, or 1 + an index into problem.ACTIVATIONS
    scale_a: Scale
    scale_b: Scale


class GemmArguments(NamedTuple):
    shape: Shape  # of C
    k: int
    a: Strides
    b: Strides
    aligned_c: Strides  # C itself, or an aligned copy of it to read the old values from
    schedule: Schedule
    epilogue: EpilogueArguments
    a_policy: Wide
    b_policy: Wide
    c_policy: Wide

    @property
    def blocks(self) -> int:
        """Of a kernel that is not persistent."""
        return self.schedule.whole_items


class Copy(NamedTuple):
    shape: Shape
    source: Strides
    destination: Strides
    is_aligned: int  # the source
    lanes_log2: int  # threads side by side along a row
    across: Divisor  # blocks
    down: Divisor
    blocks: int


class RepackArguments(NamedTuple):
    first: Copy
    second: Copy  # of no blocks, if one matrix is all

    @property
    def blocks(self) -> int:
        return self.first.blocks + self.second.blocks


class SplitArguments(NamedTuple):
    shape: Shape  # rows x K
    source: Strides
    halves: Strides
    given_scales: Strides
    scales: Strides
    is_aligned: int  # the source
    has_given_scales: int
    lanes_log2: int  # threads side by side along the contiguous dimension
    down: Divisor  # blocks for one matrix
    blocks: int


class BlockSigns(NamedTuple):
    upper: int
    lower: int
    corner: int


class ExpandArguments(NamedTuple):
    copy: Copy
    second_row: Wide  # of each block, from its first; 0 for none
    signs: BlockSigns

    @property
    def blocks(self) -> int:
        return self.copy.blocks


class TermSigns(NamedTuple):
    """Of the imaginary parts: -1 for a conjugated matrix, and 0 for a term that is left out."""

    product: int
    old_c: int
    bias: int
    c: int


class CombineArguments(NamedTuple):
    copy: Copy  # from the product to C. It is aligned if C's pairs are.
    bias: Strides
    signs: TermSigns

    @property
    def blocks(self) -> int:
        return self.copy.blocks


class FinishArguments(NamedTuple):
    shape: Shape
    partials: Strides  # batch1 steps from one split to the next
    splits: int
    epilogue: EpilogueArguments
    runs: Wide  # of FINISH_COLUMNS neighbours, in all of C
    blocks: int


@dataclass(frozen=True)
class Terms:
    """The epilogue of a kernel that works on whole tiles in registers, and so cannot branch."""

    reads_c: bool = False
    bias: str | None = None  # one for each "column", or each "row" when C is column-major
    activation: str | None = None
    scale_b: str | None = None  # with either scale: one for each "column", or one for "all"
    unaligned_c: bool = False


@dataclass(frozen=True)
class GemmSpec:
    """Launched with the addresses of A, B, the aligned C, the workspace, and the epilogue's four:
    C, the bias and the two scales.
    """

    config: Config
    a: DType
    b: DType
    c: DType
    layout: str
    terms: Terms | None  # None: the kernel reads them from its arguments
    precision: str | None = None

    @property
    def kernel_class(self) -> str:
        return self.config.kernel_class

    @property
    def turing(self) -> bool:
        return self.config.turing


@dataclass(frozen=True)
class RepackSpec:
    """Launched with the addresses of the source and the destination of each copy."""

    element_size: int
    turing: bool = False
    transposes: bool = False
    kernel_class = "passes.repack.RepackKernel"

    @property
    def rows_per_thread(self) -> int:
        return 16 // self.element_size if self.transposes else COPY_ROWS_PER_THREAD


@dataclass(frozen=True)
class SplitSpec:
    """Launched with the addresses of an operand, its halves, the caller's scales and the new."""

    k_major: bool
    turing: bool = False
    kernel_class = "passes.halves.SplitKernel"

    @property
    def threads(self) -> int:
        return 256 if self.k_major else 1024


@dataclass(frozen=True)
class ExpandSpec:
    """Launched with the addresses of a complex operand and of its real form."""

    real: DType
    turing: bool = False
    kernel_class = "passes.complex.ExpandKernel"


@dataclass(frozen=True)
class CombineSpec:
    """Launched with the addresses of the product, C and the bias, and two imaginary parts."""

    real: DType
    turing: bool = False
    kernel_class = "passes.complex.CombineKernel"


@dataclass(frozen=True)
class FinishSpec:
    """Launched with the addresses of the partial sums, C, the bias and the two scales."""

    sums: DType
    c: DType
    turing: bool = False
    kernel_class = "passes.finish.FinishKernel"


Spec = GemmSpec | RepackSpec | SplitSpec | ExpandSpec | CombineSpec | FinishSpec
