"""What a launch passes to its kernel: a record of named numbers, made once for each plan.

The plan packs it into 64-bit words. Each call then brings only its addresses, alpha and beta, and
the kernel receives the same record with those filled in. A tuple whose length is a word has as many
items as the kernel's spec says in its `lengths`, and by default none.
"""

from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from typing import Annotated, Any, NamedTuple, NewType, get_args, get_origin, get_type_hints

from ..core.epilogue import Scalar
from ..core.operand import Operand
from ..core.roles import BUFFERS

Wide = NewType("Wide", int)  # arrives as 64 bits; a plain int arrives as 32
Address = NewType("Address", int)  # an offset above BUFFER_BITS that name the buffer
Imaginary = NewType("Imaginary", Scalar)  # a plain Scalar arrives as its real part
Number = NewType("Number", int)  # the place of one of the epilogue's numbers, after the addresses
BROUGHT = (Address, Number, Imaginary)  # each of these is one more argument of a launch
BUFFER_BITS = 6
PREFETCH_BYTES = 64  # what one prefetch instruction brings
# L2 eviction policies, as the `createpolicy` instruction encodes them.
EVICT_NORMAL, EVICT_FIRST = Wide(0x1000000000000000), Wide(0x12F0000000000000)


def address(buffer: str, offset: int) -> Address:
    return Address(offset << BUFFER_BITS | BUFFERS.index(buffer))


def flatten(record: tuple, numbers: list[int]) -> list[int]:
    for field in record:
        if isinstance(field, tuple):
            flatten(field, numbers)
        else:
            numbers.append(field)
    return numbers


def build(
    kind: Any,
    make_number: Callable[[Any], Any],
    follows_pointers: bool = False,
    lengths: Mapping[str, int] | None = None,
) -> Any:
    """A record of this type. `make_number` gets each number's annotation, in `flatten`'s order."""

    def part(kind: Any) -> Any:
        if get_origin(kind) is Annotated:
            several, length = get_args(kind)
            count = (lengths or {}).get(length, 0) if isinstance(length, str) else length
            return tuple(part(get_args(several)[0]) for _ in range(count))
        if hasattr(kind, "_fields"):
            fields = get_type_hints(kind, include_extras=True).values()
            make = PointerStrides if follows_pointers and kind is Strides else kind
            return make(*map(part, fields))
        return make_number(kind)

    return part(kind)


def lengths_of(spec: Any) -> Mapping[str, int]:
    return getattr(spec, "lengths", {})


@cache
def kinds_of(record: type, spec: Any = None) -> list[Any]:
    """The annotation of each word."""
    kinds: list[Any] = []
    build(record, kinds.append, lengths=lengths_of(spec))
    return kinds


class Strides(NamedTuple):
    row: Wide
    column: Wide
    batch0: Wide
    batch1: Wide


class PointerStrides(Strides):
    """The strides of a kernel that can follow pointers. No true stride is negative, so a negative
    `batch1` says that `batch0` is the address of an array with one pointer for each matrix.
    """

    @classmethod
    def of(cls, strides: Strides, array: int, element_bytes: int) -> "PointerStrides":
        return cls(strides.row, strides.column, Wide(array), Wide(-element_bytes.bit_length()))

    @property
    def has_pointers(self) -> Any:
        return self.batch1 < 0

    @property
    def array(self) -> Any:
        return self.batch0

    @property
    def element_log2(self) -> Any:
        return -1 - self.batch1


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
    @lru_cache(maxsize=4096)
    def of(cls, value: int) -> "Divisor":
        shift = (value - 1).bit_length()
        multiplier = 2 ** (32 + shift) // value + 1 - 2**33  # the low 32 bits, read as signed
        return cls(value, multiplier if multiplier >= -(2**31) else multiplier + 2**32, shift)


class Schedule(NamedTuple):
    """How tiles become items of work. A worker is a block, or the blocks that share loads."""

    workers: int
    tiles_m: int
    tiles_n: int
    tiles_per_matrix: Divisor
    swizzle: Divisor  # rows of tiles that are walked as a group, to share their loads in L2
    last_swizzle: Divisor
    tiles_per_group: Divisor
    batch0: Divisor
    steps: int  # K tiles in the whole of K
    splits: Divisor
    steps_per_split: int
    whole_items: int  # (tile, split) pairs
    items: int  # those, and the shares of stream-K
    pitch: Divisor  # stream-K lays the remaining tiles end to end, so many steps apart
    shared_steps: int
    share: Divisor  # ... and cuts them into shares of so many steps
    is_dynamic: int  # workers draw their items from a counter, for groups or if one is late
    keeps_pace: int  # if none is, they wait for each other after each item


class Cluster(NamedTuple):
    rows: Divisor  # of blocks that share loads
    columns: int
    sharers: Divisor
    row_mask: int  # a bit for each block of the first row
    splits: int  # of K, each with so many blocks
    chunks: Divisor  # of a tile, that each split stores


class Prefetch(NamedTuple):
    """The first loads of an operand, as contiguous runs that are cut into pieces."""

    count: int  # of pieces, in all
    pieces: Divisor  # of a run
    runs: Divisor  # for each split of K
    split_pitch: Wide  # in bytes, as is the next
    pitch: Wide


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
    vectors: Annotated[tuple[Vector, ...], "vectors"]
    gate_vectors: Annotated[tuple[Vector, ...], "gate_vectors"] = ()
    arrays: Annotated[tuple[View, ...], "arrays"] = ()
    numbers: Annotated[tuple[Number, ...], "numbers"] = ()
    outputs: Annotated[tuple[View, ...], "outputs"] = ()


class GroupEnds(NamedTuple):
    address: Address
    stride: Wide
    groups: int
    size: int  # of the axis that they cut


class BlockScales(NamedTuple):
    view: View
    rows: int  # of their operand
    last_block: int  # along K


class GemmArguments(NamedTuple):
    k: int
    a: View
    b: View
    aligned_c: View  # C itself, or an aligned copy of it to read the old values from
    workspace: Address
    schedule: Schedule
    cluster: Cluster
    epilogue: EpilogueArguments
    a_policy: Wide
    b_policy: Wide
    c_policy: Wide
    blocks: int
    gate: Annotated[tuple[View, ...], "gate"] = ()
    ends: Annotated[tuple[GroupEnds, ...], "ends"] = ()
    block_scales: Annotated[tuple[BlockScales, ...], "block_scales"] = ()  # A's, B's, the gate's
    prefetches: Annotated[tuple[Prefetch, ...], "prefetches"] = ()  # A's and B's
    gathered: Annotated[tuple[Address, ...], "gathered"] = ()  # the list of A's rows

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


class RowsArguments(NamedTuple):
    shape: Shape
    source: View
    destination: View
    permutation: Annotated[tuple[Address, ...], "permutation"]
    across: Divisor  # blocks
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
