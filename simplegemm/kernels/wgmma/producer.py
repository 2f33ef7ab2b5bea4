"""The persistent kernel's producer: one warp that works out each task, and loads its tiles."""

import cutlass
from cutlass import Int32, Int64, cute

from ..groups import find_tile
from ..records import Cluster, Schedule
from ..scheduler import Work, count_work, get_work
from . import block_scales
from .cluster import find_place
from .loads import Multicast, TmaOperand, load_shared_steps, partition_all, place_tiles
from .narrowing import Parts, even_share
from .pipeline import Pipeline, wait_until_empty
from .tasks import NO_MORE, Queue, Task, keep_pace, publish, request_item, take_item

STEPS_TO_DRAW = 8  # whose loads take longer than drawing an item


@cute.jit
def produce(
    pipeline: Pipeline,
    queue: Queue,
    tickets: Queue,
    operands: tuple[TmaOperand, ...],
    stages: tuple[cute.Tensor, ...],
    schedule: Schedule,
    cluster: Cluster,
    workspace: Int64,
    units: cutlass.Constexpr[tuple[int, int]],
    axis: cutlass.Constexpr[str | None],
    ends: tuple,
    parts: cutlass.Constexpr[Parts | None],
    gathers: cutlass.Constexpr[bool],
) -> None:
    """`units` are the rows and columns that the epilogue stores at a time. Groups cut `axis`."""
    place, rows, columns = find_place(cluster), cluster.rows.value, cluster.columns
    tile = [cute.size(each, [0]) for each in stages]
    same_row = cluster.row_mask << (place.first_rank + place.row)
    same_column = ((Int32(1) << rows) - 1) << (place.first_rank + rows * place.column)
    multicasts = (
        Multicast(same_row, columns, place.column),
        Multicast(same_column, rows, place.row),
    )
    item, taken, index, step = place.worker, Int32(0), Int32(0), Int32(0)
    if cutlass.const_expr(axis):  # the kernel before may be the one that writes the ends
        cute.arch.cluster_wait()
        cute.arch.griddepcontrol_wait()
    shared_tile = (rows * tile[0], columns * tile[1], cute.size(stages[0], [1]))
    while item < schedule.items:
        for part in cutlass.range(count_work(schedule, item), unroll=1):
            work = get_work(schedule, item, part)
            work, at, origin = find_tile(axis, ends, schedule, work, shared_tile)
            numbers = (at.m * rows + place.row, at.n * columns + place.column)
            start, filled = _place(parts, origin, numbers, tile, operands, (rows, columns))
            # Partial sums that go to memory are a second batch dimension.
            batch1 = at.batch1 + work.split - place.split
            task = Task(*start, at.batch0, batch1, work.steps, work.share, work.helpers, filled)
            tops = place_tiles(axis, start, tile, [each.rows for each in operands], units)
            loads = partition_all(axis, operands, stages, tops, origin, at[2:], parts, filled)
            loads = (None, *loads[1:]) if cutlass.const_expr(gathers) else loads
            if not axis and index == 0:
                cute.arch.cluster_wait()  # for the barriers
            if not axis or work.steps > 0:
                publish(queue, index, task)
                if not axis and index == 0:  # only now, so the above runs beside the last kernel
                    cute.arch.griddepcontrol_wait()
                shared = (multicasts, block_scales.copies_for(pipeline.scales, tops, at[2:]))
                if cutlass.const_expr(axis):
                    _load_and_request(pipeline, loads, step, work, shared, tickets, schedule)
                else:
                    load_shared_steps(pipeline, loads, step, work.first_step, work.steps, *shared)
                step, index = step + work.steps, index + 1
            elif schedule.is_dynamic != 0:
                request_item(tickets)
        if schedule.is_dynamic != 0:
            ticket, taken = take_item(tickets, schedule, taken, bool(axis)), taken + 1
            item = keep_pace(ticket, schedule, workspace, place.worker)
        else:
            item += schedule.workers
    publish(queue, index, Task(*[Int32(NO_MORE)] * len(Task._fields)))
    block_scales.drain(pipeline.scales)
    if cluster.sharers.value > 1:
        # Other blocks still signal this one's barriers, so it must not exit before they have.
        for i in cutlass.range(cute.size(pipeline.empty), unroll=1):
            wait_until_empty(pipeline, step + i)


@cute.jit
def _load_and_request(
    pipeline: Pipeline,
    loads: tuple,
    step: Int32,
    work: Work,
    shared: tuple,
    tickets: Queue,
    schedule: Schedule,
) -> None:
    """Asks for the next item late, so that it goes to the worker that will be free first."""
    done, count = Int32(0), cutlass.max(work.steps - STEPS_TO_DRAW, 0)
    for half in cutlass.range(2, unroll=1):
        load_shared_steps(pipeline, loads, step + done, work.first_step + done, count, *shared)
        if (schedule.is_dynamic != 0) & (half == 0):
            request_item(tickets)
        done, count = count, work.steps - count


def _place(
    parts: Parts | None, origin: list, numbers: tuple, tile: list, operands: tuple, blocks: tuple
) -> tuple[list[Int32], Int32]:
    """The tile's first row and column, and how much of it is filled."""
    pitch, side = tile[:2], parts.side if parts else 0
    if parts:
        pitch[side] = even_share(parts, operands[side].rows - origin[side], blocks[side])
    start = [origin[i] + numbers[i] * pitch[i] for i in range(2)]
    return start, cutlass.min(pitch[side], operands[side].rows - start[side]) if parts else Int32(0)
