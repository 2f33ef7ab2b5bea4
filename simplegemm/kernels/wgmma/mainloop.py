"""The consumers' side: wgmma over the stages, with the accumulators in registers."""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, cute
from cutlass.cute.nvgpu import warpgroup

from ..common import divide
from ..interface import GemmSpec
from . import block_scales
from .instructions import promoted_runs
from .narrowing import narrowed, parts_of
from .pipeline import Peers, Pipeline, release, release_stage


class MainLoop(NamedTuple):
    pipeline: Pipeline
    mma: cute.TiledMma
    tCrA: cute.Tensor  # (MMA, MMA_M, MMA_K, stage): descriptors of shared memory
    tCrB: cute.Tensor  # (MMA, 1, MMA_K, stage)
    acc: cute.Tensor  # (MMA, MMA_M, 1)
    peers: Peers | None
    top: Int32  # this warpgroup's first row


def make_main_loop(
    pipeline: Pipeline,
    mma: cute.TiledMma,
    sA: cute.Tensor,
    sB: cute.Tensor,
    group: Int32,
    groups: int,
    peers: Peers | None = None,
) -> MainLoop:
    """For warpgroup `group` of the `groups` that divide the tile's rows."""
    rows, columns = cute.size(sA, [0]) // groups, cute.size(sB, [0])
    own_rows = cute.local_tile(sA, (rows, cute.size(sA, [1])), (group, 0, None))
    part = mma.get_slice(0)
    return MainLoop(
        pipeline,
        mma,
        mma.make_fragment_A(part.partition_A(own_rows)),
        mma.make_fragment_B(part.partition_B(sB)),
        cute.make_rmem_tensor(mma.partition_shape_C((rows, columns)), mma.op.acc_dtype),
        peers,
        group * rows,
    )


def begin(loop: MainLoop, spec: GemmSpec) -> None:
    if _runs(loop, spec):  # otherwise the first wgmma overwrites the accumulators
        loop.acc.fill(0.0)


@cute.jit
def multiply(
    loop: MainLoop, spec: cutlass.Constexpr[GemmSpec], first: Int32, start: Int32, end: Int32
) -> None:
    """Steps `start` to `end` of a sum that began at step `first`. The last may stay in flight.

    A warp gets past a wgmma only when the one before is nearly done, so what it does between two
    steps must be short: it carries the stage along, and tests the next one's barrier ahead of time.
    """
    full, stages = loop.pipeline.full.iterator, cute.size(loop.pipeline.full)
    lap, stage = divide(start, stages)
    has_landed = Boolean(False)
    phase, previous = lap & 1, divide(start + stages - 1, stages)[1]
    for step in cutlass.range(start, end, unroll=1):
        if not has_landed:
            cute.arch.mbarrier_wait(full + stage, phase)
        if cutlass.const_expr(spec.gathers):  # so that wgmma sees what cp.async wrote
            cute.arch.fence_proxy("async.shared", space="cta")
        wraps = stage == stages - 1
        following, phase = Int32(cutlass.select_(wraps, 0, stage + 1)), phase ^ Int32(wraps)
        if cutlass.const_expr(_runs(loop, spec)):
            has_landed = cute.arch.mbarrier_test_wait(full + following, phase)
            _promote(loop, spec, stage)
        else:
            if cutlass.const_expr(loop.acc is not None):  # None if this warpgroup has no rows
                _issue(loop, loop.acc, _slices(loop, stage), accumulate=step != first)
            has_landed = cute.arch.mbarrier_test_wait(full + following, phase)
            warpgroup.wait_group(1)
            release_stage(loop.pipeline, previous, loop.peers, is_held=step != first)
        previous, stage = stage, following


def multiply_filled(
    loop: MainLoop, spec: GemmSpec, filled: Int32, first: Int32, start: Int32, end: Int32
) -> None:
    """The same, for only those parts of a tile that narrows which have rows."""
    if (parts := parts_of(spec)) is None:
        multiply(loop, spec, first, start, end)
        return
    own = parts.count if parts.side else cute.size(loop.acc, [1])
    counts = range(own == parts.count, own + 1)  # of two warpgroups, the second may have no rows
    filled -= 0 if parts.side else loop.top
    _multiply_fewest(loop, spec, counts, filled, (first, start, end))


@cute.jit
def _multiply_fewest(
    loop: MainLoop,
    spec: cutlass.Constexpr[GemmSpec],
    counts: cutlass.Constexpr[range],
    filled: Int32,
    steps: tuple,
) -> None:
    """A binary search among `counts` of parts. Each has a loop of its own."""
    half = len(counts) // 2
    if cutlass.const_expr(half == 0):
        mma, sums, tCrA = narrowed(spec, loop.mma, loop.acc, loop.tCrA, counts[0])
        multiply(loop._replace(mma=mma, acc=sums, tCrA=tCrA), spec, *steps)
    elif filled <= counts[half - 1] * parts_of(spec).size:
        _multiply_fewest(loop, spec, counts[:half], filled, steps)
    else:
        _multiply_fewest(loop, spec, counts[half:], filled, steps)


def complete(loop: MainLoop, spec: GemmSpec, end: Int32) -> None:
    """Wait for the last step, after which the accumulators can be read."""
    if not _runs(loop, spec):
        warpgroup.wait_group(0)
        release(loop.pipeline, end - 1, loop.peers)


def _slices(loop: MainLoop, stage: Int32) -> list[tuple[cute.Tensor, cute.Tensor]]:
    places = [(None, None, k, stage) for k in range(cute.size(loop.tCrA, [2]))]
    return [(loop.tCrA[place], loop.tCrB[place]) for place in places]


def _runs(loop: MainLoop, spec: GemmSpec) -> list[list[tuple[int, int]]]:
    return promoted_runs(spec.a, spec.precision, cute.size(loop.tCrA, [2]))


def _promote(loop: MainLoop, spec: GemmSpec, stage: Int32) -> None:
    """CUDA cores add up short sums, while the other warpgroup has the tensor cores."""
    runs, blocks = _runs(loop, spec), cute.size(loop.acc, [1])
    short = cute.make_rmem_tensor((loop.acc.shape[0], 1, 1), loop.acc.element_type)
    scales, width = loop.pipeline.scales, 2 * cute.size(short)
    for index, run in enumerate(runs):
        for block in range(blocks):
            tCrA, tCrB = loop.tCrA[None, block, None, stage], loop.tCrB[None, None, None, stage]
            pairs = [(cute.append_ones(tCrA[None, i], 2), tCrB[None, None, j]) for i, j in run]
            if scales:  # any later, and the assembler has the second wgmma wait for these loads
                factors = block_scales.factors(scales, stage, index, loop.top + 64 * block, width)
            _issue(loop, short, pairs, accumulate=False)
            warpgroup.wait_group(0)
            if run is runs[-1] and block == blocks - 1:
                release_stage(loop.pipeline, stage, loop.peers, is_held=Boolean(True))
            total = loop.acc[None, block, 0]
            sums, before = short[None, 0, 0].load(), total.load()
            if scales:
                total.store(cute.math.fma(sums, factors.reshape(sums.shape), before))
            else:
                total.store(before + sums)


def _issue(
    loop: MainLoop,
    sums: cute.Tensor,
    pairs: list[tuple[cute.Tensor, cute.Tensor]],
    accumulate: Boolean,
) -> None:
    mma = cute.make_mma_atom(loop.mma.op)
    warpgroup.fence()
    for index, (a, b) in enumerate(pairs):
        mma.set(warpgroup.Field.ACCUMULATE, True if index else accumulate)
        cute.gemm(mma, sums, a, b, sums)
    warpgroup.commit_group()
