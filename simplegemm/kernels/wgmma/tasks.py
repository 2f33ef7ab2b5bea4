"""How a persistent block learns what to do next.

Workers take turns with the items, which keeps neighbouring SMs on neighbouring tiles. But if one of
them is late, because another kernel holds its SM, all draw their items from a counter instead.
Groups make the items uneven, so there they always draw. The producer turns each item into tasks for
the consumers.
"""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from ..common import divide, pointer, vector_at
from ..records import Cluster, Schedule
from .cluster import remote, send
from .pipeline import Pipeline, make_pipeline, release, wait_until_empty, wait_until_full

QUEUE_LENGTH, TASK_WORDS = 8, 8
NO_MORE = -1  # as a task's steps
# The counter holds the draws, then the workers that have started, then a flag that one was late.
# Its high bits say that it is in use, so the workspace needs no clearing: fresh memory holds them
# only by a chance of 1 in 2^39. The last worker to draw wipes them.
STARTED, LATE, IN_USE_SHIFT, IN_USE = 2**16, 2**24, 25, 0x3F_E9BF_D4E2
PACED = 2**30  # a flag beside the item, on a ticket
PATIENCE = 8  # reads of the counter, which take about 5 microseconds


class Task(NamedTuple):
    row: Int32  # the first of C that the block is to store
    column: Int32
    batch0: Int32
    batch1: Int32
    steps: Int32
    share: Int32  # this and the next are as in `Work`
    helpers: Int32
    filled: Int32  # how much of the tile has a group's rows, if it narrows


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
        words[i] = task[i]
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


def _read(counter: cute.Pointer) -> Int64:
    return cute.arch.load(counter, Int64, sem="relaxed", scope="gpu")


@cute.jit
def _must_draw(counter: cute.Pointer, workers: Int32, are_uneven: Boolean) -> Boolean:
    """Every worker gets the same answer: the flag can be raised only while one is missing."""
    seen = _read(counter)
    if seen >> IN_USE_SHIFT != IN_USE:
        cute.arch.atomic_cas(counter, cmp=seen, val=Int64(IN_USE << IN_USE_SHIFT), scope="gpu")
    seen, reads = (
        Int64(cute.arch.atomic_add(counter, Int64(STARTED), scope="gpu")) + STARTED,
        Int32(0),
    )
    while (Int32(seen & (2 * LATE - 1)) < workers * STARTED) & ~are_uneven:
        if reads >= PATIENCE:
            cute.arch.atomic_cas(counter, cmp=seen, val=seen | LATE, scope="gpu")
        seen, reads = _read(counter), reads + 1
    return (seen & LATE != 0) | are_uneven


@cute.jit
def _draw(counter: cute.Pointer, draws: Int32) -> Int32:
    """The next of all the `draws` that this launch makes."""
    drawn = Int32(0)
    if cute.arch.lane_idx() == 0:
        drawn = Int32(cute.arch.atomic_add(counter, Int64(1), scope="gpu") & (STARTED - 1))
        if drawn == draws - 1:
            cute.arch.store(counter, Int64(0), sem="relaxed", scope="gpu")
    return cute.arch.shuffle_sync(drawn, 0)


@cute.jit
def deal_items(
    tickets: Queue,
    schedule: Schedule,
    address: Int64,
    cluster: Cluster,
    are_uneven: cutlass.Constexpr[bool],
) -> None:
    """A spare warp of the worker's first block finds the next item, and tells all its blocks.

    It stays one item ahead of them. Uneven items it finds only when they all ask.
    """
    counter, lane, full = pointer(Int64, address), cute.arch.lane_idx(), tickets.pipeline.full
    item, index, draws = divide(cute.arch.block_idx()[0], cluster.sharers)[0], Int32(0), Int32(0)
    cute.arch.griddepcontrol_wait()
    if lane == 0:
        draws = Int32(_must_draw(counter, schedule.workers, Boolean(are_uneven)))
    draws = cute.arch.shuffle_sync(draws, 0)
    paced = PACED * schedule.keeps_pace * (1 - draws)
    while item < schedule.items:
        wait_until_empty(tickets.pipeline, index + are_uneven)
        item += schedule.workers
        if draws != 0:  # each worker's last draw is past the end
            item = schedule.workers + _draw(counter, schedule.items)
        if lane == 0:  # compute-sanitizer refuses `send` in a cluster of one block
            vector_at(tickets.words, 1)[0] = item | paced
            cute.arch.mbarrier_arrive(full.iterator)
        elif lane < cluster.sharers.value:
            cute.arch.mbarrier_arrive_and_expect_tx(full.iterator, 4, lane)
            send(remote(tickets.words, lane), [item | paced], remote(full.iterator, lane))
        index += 1
    if draws | paced == 0:
        _draw(counter, schedule.workers)  # only so that the last one wipes the counter


@cute.jit
def take_item(
    tickets: Queue, schedule: Schedule, index: Int32, are_uneven: cutlass.Constexpr[bool]
) -> Int32:
    wait_until_full(tickets.pipeline, index)
    ticket = cute.arch.make_warp_uniform(vector_at(tickets.words, 1)[0])
    if not are_uneven and ticket & (PACED - 1) < schedule.items:
        request_item(tickets)
    return ticket


@cute.jit
def keep_pace(ticket: Int32, schedule: Schedule, address: Int64, worker: Int32) -> Int32:
    """The ticket's item, once every worker has started the last load of the wave before it.

    Workers that drift apart no longer find each other's tiles in L2. The full stages hide the wait.
    """
    counter, item = pointer(Int64, address), ticket & (PACED - 1)
    if (ticket >= PACED) & (cute.arch.block_idx_in_cluster() == 0):
        done = _draw(counter, schedule.items) + 1
        while (item < schedule.items) & (done < item - worker):
            done = Int32(_read(counter) & (STARTED - 1))
    return item


@cute.jit
def request_item(tickets: Queue) -> None:
    if cute.arch.lane_idx() == 0:
        cute.arch.mbarrier_arrive(tickets.pipeline.empty.iterator, 0)
