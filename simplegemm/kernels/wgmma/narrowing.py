"""A tile that a group does not fill loads and multiplies only the parts that have rows.

A group's rows are shared evenly among its tiles, so that none is left with a sliver, and those
that read the same weights keep pace.
"""

from typing import NamedTuple

import cutlass
from cutlass import Int32, cute

from ..common import ceil_div, divide
from ..interface import GemmSpec
from .instructions import make_mma


class Parts(NamedTuple):
    """Of the tile as wgmma sees it."""

    side: int  # 0 if groups cut its rows, and 1 if its columns
    size: int
    count: int


def parts_of(spec: GemmSpec) -> Parts | None:
    if spec.grouped_axis not in ("m", "n"):
        return None
    side, size = "mn".index(spec.grouped_axis), spec.config.part_size(spec.a, spec.precision)
    return Parts(side, size, spec.config.blk[0] // size) if size else None


def even_share(parts: Parts, rows: Int32, blocks: Int32) -> Int32:
    """For each tile of a group, in whole parts. So many `blocks` take their tiles together."""
    needed, together = ceil_div(rows, parts.size), parts.count * blocks
    tiles = cutlass.max(divide(needed + together - 1, together)[0], 1) * blocks
    return divide(needed + tiles - 1, tiles)[0] * parts.size


def narrowed(
    spec: GemmSpec, mma: cute.TiledMma, sums: cute.Tensor, a: cute.Tensor, count: int
) -> tuple[cute.TiledMma, cute.Tensor | None, cute.Tensor]:
    """The instruction, the sums and A's descriptors for a warpgroup's first `count` parts."""
    side, size, _ = parts_of(spec)
    (values, blocks, _), (_, _, *rest) = sums.shape, a.shape
    if count == 0:
        return mma, None, a
    if side == 0:
        blocks, a = count, _first(a, (a.shape[0], count, *rest))
    else:
        mma = make_mma((spec.a, spec.b), count * size, spec.k_major)
        values = (2, 2, count * size // 8)
    return mma, _first(sums, (values, blocks, 1)), a


def _first(tensor: cute.Tensor, shape: tuple) -> cute.Tensor:
    return cute.make_tensor(tensor.iterator, cute.make_layout(shape, stride=tensor.stride))
