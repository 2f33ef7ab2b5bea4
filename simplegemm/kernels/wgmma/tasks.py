"""How a persistent block learns what to do next.

Workers draw the numbers of their items from a counter, so one that starts late or runs slowly, as
on a GPU that is shared, takes fewer. The producer turns each item into tasks for the consumers.
"""

from typing import NamedTuple

import cutlass
from cutlass import Int32, Int64, cute

from ..common import pointer, vector_at
from ..records import Schedule
from .cluster import remote, send
from .pipeline import Pipeline, make_pipeline, release, wait_until_empty, wait_until_full

QUEUE_LENGTH, TASK_WORDS = 8, 8
NO_MORE = -1  # as a task's steps
# The counter's high bits say that it is in use, so the workspace needs no clearing: fresh memory
# holds them only by a chance of 1 in 2^40. The last worker to draw wipes them.
COUNT_BITS, IN_USE = 24, 0x7F_D37F_A9C5


class Task(NamedTuple):
    row: Int32  # the first of C that the block is to store
    column: Int32
    batch0: Int32
    batch1: Int32
    steps: Int32
    share: Int32  # this and the next are as in `Work`
    helpers: Int32


class Queue(NamedTuple):
    pipeline: Pipeline
    words: cute.Pointer


def make_queue(
    smem: cutlass.memory.SmemAllocator, length: int, readers: Int32, by_warp: int
) -> Queue:
    words = smem.allocate_tensor(Int32, length * TASK_WORDS, 16).iterator
    return Queue(make_pipeline(smem, length, 1, readers, by_warp), words)


@cute.jit
def publish(queue: Queue, index: Int32, task: Task) -> None:
    slot = wait_until_empty(queue.pipeline, index)
    words = cute.make_rmem_tensor(TASK_WORDS, Int32)
    for i in cutlass.range_constexpr(TASK_WORDS):
        words[i] = (*task, Int32(0))[i]
    if cute.arch.lane_idx() == 0:
        vector_at(queue.words + slot * TASK_WORDS, TASK_WORDS).store(words.load())
        cute.arch.mbarrier_arrive(queue.pipeline.full.iterator + slot)
    cute.arch.sync_warp()


def receive(queue: Queue, index: Int32) -> Task:
    slot = wait_until_full(queue.pipeline, index)
    words = vector_at(queue.words + slot * TASK_WORDS, TASK_WORDS).load()
    # The assembler then keeps them in uniform registers, as it does wgmma's descriptors.
    task = Task(*(cute.arch.make_warp_uniform(words[i]) for i in range(len(Task._fields))))
    release(queue.pipeline, index)
    return task


@cute.jit
def draw_items(tickets: Queue, schedule: Schedule, address: Int64, blocks: Int32) -> None:
    """A spare warp of the worker's first block draws one item ahead, and tells all its blocks."""
    counter, lane, full = pointer(Int64, address), cute.arch.lane_idx(), tickets.pipeline.full
    cute.arch.griddepcontrol_wait()
    if lane == 0:
        seen = cute.arch.load(counter, Int64, sem="relaxed", scope="gpu")
        if seen >> COUNT_BITS != IN_USE:
            cute.arch.atomic_cas(counter, cmp=seen, val=Int64(IN_USE << COUNT_BITS), scope="gpu")
    item, index = Int32(0), Int32(0)
    while item < schedule.items:
        wait_until_empty(tickets.pipeline, index)
        drawn = Int32(0)
        if lane == 0:
            drawn = Int32(
                cute.arch.atomic_add(counter, Int64(1), scope="gpu") & (2**COUNT_BITS - 1)
            )
            if drawn == schedule.items - 1:  # each worker's last draw is past the end
                cute.arch.store(counter, Int64(0), sem="relaxed", scope="gpu")
        item = schedule.workers + cute.arch.shuffle_sync(drawn, 0)
        if lane < blocks:
            cute.arch.mbarrier_arrive_and_expect_tx(full.iterator, 4, lane)
            send(remote(tickets.words, lane), [item], remote(full.iterator, lane))
        index += 1


@cute.jit
def take_item(tickets: Queue, schedule: Schedule, index: Int32) -> Int32:
    wait_until_full(tickets.pipeline, index)
    item = cute.arch.make_warp_uniform(vector_at(tickets.words, 1)[0])
    if (item < schedule.items) & (cute.arch.lane_idx() == 0):
        cute.arch.mbarrier_arrive(tickets.pipeline.empty.iterator, 0)
    return item
