"""Passes partial sums between the blocks that share a stream-K tile, warp to warp.

The workspace holds a flag and a slab of accumulators for each warp of each share. A reader lowers
the flags that it waited for, so the workspace needs no clearing, in a CUDA graph either: fresh
memory holds READY only by a chance of 1 in 2^64.
"""

import cutlass
from cutlass import Int32, Int64, cute

from ..common import pointer, vector_at, window
from ..interface import STREAM_K_FLAG_BYTES

READY = 0x5EC7_91D3_A4F6_0B8D


def _flag(workspace: Int64, slot: Int32) -> cute.Pointer:
    return pointer(Int64, workspace) + 1 + slot  # the first word is the counter of items


def _slab(workspace: Int64, slot: Int32, acc: cute.Tensor, i: int) -> cute.Tensor:
    """This lane's accumulators 4i to 4i + 3, placed so that a warp's accesses are contiguous."""
    start = pointer(acc.element_type, workspace + STREAM_K_FLAG_BYTES) + slot * 32 * cute.size(acc)
    return vector_at(start + 4 * cute.arch.lane_idx() + 128 * i, 4)


@cute.jit
def hand_over(workspace: Int64, slot: Int32, acc: cute.Tensor) -> None:
    for i in cutlass.range_constexpr(cute.size(acc) // 4):
        _slab(workspace, slot, acc, i).store(window(acc, 4 * i, 4).load())
    cute.arch.sync_warp()
    if cute.arch.lane_idx() == 0:
        cute.arch.store(_flag(workspace, slot), Int64(READY), sem="release", scope="gpu")


@cute.jit
def take_over(workspace: Int64, slot: Int32, acc: cute.Tensor) -> None:
    flag = _flag(workspace, slot)
    while cute.arch.load(flag, Int64, sem="acquire", scope="gpu") != READY:
        pass
    cute.arch.sync_warp()
    if cute.arch.lane_idx() == 0:
        cute.arch.store(flag, Int64(0), sem="relaxed", scope="gpu")
    for i in cutlass.range_constexpr(cute.size(acc) // 4):
        own = window(acc, 4 * i, 4)
        own.store(own.load() + _slab(workspace, slot, acc, i).load())
