"""The producer's side: tiles of A and B into swizzled shared memory."""

import math
from typing import NamedTuple

import cutlass
from cutlass import Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync, warpgroup

from ..common import ceil_div
from .pipeline import Pipeline, wait_until_empty


class TmaOperand(NamedTuple):
    atom: cute.CopyAtom
    coordinates: cute.Tensor  # (rows, K, batch0, batch1), as TMA addresses them
    rows: Int32
    policy: Int64


class TileLoad(NamedTuple):
    """One block's part in loading a row of tiles."""

    atom: cute.CopyAtom
    source: cute.Tensor  # (TMA, step)
    destination: cute.Tensor  # (TMA, stage)
    receivers: cutlass.Int16 | None  # a bit for each block of the cluster that gets the data
    policy: Int64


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
    matrices: cute.Tensor, layout: cute.ComposedLayout, sharers: int, policy: Int64
) -> TmaOperand:
    """With multicast, each of the `sharers` loads a slice of the tile for all of them."""
    multicast = sharers > 1
    op = cpasync.CopyBulkTensorTileG2SMulticastOp if multicast else cpasync.CopyBulkTensorTileG2SOp
    tile = (cute.size(layout, [0]), cute.size(layout, [1]))
    atom, coordinates = cpasync.make_tiled_tma_atom(op(), matrices, layout, tile, sharers)
    return TmaOperand(atom, coordinates, matrices.shape[0], policy)


def pull_back(start: Int32, length: int, size: Int32, unit: int) -> Int32:
    """Where the tile that owns the rows from `start` on begins.

    TMA fills rows past the edge with zeros at a quarter of its speed. So an edge tile moves back
    over its neighbour, in whole units, and drops those sums in the epilogue.
    """
    return cutlass.min(start, ceil_div(cutlass.max(size - length, 0), unit) * unit)


def partition_loads(
    operand: TmaOperand,
    stages: cute.Tensor,
    top: Int32,
    batch: tuple[Int32, Int32],
    sharer: Int32 = 0,
    sharers: int = 1,
    receivers: cutlass.Int16 | None = None,
) -> TileLoad:
    tile = (cute.size(stages, [0]), cute.size(stages, [1]))
    matrix = operand.coordinates[None, None, batch[0], batch[1]]
    tiles = cute.local_tile(
        cute.domain_offset((top, 0), matrix), tile, (0, None)
    )  # (BLK, BLK_K, step)
    destination, source = cpasync.tma_partition(
        operand.atom,
        sharer,
        cute.make_layout(sharers),
        cute.group_modes(stages, 0, 2),
        cute.group_modes(tiles, 0, 2),
    )
    return TileLoad(
        operand.atom, source, destination, receivers if sharers > 1 else None, operand.policy
    )


@cute.jit
def load_steps(
    pipeline: Pipeline,
    loads: tuple[TileLoad, TileLoad],
    stage_bytes: cutlass.Constexpr[int],
    step: Int32,
    first_k: Int32,
    count: Int32,
) -> None:
    for i in cutlass.range(count, unroll=1):
        stage = wait_until_empty(pipeline, step + i)
        barrier = pipeline.full.iterator + stage
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(barrier, stage_bytes)
        _start_copies(loads, first_k + i, stage, barrier)


def _start_copies(
    loads: tuple[TileLoad, TileLoad], k: Int32, stage: Int32, barrier: cute.Pointer
) -> None:
    for load in loads:
        multicast = {} if load.receivers is None else {"mcast_mask": load.receivers}
        source, destination = load.source[None, k], load.destination[None, stage]
        cute.copy(
            load.atom,
            source,
            destination,
            tma_bar_ptr=barrier,
            cache_policy=load.policy,
            **multicast,
        )
