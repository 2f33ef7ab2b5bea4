"""What the direct kernel tells L2 about operands that it reads only once."""

from ..core.device import KIB, Device
from ..core.operand import VECTOR_BYTES, Operand
from ..core.problem import Problem, ceil_div, round_up
from ..core.workspace import stored_bytes
from ..kernels.direct_interface import STEP_BITS, ReadAhead
from ..kernels.records import Wide

LONG_STREAM = 2.4  # times L2's size. Past it, lines are evicted before their second half is read.
INPUTS_TO_OUTPUT = 3  # at least, or C's lines would push out those that are yet to be read
LEAD_BYTES = 3 * KIB * KIB
LARGEST_SHARE = 64 * KIB


def evicted_first(problem: Problem, groups: tuple[int, int], device: Device) -> list[bool]:
    """For A and for B. `groups` count the blocks, down and across, that a matrix is cut into."""
    inputs = sum(stored_bytes(each, problem.batch) for each in problem.factors)
    output = problem.c.dtype.bytes(problem.batch_count * problem.m * problem.n)
    pays = INPUTS_TO_OUTPUT * output <= inputs <= LONG_STREAM * device.l2_bytes
    return [
        pays and readers == 1 and all(x.batch_strides) and x.shape[0] == max(problem.c.shape)
        for x, readers in zip(problem.factors, groups[::-1], strict=True)
    ]


def read_ahead(
    problem: Problem, groups: tuple[int, int], blocks: int, splits: int, device: Device
) -> tuple[ReadAhead, ...]:
    """For A and for B, where the blocks go through the operand from its first byte to its last."""
    sizes = [
        stored_bytes(x, problem.batch) * _is_read_in_order(x, problem.batch, own, readers)
        for x, own, readers in zip(problem.factors, groups, groups[::-1], strict=True)
    ]
    total = sum(sizes)
    if splits > 1 or device.capability < (9, 0) or not LEAD_BYTES < total <= blocks * LARGEST_SHARE:
        return ReadAhead(), ReadAhead()
    return tuple(
        ReadAhead(
            step=Wide((size << STEP_BITS) // blocks),
            lead=Wide(LEAD_BYTES * size // total),
            end=Wide(size - size % VECTOR_BYTES),
            share=round_up(ceil_div(size, blocks), VECTOR_BYTES),
        )
        for size in sizes
    )


def _is_read_in_order(operand: Operand, batch: tuple[int, ...], groups: int, readers: int) -> bool:
    rows, k = operand.shape
    if readers > 1 or operand.alignment < VECTOR_BYTES or (groups == 1 and not batch):
        return False
    if batch and operand.batch_strides != (rows * k,):
        return False

    def lies_as(*strides: int) -> bool:
        axes = zip(operand.shape, operand.strides, strides, strict=True)
        return all(size == 1 or own == wanted for size, own, wanted in axes)

    return lies_as(k, 1) or (groups == 1 and lies_as(1, rows))
