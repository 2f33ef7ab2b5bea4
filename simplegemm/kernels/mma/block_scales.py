"""Scales for blocks of 128 of K. Each lane loads its own while the tensor cores make a sum."""

from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, cute

from ...configs.atom import Atom
from ...core.block_scales import BLOCK
from ..common import divide, element, vector_at
from ..interface import GemmSpec
from ..records import BlockScales
from .fragments import Fragments, load_slice, multiply_slice


class Scales(NamedTuple):
    """Those of one warp's rectangle, which is no wider than a block."""

    of_a: tuple[BlockScales, ...]  # none, or one
    of_b: tuple[BlockScales, ...]  # none, or B's and any gate's
    corner: tuple[Int32, Int32]
    batch: tuple[Int32, Int32]
    gate_run: int


def make_scales(spec: GemmSpec, sources: tuple, corner: tuple, batch: tuple) -> Scales:
    count = spec.block_scaled[0]
    return Scales(sources[:count], sources[count:], corner, batch, spec.gate_run)


def multiply_stage(
    atom: Atom,
    fragments: tuple[Fragments, Fragments],
    scales: Scales,
    acc: cute.Tensor,
    stage: Int32,
    step: Int32,
    slices: int,
    start_copies: Callable[[int, int], None],
) -> None:
    """No slice waits for the next turn, as it does without scales: it would meet the wrong ones."""
    run = min(slices, BLOCK // atom.slice_depth)
    blocks, first_k = range(slices // run), step * slices * atom.slice_depth
    factors = [_factors(scales, divide(first_k, BLOCK)[0] + block, acc) for block in blocks]
    for block in blocks:
        short = cute.make_fragment_like(acc)
        short.fill(0)
        for index in range(block * run, (block + 1) * run):
            load_slice(fragments, stage, index)
            start_copies(index, slices)
            multiply_slice(atom, fragments, index, short)
        acc.store(cute.math.fma(short.load(), factors[block].load(), acc.load()))


def _factors(scales: Scales, block: Int32, acc: cute.Tensor) -> cute.Tensor:
    """Places past an edge read the edge."""

    def read(source: BlockScales, row: Int32, height: int) -> Float32:
        row = divide(cutlass.min(row, source.rows - 1), height)[0]
        at = element(Float32, source.view, row, cutlass.min(block, source.last_block), scales.batch)
        return Float32(vector_at(at, 1)[0])

    (top, left), (row, pair) = scales.corner, divide(cute.arch.lane_idx(), 4)
    down, across = (range(cute.size(acc, [axis])) for axis in (1, 2))
    of_rows = [read(*scales.of_a, top + row + 8 * i, 1) if scales.of_a else 1.0 for i in down]
    of_b = [read(each, left, BLOCK) for each in scales.of_b] or [Float32(1)]
    factors = cute.make_fragment_like(acc)
    for i, j in product(down, across):
        is_gate = (8 * j + 2 * pair) & scales.gate_run != 0
        own = Float32(cutlass.select_(is_gate, of_b[1], of_b[0])) if of_b[1:] else of_b[0]
        factors[0, i, j] = factors[1, i, j] = own * of_rows[i]
    return factors
