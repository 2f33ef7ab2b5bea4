"""The ring of shared-memory stages between the producer and the consumers.

Each side counts the K tiles (steps) that it has passed; a step's stage and barrier phase follow
from that count.
"""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, cute

from ..common import divide


class Pipeline(NamedTuple):
    full: cute.Tensor  # (stage): barriers that flip when a stage's loads have landed
    empty: cute.Tensor  # (stage): barriers that flip when every reader is done with it
    scales: tuple = ()  # that the stages hold too, from `block_scales.allocate`


class Peers(NamedTuple):
    """The blocks of the cluster that write to this block's stages, and itself."""

    first_rank: Int32
    count: Int32


@cute.jit
def init_barriers(
    smem: cutlass.Constexpr, counts: list, by_warp: cutlass.Constexpr[int]
) -> cute.Pointer:
    """They are usable after the block, or the cluster, has synchronised."""
    barriers = smem.allocate_tensor(cutlass.Int64, len(counts), 8).iterator
    if cute.arch.make_warp_uniform(cute.arch.warp_idx()) == by_warp:
        with cute.arch.elect_one():
            for i in cutlass.range_constexpr(len(counts)):
                cute.arch.mbarrier_init(barriers + i, counts[i])
        cute.arch.mbarrier_init_fence()
    return barriers


def make_pipeline(
    smem: cutlass.memory.SmemAllocator, stages: int, writers: int, readers: Int32, by_warp: int = 0
) -> Pipeline:
    barriers = init_barriers(smem, [writers] * stages + [readers] * stages, by_warp)
    return Pipeline(cute.make_tensor(barriers, stages), cute.make_tensor(barriers + stages, stages))


def wait_until_empty(pipeline: Pipeline, step: Int32) -> Int32:
    lap, stage = divide(step, cute.size(pipeline.empty))
    cute.arch.mbarrier_wait(pipeline.empty.iterator + stage, (lap & 1) ^ 1)  # lap 0 passes at once
    return stage


def wait_until_full(pipeline: Pipeline, step: Int32) -> Int32:
    lap, stage = divide(step, cute.size(pipeline.full))
    cute.arch.mbarrier_wait(pipeline.full.iterator + stage, lap & 1)
    return stage


def release(pipeline: Pipeline, step: Int32, peers: Peers | None = None) -> None:
    release_stage(pipeline, divide(step, cute.size(pipeline.empty))[1], peers, Boolean(True))


@cute.jit
def release_stage(pipeline: Pipeline, stage: Int32, peers: Peers | None, is_held: Boolean) -> None:
    """One arrival for this warp, at each block whose producer writes to the stage."""
    barrier, lane = pipeline.empty.iterator + stage, cute.arch.lane_idx()
    if cutlass.const_expr(peers is None):
        if is_held & (lane == 0):
            cute.arch.mbarrier_arrive(barrier)
    elif is_held & (lane < peers.count):
        cute.arch.mbarrier_arrive(barrier, peers.first_rank + lane)
