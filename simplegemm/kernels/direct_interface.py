"""What the direct kernel is compiled for, and what a launch passes to it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, NamedTuple

from ..configs.direct import MMA_LOAD, Direct
from ..core.dtypes import DType
from ..core.epilogue import Fusion
from ..core.operand import VECTOR_BYTES
from .interface import epilogue_lengths
from .records import ComplexTerm, Divisor, EpilogueArguments, Shape, View, Wide

ANY_STRIDES = "any"  # the layout that loads single elements
PARTIAL_SUMS = "sums"  # the layout of the second launch, which adds the splits' sums
SINGLE_LOADS_IN_FLIGHT = 36
STEP_BITS = 16
REGISTERS_PER_SM = 2**16
OTHER_REGISTERS = 24  # counters, offsets and the like


def run_of(dtype: DType) -> int:
    """The numbers in a vector of the staged kernel's shared memory."""
    return VECTOR_BYTES // max(dtype.size, 4)


class Side(NamedTuple):
    """A thread's rows of A, or of B. They come in runs of neighbours."""

    rows: int
    run: int
    load: tuple[int, int]  # the rows and terms that one load brings
    is_aligned: bool = True  # if not, even the parts of a complex number load apart


@dataclass(frozen=True)
class DirectSpec:
    config: Direct
    a: DType
    b: DType
    c: DType
    layout: str  # as a problem's, if both operands can be loaded in vectors
    fusion: Fusion | None = None

    @property
    def lengths(self) -> dict[str, int]:
        """Of the tuples in `Product` and `records.EpilogueArguments`."""
        return {"staging": int(self.config.is_staged)} | epilogue_lengths(self.fusion)

    @property
    def kernel_class(self) -> str:
        return "direct.sums.SumKernel" if self.layout == PARTIAL_SUMS else self.config.kernel_class

    @property
    def staged_size(self) -> int:
        """Of a number in shared memory, and of a sum."""
        return max(self.a.size, 4)

    @property
    def turing(self) -> bool:
        return self.config.turing

    @property
    def threads(self) -> int:
        return self.config.threads(self.a)

    @cached_property
    def sides(self) -> tuple[Side, Side]:
        m, n, k = self.config.blk
        if self.layout in (ANY_STRIDES, PARTIAL_SUMS):
            return Side(m, 1, (1, 1), False), Side(n, 1, (1, 1), False)
        if self.config.uses_mma:
            return Side(m, 1, MMA_LOAD), Side(n, n, MMA_LOAD)
        rows, columns, terms = (min(size, VECTOR_BYTES // self.a.size) for size in (m, n, k))
        a = Side(m, 1, (1, terms)) if self.layout[0] == "k" else Side(m, rows, (rows, 1))
        return a, Side(n, columns, (1, terms) if self.layout[1] == "k" else (columns, 1))

    @cached_property
    def chunk(self) -> int:
        """Neighbouring terms, which go to one lane. The next chunk goes to the next lane."""
        return self.config.blk[2] if self.config.uses_mma else max(x.load[1] for x in self.sides)

    @property
    def chunks_in_flight(self) -> int:
        m, n, k = self.config.blk
        if self.layout != ANY_STRIDES:
            return k // self.chunk
        return max(1, min(k, 16, SINGLE_LOADS_IN_FLIGHT // ((m + n) * max(self.a.size // 4, 1))))

    @property
    def blocks_per_sm(self) -> int:
        """As many as leave each thread registers for its sums, its addresses and its loads."""
        (m, n, _), size = self.config.blk, self.a.size
        if self.config.is_staged:
            sums = self.config.sum_registers(self.a)
            # Doubles, and numbers that wait to be widened, take more besides the sums.
            counts = (5, 4, 3) if size < 4 or self.a.sum_type.size == 8 else (7, 5, 4)
            return counts[(sums > 16) + (sums > 32)]
        if self.layout == PARTIAL_SUMS:
            return 2
        # The assembler widens early, and issues every load of a step before its first product.
        held = size if m == 1 and self.layout != ANY_STRIDES else max(size, 4)
        loads = (m + n) * self.chunks_in_flight * self.chunk * held // 4
        loads = m + n if self.config.uses_mma else loads
        addresses = sum(2 * side.rows // side.load[0] for side in self.sides)
        registers = self.config.sum_registers(self.a) + loads + addresses
        return max(1, REGISTERS_PER_SM // (self.threads * max(registers + OTHER_REGISTERS, 64)))


class Axis(NamedTuple):
    """Patches along M or N come in groups, whose members take turns with the runs of rows."""

    members: Divisor
    groups: Divisor


class Loop(NamedTuple):
    """One axis of a tile. Steps count bytes."""

    threads: Divisor  # side by side
    step: Wide
    shared_step: int
    hop: Wide  # from one of a thread's elements to its next
    shared_hop: int


class Walk(NamedTuple):
    """How a block moves a tile between global and shared memory."""

    matrices: Loop
    fast: Loop  # the axis with the shorter stride in global memory
    slow: Loop
    rows_are_fast: int
    run_shift: int  # the fast axis counts runs of 2**run_shift elements


class Staging(NamedTuple):
    """The staged kernel's shared memory, in bytes."""

    matrices: Divisor  # in a block
    depth: int  # terms in a stage
    pitch: int  # from one term's line to the next
    b_offset: int  # in a line
    stage_bytes: int
    sums_pitch: int  # from one row of sums to the next
    lane_bytes: int  # ... and from one lane's
    shared_bytes: int
    leaps: Annotated[tuple[Wide, ...], 2]  # in A and in B, from one step of a split to its next
    a: Walk
    b: Walk
    c: Walk


class ReadAhead(NamedTuple):
    """Each block asks L2 for a later block's share of an operand. All but `step` count bytes."""

    step: Wide = Wide(0)  # from one block's share to the next, in 2**-STEP_BITS bytes
    lead: Wide = Wide(0)
    end: Wide = Wide(0)  # 0 for none
    share: int = 0


class Product(NamedTuple):
    shape: Shape  # of C
    k: int
    a: View
    b: View
    down: Axis
    across: Axis
    batch0: Divisor  # in the staged kernel, of blocks
    splits: Divisor
    policies: Annotated[tuple[Wide, ...], 2]  # of eviction from L2, for A and for B
    lets_next_start: int  # the next launch, before this one's blocks have ended
    lanes: int
    is_plain: int  # alpha is the only term, and C takes whole runs
    # Some bits of a thread's index are its lane along K, and the others its patch in the block.
    lane_shift: int = 0
    patches: int = 0
    patch_shift: int = 0
    ahead: Annotated[tuple[ReadAhead, ...], 2] = (ReadAhead(), ReadAhead())
    staging: Annotated[tuple[Staging, ...], "staging"] = ()  # has its own way


class DirectArguments(NamedTuple):
    product: Product
    epilogue: EpilogueArguments
    blocks: int


class ComplexEpilogue(NamedTuple):
    c: View
    terms: Annotated[tuple[ComplexTerm, ...], 3]  # the product, the old C and the bias
    sign: int  # of C's imaginary parts


class ComplexArguments(NamedTuple):
    """Strides count real numbers. A sign is -1 for the imaginary parts of a conjugated matrix."""

    product: Product
    epilogue: ComplexEpilogue
    a_sign: int  # times B's, which the product's term then undoes
    blocks: int
