"""Rows of A that a list names, as a mixture's experts take their tokens.

TMA cannot gather, so two spare warps copy them into the stages with cp.async, and count among a
stage's writers. A step is 128 bytes of each row, and K has whole steps.
"""

from typing import NamedTuple

import cutlass
from cutlass import Int32, Int64, Uint32, cute

from ...core.operand import VECTOR_BYTES
from ..common import pointer, vector_at
from ..interface import GATHERED_STEP_BYTES, GemmSpec
from .pipeline import Pipeline, wait_until_empty
from .tasks import NO_MORE, Queue, receive

WARPS = 2
ROWS_AT_ONCE = 8  # with a lane for each vector. It is the swizzle's period too.


class Source(NamedTuple):
    matrix: Int64
    pitch: Int32  # in vectors
    numbers: Int64  # the address of an int64 for each row of A: the matrix's row that it is
    count: Int32  # of those


def warps(spec: GemmSpec) -> int:
    return WARPS * spec.gathers


@cute.jit
def gather_rows(pipeline: Pipeline, queue: Queue, sA: cute.Tensor, source: Source) -> None:
    """Each lane copies one vector of every eighth row."""
    thread, height = cute.arch.thread_idx()[0], cute.size(sA, [0])
    row, vector = thread >> 3 & 7, thread & 7
    swizzled = row * GATHERED_STEP_BYTES + (vector ^ row) * VECTOR_BYTES
    room = Int32(sA.iterator.toint()) + swizzled
    offsets = cute.make_rmem_tensor(height // ROWS_AT_ONCE, Int32)  # in vectors
    index, step = Int32(0), Int32(0)
    task = receive(queue, index)
    while task.steps != NO_MORE:
        top = task.row + task.batch0 - source.count + row  # the group's end is at the edge
        for i in cutlass.range_constexpr(cute.size(offsets)):
            place = cutlass.min(top + ROWS_AT_ONCE * i, source.count - 1)
            number = vector_at(pointer(Int32, source.numbers + 8 * Int64(place)), 1)[0]
            offsets[i] = number * source.pitch
        for k in cutlass.range(task.steps, unroll=1):
            stage = wait_until_empty(pipeline, step + k)
            start = source.matrix + k * GATHERED_STEP_BYTES + vector * VECTOR_BYTES
            for i in cutlass.range_constexpr(cute.size(offsets)):
                to = room + (stage * height + ROWS_AT_ONCE * i) * GATHERED_STEP_BYTES
                cute.arch.inline_ptx(
                    "cp.async.cg.shared.global [{$r0}], [{$r1}], 16;",
                    read_only_args=[to, start + VECTOR_BYTES * Int64(Uint32(offsets[i]))],
                )
            cute.arch.cp_async_mbarrier_arrive_noinc(pipeline.full.iterator + stage)
        index, step = index + 1, step + task.steps
        task = receive(queue, index)
    cute.arch.cp_async_commit_group()
    cute.arch.cp_async_wait_group(0)
