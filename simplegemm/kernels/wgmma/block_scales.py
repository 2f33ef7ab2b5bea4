"""Scales for blocks of 128 of K, which multiply each short sum as it is promoted.

The producer copies them into the stages with cp.async, 4 bytes at a time, so they may have any
strides. Its 32 lanes then count among a stage's writers.
"""

import math
from itertools import product
from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, Int64, cute

from ...core.block_scales import BLOCK, HEIGHTS
from ..common import divide, element
from ..interface import GemmSpec
from ..records import BlockScales


class Staged(NamedTuple):
    """Of A, or of B and the gate, which each have half of the tile's rows."""

    sources: tuple[BlockScales, ...]
    shared: cute.Tensor  # (span of rows, block of K, stage)
    span: int  # rows of the tile that surely share a scale
    height: int
    is_down: bool  # along the rows of wgmma's sums, and not their columns


class Copy(NamedTuple):
    """One lane's part in loading a tile's scales of one operand."""

    source: Int64  # of its first row, at the start of K
    pass_bytes: Int64
    block_bytes: Int64
    last_block: Int32
    rows_left: Int32  # from its first row to the operand's edge
    shared: cute.Tensor  # (span of rows, block of K, stage)
    span: int


def writers(spec: GemmSpec) -> int:
    return 32 * any(spec.block_scaled)


def allocate(
    smem: cutlass.memory.SmemAllocator, spec: GemmSpec, sources: tuple, units: tuple[int, int]
) -> tuple[Staged | None, ...]:
    """For A and for B. An edge tile starts at a multiple of `units`."""
    if not sources:
        return ()
    config, staged = spec.config, []
    of_side = (sources[: spec.block_scaled[0]], sources[spec.block_scaled[0] :])
    for side, (own, rows, height) in enumerate(zip(of_side, config.blk, HEIGHTS, strict=False)):
        span = math.gcd(units[side], rows // max(len(own), 1), height)
        layout = cute.make_layout((rows // span, config.blk[2] // BLOCK, config.stages))
        shared = smem.allocate_tensor(Float32, layout, 16) if own else None
        staged.append(Staged(own, shared, span, height, side == config.is_swapped) if own else None)
    return tuple(staged)


def copies_for(staged: tuple, tops: list[Int32], batch: tuple[Int32, Int32]) -> tuple[Copy, ...]:
    """For the tile that starts at `tops`."""
    copies, lane = [], cute.arch.lane_idx()
    for side, top in zip(staged, tops, strict=False):
        for half, (view, rows, last_block) in enumerate(side.sources if side else ()):
            row, count = top + lane * side.span, cute.size(side.shared, [0]) // len(side.sources)
            first = element(Float32, view, divide(row, side.height)[0], 0, batch).toint()
            steps = (4 * 32 * view.strides.row, 4 * view.strides.column)  # only A takes two passes
            shared = cute.local_tile(side.shared, (count, side.shared.shape[1]), (half, 0, None))
            copies.append(Copy(Int64(first), *steps, last_block, rows - row, shared, side.span))
    return tuple(copies)


def load(copies: tuple[Copy, ...], step: Int32, stage: Int32, barrier: cute.Pointer) -> None:
    """Rows past the edge get no scale: they reach only sums that are dropped."""
    lane = cute.arch.lane_idx()
    for each in copies:
        count, blocks = (cute.size(each.shared, [axis]) for axis in (0, 1))
        for block, first in product(range(blocks), range(0, count, 32)):
            along = cutlass.min(step * blocks + block, each.last_block) * each.block_bytes
            to = each.shared[None, block, stage].iterator + (first + lane)
            cute.arch.inline_ptx(
                "cp.async.ca.shared.global [{$r0}], [{$r1}], 4;",
                read_only_args=[
                    Int32(to.toint()),
                    each.source + along + first // 32 * each.pass_bytes,
                ],
                predicate=(first * each.span < each.rows_left) & (lane < count - first),
            )
    cute.arch.cp_async_mbarrier_arrive_noinc(barrier)


def drain(staged: tuple) -> None:
    """Before the producer exits."""
    if staged:
        cute.arch.cp_async_commit_group()
        cute.arch.cp_async_wait_group(0)


def factors(staged: tuple, stage: Int32, block: int, top: Int32, width: int) -> cute.TensorSSA:
    """For this lane's sums of the 64 rows from `top` on."""
    thread = cute.arch.thread_idx()[0]
    row, column = top + (thread >> 1 & 48) + (thread >> 2 & 7), 2 * (thread & 3)
    values = cute.make_rmem_tensor((2, 2, width // 8), Float32)
    values.fill(1)
    for side in filter(None, staged):
        scales, loaded = side.shared[None, block, stage], {}
        for odd, half, cell in product((0, 1), (0, 1), range(width // 8)):
            if side.is_down:
                key, start = 8 * half, row
            else:
                key, start = (8 * cell + odd) // side.span * side.span, column * (side.span == 1)
            if key not in loaded:
                loaded[key] = scales[divide(start + key, side.span)[0]]
            values[odd, half, cell] *= loaded[key]
    return values.load()
