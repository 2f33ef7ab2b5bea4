"""The ring of stages: 128 of K of the activations, and of each array of the weights.

No warp only loads. Each calls `acquire` before a step, which refills an earlier stage and waits for
this one, and `release` once it has done with it.
"""

from typing import NamedTuple

import cutlass
from cutlass import Int32, Int64, cute

from ...core.operand import VECTOR_BYTES
from ..common import divide
from ..wgmma import loads as tma
from ..wgmma import pipeline

SWIZZLE_VECTORS = 8  # in a line of the 128-byte swizzle


class TmaRing(NamedTuple):
    """Hopper's. The warps take turns to start a step's loads."""

    barriers: pipeline.Pipeline
    loads: tuple[tma.TileLoad, ...]
    first_step: Int32
    steps: Int32

    @property
    def ahead(self) -> int:
        return cute.size(self.barriers.full) - 2

    @cute.jit
    def prefetch(self) -> None:
        if cute.arch.make_warp_uniform(cute.arch.warp_idx()) == 0:
            tma.prefetch(self.loads[1:], self.first_step, cutlass.min(self.steps, 2))

    @cute.jit
    def fill(self, step: Int32, warps: cutlass.Constexpr[int]) -> None:
        is_my_turn = step & (warps - 1) == cute.arch.make_warp_uniform(cute.arch.warp_idx())
        if is_my_turn & (step < self.steps):
            tma.load_steps(self.barriers, self.loads, step, self.first_step + step, Int32(1))

    def acquire(self, step: Int32, warps: int) -> Int32:
        self.fill(step + self.ahead, warps)
        return pipeline.wait_until_full(self.barriers, step)

    def release(self, step: Int32) -> None:
        cute.arch.sync_warp()
        pipeline.release(self.barriers, step)


class Tiles(NamedTuple):
    """A row of tiles in global memory, and the stages that they go to."""

    matrix: cute.Tensor  # (rows, columns)
    stages: cute.Tensor  # (rows, columns, stage)
    top: Int32


class AsyncCopyRing(NamedTuple):
    """Ampere's. Every thread copies 16 bytes at a time with cp.async."""

    parts: tuple[Tiles, ...]  # the activations first
    first_step: Int32
    steps: Int32

    @property
    def ahead(self) -> int:
        return cute.size(self.parts[0].stages, [2]) - 1

    def prefetch(self) -> None:
        pass

    @cute.jit
    def fill(self, step: Int32, warps: cutlass.Constexpr[int]) -> None:
        stage = divide(step, self.ahead + 1)[1]
        if step < self.steps:
            for i in cutlass.range_constexpr(len(self.parts)):
                _copy(self.parts[i], self.first_step + step, stage, 32 * warps, is_a=i == 0)
        cute.arch.cp_async_commit_group()

    def acquire(self, step: Int32, warps: int) -> Int32:
        cute.arch.cp_async_wait_group(self.ahead - 1)
        cute.arch.sync_threads()  # this stage is full, and the one before it is free
        self.fill(step + self.ahead, warps)
        return divide(step, self.ahead + 1)[1]

    def release(self, step: Int32) -> None:
        pass


def stage_address(stages: cute.Tensor, stage: Int32) -> Int32:
    size = cute.crd2idx((0, 0, 1), stages.layout) * stages.element_type.width // 8
    return Int32(stages.iterator.toint()) + stage * size


def swizzled(tokens: int, token: Int32, vector: Int32) -> Int32:
    """The bytes into a stage of activations, as TMA lays it out: two halves of 64 of K."""
    half, within = divide(vector, SWIZZLE_VECTORS)
    line = half * tokens + token
    return (line * SWIZZLE_VECTORS + (within ^ token & 7)) * VECTOR_BYTES


def _copy(tiles: Tiles, step: Int32, stage: Int32, threads: int, is_a: bool) -> None:
    """Rows past the edge may hold anything: they reach only sums that are dropped."""
    matrix, stages, top = tiles
    rows, columns, size = *(cute.size(stages, [i]) for i in (0, 1)), matrix.element_type.width // 8
    width, is_row_major = VECTOR_BYTES // size, isinstance(matrix.stride[1], int)
    lines, along = (rows, columns // width) if is_row_major else (columns, rows // width)
    thread, first = cute.arch.thread_idx()[0], stage_address(stages, stage)
    # A thread's vectors lie a whole number of lines apart, or in one line.
    first_line, first_vector = divide(thread, along) if along < threads else (0, thread)
    for done in range(0, lines * along, threads):
        line, vector = first_line + done // along, first_vector + done % along
        row, column = (line, vector * width) if is_row_major else (vector * width, line)
        column += step * columns
        source = matrix.iterator + cute.crd2idx((top + row, column), matrix.layout)
        place, length = (thread + done) * VECTOR_BYTES, Int32(VECTOR_BYTES)
        if is_a:  # the padding of K must be zeros
            place = swizzled(rows, line, vector)
            length = cutlass.min(cutlass.max(matrix.shape[1] - column, 0), width) * size
        cute.arch.inline_ptx(
            "cp.async.cg.shared.global [{$r0}], [{$r1}], 16, {$r2};",
            read_only_args=[first + place, Int64(source.toint()), length],
            predicate=(row < matrix.shape[0] - top) & (thread + done < lines * along),
        )
