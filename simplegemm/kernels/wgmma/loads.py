"""The producer's side: tiles of A and B into swizzled shared memory."""

import math
from functools import partial
from typing import NamedTuple

import cutlass
from cutlass import Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync, warpgroup

from .. import pointers
from ..common import ceil_div, matrix_of
from ..records import Strides, View
from .pipeline import Pipeline, wait_until_empty


class TmaOperand(NamedTuple):
    atom: cute.CopyAtom
    multicast_atom: cute.CopyAtom | None  # which is slower, even with only one receiver
    coordinates: cute.Tensor  # (rows, K, batch0, batch1), as TMA addresses them
    rows: Int32
    policy: Int64
    pointers: Strides | None


class TileLoad(NamedTuple):
    """A row of tiles, and the stages that they go to."""

    operand: TmaOperand
    source: cute.Tensor  # (TMA, step)
    destination: cute.Tensor  # (TMA, stage)


class Multicast(NamedTuple):
    """The blocks that need the same tiles of an operand. They take turns to load them for all."""

    mask: Int32  # a bit for each, by its rank in the cluster
    count: Int32


def swizzled_layout(
    dtype: type[cutlass.Numeric], shape: tuple[int, int, int], row_major: bool
) -> cute.ComposedLayout:
    """(rows, columns, stage), with the widest swizzle that divides the contiguous dimension."""
    run_bytes = math.gcd(shape[1 if row_major else 0] * dtype.width // 8, 128)
    name = ("K_" if row_major else "MN_") + (f"SW{run_bytes}" if run_bytes > 16 else "INTER")
    atom = warpgroup.make_smem_layout_atom(warpgroup.SmemLayoutAtomKind[name], dtype)
    return cute.tile_to_shape(atom, shape, order=(0, 1, 2) if row_major else (1, 0, 2))


def allocate_swizzled(
    smem: cutlass.memory.SmemAllocator, dtype: type[cutlass.Numeric], layout: cute.ComposedLayout
) -> cute.Tensor:
    return smem.allocate_tensor(dtype, layout.outer, byte_alignment=1024, swizzle=layout.inner)


def make_operand(
    matrices: cute.Tensor,
    view: View,
    layout: cute.ComposedLayout,
    policy: Int64,
    multicasts: bool = False,
) -> TmaOperand:
    tile = (cute.size(layout, [0]), cute.size(layout, [1]))
    make = partial(
        cpasync.make_tiled_tma_atom, gmem_tensor=matrices, smem_layout_=layout, cta_tiler=tile
    )
    atom, coordinates = make(cpasync.CopyBulkTensorTileG2SOp())
    multicast_atom = make(cpasync.CopyBulkTensorTileG2SMulticastOp()).atom if multicasts else None
    return TmaOperand(
        atom, multicast_atom, coordinates, matrices.shape[0], policy, pointers.kept(view.strides)
    )


def pull_back(start: Int32, length: int, size: Int32, unit: int) -> Int32:
    """Where the tile that owns the rows from `start` on begins.

    TMA fills rows past the edge with zeros at a quarter of its speed. So an edge tile moves back
    over its neighbour, in whole units, and drops those sums in the epilogue.
    """
    return cutlass.min(start, ceil_div(cutlass.max(size - length, 0), unit) * unit)


def partition_loads(
    operand: TmaOperand, stages: cute.Tensor, top: Int32, batch: tuple[Int32, Int32]
) -> TileLoad:
    tile = (cute.size(stages, [0]), cute.size(stages, [1]))
    matrix = cute.domain_offset((top, 0), matrix_of(operand.coordinates, operand.pointers, batch))
    tiles = cute.local_tile(matrix, tile, (0, None))  # (BLK, BLK_K, step)
    destination, source = cpasync.tma_partition(
        operand.atom, 0, cute.make_layout(1), *(cute.group_modes(x, 0, 2) for x in (stages, tiles))
    )
    return TileLoad(operand, source, destination)


@cute.jit
def prefetch(loads: tuple[TileLoad, TileLoad], first_k: Int32, count: Int32) -> None:
    """Into L2, which stays coherent, so this need not wait for the kernel before."""
    for i in cutlass.range(count, unroll=1):
        for load in loads:
            cute.prefetch(load.operand.atom, load.source[None, first_k + i])


@cute.jit
def load_steps(
    pipeline: Pipeline,
    loads: tuple[TileLoad, TileLoad],
    step: Int32,
    first_k: Int32,
    count: Int32,
    multicasts: tuple[Multicast, Multicast] | None = None,
    turns: tuple[Int32, Int32] | None = None,
) -> None:
    """`turns` are the steps until this block's turn to load each operand."""
    bits = sum(cute.size(x.destination, [0]) * x.destination.element_type.width for x in loads)
    for i in cutlass.range(count, unroll=1):
        stage = wait_until_empty(pipeline, step + i)
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(pipeline.full.iterator + stage, bits // 8)
        if cutlass.const_expr(multicasts is None):
            for load in loads:
                _copy(pipeline, load, first_k + i, stage)
        else:
            turns = (
                _take_turn(pipeline, loads[0], first_k + i, stage, multicasts[0], turns[0]),
                _take_turn(pipeline, loads[1], first_k + i, stage, multicasts[1], turns[1]),
            )


@cute.jit
def _take_turn(
    pipeline: Pipeline, load: TileLoad, k: Int32, stage: Int32, multicast: Multicast, turn: Int32
) -> Int32:
    if multicast.count == 1:
        _copy(pipeline, load, k, stage)
    elif turn == 0:
        _copy(pipeline, load, k, stage, mcast_mask=cutlass.Int16(multicast.mask))
    return Int32(cutlass.select_(turn == 0, multicast.count, turn)) - 1


def _copy(pipeline: Pipeline, load: TileLoad, k: Int32, stage: Int32, **options: object) -> None:
    atom = load.operand.multicast_atom if options else load.operand.atom
    options |= {"tma_bar_ptr": pipeline.full.iterator + stage, "cache_policy": load.operand.policy}
    cute.copy(atom, load.source[None, k], load.destination[None, stage], **options)
