"""What a launch passes to its kernel: a record of named numbers, made once for each plan.

The plan packs it into 64-bit words. Each call then brings only its addresses, alpha and beta, and
the kernel receives the same record with those filled in.
"""

from collections.abc import Callable, Iterator
from typing import Annotated, Any, NamedTuple, NewType, get_args, get_origin, get_type_hints

from ..core.epilogue import Scalar
from ..core.operand import Operand
from ..core.roles import BUFFERS, VECTORS

Wide = NewType("Wide", int)  # arrives as 64 bits; a plain int arrives as 32
Address = NewType("Address", int)  # an offset above BUFFER_BITS that name the buffer
Imaginary = NewType("Imaginary", Scalar)  # a plain Scalar arrives as its real part
BUFFER_BITS = 4


def address(buffer: str, offset: int) -> Address:
    return Address(offset << BUFFER_BITS | BUFFERS.index(buffer))


def flatten(record: Any) -> Iterator[int]:
    for field in record:
        yield from flatten(field) if isinstance(field, tuple) else (field,)


def build(kind: Any, make_number: Callable[[Any], Any]) -> Any:
    """A record of this type. `make_number` gets each number's annotation, in `flatten`'s order."""
    if get_origin(kind) is Annotated:
        several, length = get_args(kind)
        return tuple(build(get_args(several)[0], make_number) for _ in range(length))
    if hasattr(kind, "_fields"):
        fields = get_type_hints(kind, include_extras=True).values()
        return kind(*(build(field, make_number) for field in fields))
    return make_number(kind)


class Strides(NamedTuple):
    row: Wide
    column: Wide
    batch0: Wide
    batch1: Wide


class View(NamedTuple):
    address: Address
    strides: Strides

    @classmethod
    def of(cls, operand: Operand) -> "View":
        strides: Any = (*operand.strides, *operand.batch_strides, 0, 0)[:4]
        return cls(address(operand.buffer, operand.offset), Strides(*strides))


class Shape(NamedTuple):
    rows: int
    columns: int
    batch0: int
    batch1: int

    @classmethod
    def of(cls, operand: Operand, batch: tuple[int, ...]) -> "Shape":
        return cls(*(*operand.shape, *batch, 1, 1)[:4])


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
    swizzle: Divisor  # rows of tiles that are walked as a group, to share their loads in L2
    last_swizzle: Divisor
    tiles_per_group: Divisor
    batch0: Divisor
    steps: Divisor  # K tiles in the whole of K
    splits: Divisor
    steps_per_split: int
    whole_items: int  # (tile, split) pairs that are dealt round the workers
    shared_steps: int  # stream-K: the steps of the remaining tiles, laid end to end
    share: Divisor  # ... and how many of those each worker takes
    first_tile: int = 0  # earlier launches take the tiles before this one


class Vector(NamedTuple):
    """A scale or an epilogue input, seen as M x N."""

    view: View
    dtype: int  # 0 if absent, or 1 + an index into dtypes.BIASES


class EpilogueArguments(NamedTuple):
    shape: Shape
    c: View
    alpha: Scalar
    beta: Scalar
    c_is_aligned: int
    is_plain: int  # C is aligned, and alpha is the only term
    reads_c: int
    activation: int  # 0 for none, or 1 + an index into epilogue.ACTIVATIONS
    vectors: Annotated[tuple[Vector, ...], len(VECTORS)]


class GemmArguments(NamedTuple):
    k: int
    a: View
    b: View
    aligned_c: View  # C itself, or an aligned copy of it to read the old values from
    workspace: Address
    schedule: Schedule
    epilogue: EpilogueArguments
    a_policy: Wide
    b_policy: Wide
    c_policy: Wide
    blocks: int

    @property
    def operand_shapes(self) -> list[Shape]:
        shape = self.epilogue.shape
        return [Shape(rows, self.k, shape.batch0, shape.batch1) for rows in shape[:2]]


class FinishArguments(NamedTuple):
    partials: View  # batch1 steps from one split to the next
    splits: int
    epilogue: EpilogueArguments
    runs: Wide  # of FINISH_COLUMNS neighbours, in all of C
    blocks: int


class Copy(NamedTuple):
    shape: Shape
    source: View
    destination: View
    is_aligned: int  # the source
    lanes_log2: int  # threads side by side along a row
    across: Divisor  # blocks
    down: Divisor
    blocks: int


class RepackArguments(NamedTuple):
    first: Copy
    second: Copy  # of no blocks, if one matrix is all
    blocks: int


class HalvesArguments(NamedTuple):
    shape: Shape  # rows x K
    source: View
    halves: View
    given_scales: View
    scales: View
    is_aligned: int  # the source
    has_given_scales: int
    lanes_log2: int  # threads side by side along the contiguous dimension
    down: Divisor  # blocks for one matrix
    blocks: int


class ExpandArguments(NamedTuple):
    copy: Copy
    second_row: Wide  # of each block, from its first; 0 for none
    signs: Annotated[tuple[int, ...], 3]  # as in `complex.BlockSigns`
    blocks: int


class ComplexTerm(NamedTuple):
    view: View
    sign: int  # of its imaginary parts: -1 if conjugated, and 0 if the term is left out
    factor: Scalar
    imaginary_factor: Imaginary


class CombineArguments(NamedTuple):
    copy: Copy  # to C. It is aligned if C's pairs are.
    terms: Annotated[tuple[ComplexTerm, ...], 3]  # the product, the old C and the bias
    sign: int  # of C's imaginary parts
    blocks: int
