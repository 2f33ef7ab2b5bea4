"""A warp's side: slices of a stage into registers, and mma.sync on them.

Every mma.sync lays out its operands alike. They are made of cells of 8 rows by 4 words along K, and
lane `4 * row + word` holds one word of each. A word is one fp64, or 32 bits of any other type.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import NamedTuple

from cutlass import Float32, Int32, cute
from cutlass.cute.nvgpu import CopyUniversalOp, warp

from ...configs.atom import Atom
from ...core.dtypes import BF16, E4M3, E5M2, FP16, FP32, FP64, INT8, INT32, UINT8, DType
from .loads import in_stage

PTX_INPUTS = {
    FP16: "f16",
    BF16: "bf16",
    E4M3: "e4m3",
    E5M2: "e5m2",
    INT8: "s8",
    UINT8: "u8",
    FP32: "tf32",
    FP64: "f64",
}
PTX_SUMS = {FP32: "f32", INT32: "s32", FP64: "f64"}
# Which halves of A and of B meet. The small products go first, while the sum can still hold them.
HALVES_PRODUCTS = ((1, 0), (0, 1), (0, 0))


class Fragments(NamedTuple):
    """One warp's rows of one operand. Of the two buffers, one loads while the other multiplies."""

    ptx_type: str
    copy: cute.TiledCopy
    source: cute.Tensor  # (CPY, slice), in the first stage
    buffers: tuple[cute.Tensor, ...]  # (CPY)
    words: tuple[cute.Tensor, ...]  # the same registers, as (cells down, cells along K)


def make_fragments(
    atom: Atom, dtype: DType, tile: cute.Tensor, rows: int, thread: Int32, k_major: bool, is_a: bool
) -> Fragments:
    """Each warp takes `rows` rows of `tile`. `thread` counts only the warps along that side."""
    element, height = tile.element_type, cute.size(tile, [0])
    per_word = max(1, 4 // atom.size)
    cells = atom.slice_depth // (4 * per_word)
    # An instruction wants neighbouring registers: 2 x 2 cells, A's down first and B's along K.
    deep, order, cell = min(cells, 2), 1 if is_a else -1, 4 * per_word * height
    threads_and_values = cute.make_layout(
        ((4, 8, height // rows), (per_word, *(2, deep)[::order], rows // 16, cells // deep)),
        stride=((per_word * height, 1, rows), (height, *(8, cell)[::order], 16, deep * cell)),
    )
    if atom.uses_ldmatrix(k_major):
        load = cute.make_copy_atom(warp.LdMatrix8x8x16bOp(not k_major, 4), element)
    else:
        load = cute.make_copy_atom(CopyUniversalOp(), element, num_bits_per_copy=element.width)
    # One partition picks the warp and the lane: local_tile would misplace an offset in a swizzle.
    copy = cute.make_tiled_copy(load, threads_and_values, (height, atom.slice_depth))
    source = copy.get_slice(thread).partition_S(tile)[None, 0, None]

    by_cell = cute.make_ordered_layout(
        ((2, rows // 16), (deep, cells // deep)), ((0, 2), (1, 3)) if is_a else ((1, 2), (0, 3))
    )
    words = tuple(cute.make_rmem_tensor(by_cell, element if per_word == 1 else Int32) for _ in "01")
    as_copied = cute.make_layout(source[None, 0].shape)
    buffers = (
        cute.make_tensor(cute.recast_ptr(each.iterator, dtype=element), as_copied) for each in words
    )
    return Fragments(PTX_INPUTS[dtype], copy, source, tuple(buffers), words)


def load_slice(operands: tuple[Fragments, Fragments], stage: Int32, index: int) -> None:
    for each in operands:
        source = in_stage(each.source[None, index], stage)
        cute.copy(each.copy, source, each.buffers[index % 2])


@contextmanager
def partial_sums(atom: Atom, acc: cute.Tensor) -> Iterator[cute.Tensor]:
    """Where the tensor cores add: `acc`, or fresh sums that are then rounded properly into it."""
    if not atom.promotes:
        yield acc
        return
    fresh = cute.make_fragment_like(acc)
    fresh.fill(0)
    yield fresh
    acc.store(acc.load() + fresh.load())


def multiply_slice(
    atom: Atom, operands: tuple[Fragments, Fragments], index: int, acc: cute.Tensor
) -> None:
    """`acc` is (2, cells down, cells across): a lane holds two neighbours of each 8 x 8 cell."""
    a, b = (_as_multiplied(each.words[index % 2]) for each in operands)
    types = (PTX_SUMS[atom.dtype.sum_type], *(each.ptx_type for each in operands))
    name = "mma.sync.aligned.m{}n{}k{}.row.col.{}.{}.{}.{}".format(*atom.shape, *types, types[0])
    cells = cute.size(a, [1])
    tall, deep = atom.shape[0] // 8, cells * atom.shape[2] // atom.slice_depth
    depths = HALVES_PRODUCTS if atom.is_halved else [(k, k) for k in range(cells // deep)]
    tops, columns = range(0, cute.size(a, [0]), tall), range(cute.size(b, [0]))
    # Back and forth, so that each instruction shares an operand with the one before it.
    path = [(top, column) for i, top in enumerate(tops) for column in columns[:: (-1) ** i]]
    for (a_k, b_k), (top, column) in product(depths, path):
        rows = range(top, top + tall)
        places = [(i, row, column) for row in rows for i in (0, 1)]
        sums = mma_sync(
            name,
            [a[row, a_k * deep + k] for k in range(deep) for row in rows],
            [b[column, b_k * deep + k] for k in range(deep)],
            [acc[place] for place in places],
        )
        for place, value in zip(places, sums, strict=True):
            acc[place] = value


def _as_multiplied(words: cute.Tensor) -> cute.Tensor:
    """The tensor core would cut fp32 short to make tf32, so round it to nearest first."""
    if words.element_type is not Float32:
        return words
    rounded = cute.make_rmem_tensor(words.layout, Int32)
    for i in range(cute.size(words)):
        rounded[i] = Int32(cute.arch.cvt_f32_tf32(words[i]))
    return rounded


def mma_sync(name: str, a: list, b: list, c: list) -> tuple:
    """Written as PTX, because the DSL's atoms lack int8, mixed fp8 and fp64."""
    outputs = [f"{{$w{i}}}" for i in range(len(c))]
    inputs = (f"{{$r{i}}}" for i in range(len(a + b + c)))
    groups = [outputs, *([next(inputs) for _ in group] for group in (a, b, c))]
    operands = ", ".join("{ " + ", ".join(group) + " }" for group in groups)
    return cute.arch.inline_ptx(
        f"{name} {operands};", write_only_types=list(map(type, c)), read_only_args=a + b + c
    )
