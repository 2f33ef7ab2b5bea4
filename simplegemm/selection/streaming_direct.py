"""Rules for the direct kernel's operands that pass through L2 and are read only once."""

from ..core.device import KIB, Device
from ..core.operand import VECTOR_BYTES, Operand
from ..core.problem import Problem, ceil_div, round_up
from ..core.workspace import stored_bytes
from ..kernels.direct_interface import STEP_BITS, ReadAhead
from ..kernels.records import Wide
from .streaming import moved_bytes

# In multiples of L2's size.
SHORT_STREAM = 1 / 3  # ends too soon for a prefetch to pay
LONG_STREAM = 2.4  # past it, evicting lines first slows the stream
INPUTS_TO_OUTPUT = 3  # at least, or C's lines would push out those that are yet to be read
LEAD_BYTES = 3 * KIB * KIB
LONG_BLOCK = 64 * KIB  # that one block reads


def evicted_first(problem: Problem, groups: tuple[int, int], device: Device) -> list[bool]:
    """For A and for B. `groups` count the blocks, down and across, that a matrix is cut into."""
    inputs, output = moved_bytes(problem)
    pays = INPUTS_TO_OUTPUT * output <= inputs <= LONG_STREAM * device.l2_bytes
    return [
        pays and readers == 1 and all(x.batch_strides) and x.shape[0] == max(problem.c.shape)
        for x, readers in zip(problem.factors, groups[::-1], strict=True)
    ]


def read_ahead(
    problem: Problem, groups: tuple[int, int], blocks: int, splits: int, device: Device
) -> tuple[ReadAhead, ...]:
    """For A and for B, where the blocks go through the operand from its first byte to its last.

    It would undo the gain of evicting first.
    """
    moved = sum(moved_bytes(problem))
    if splits > 1 or device.capability < (9, 0) or moved < SHORT_STREAM * device.l2_bytes:
        return ReadAhead(), ReadAhead()
    sizes = [
        stored_bytes(x, problem.batch) * _is_read_in_order(x, problem.batch, own, readers)
        for x, own, readers in zip(problem.factors, groups, groups[::-1], strict=True)
    ]
    total = sum(sizes)
    if not LEAD_BYTES < total <= blocks * LONG_BLOCK or any(evicted_first(problem, groups, device)):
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


def has_long_blocks(problem: Problem, blocks: int) -> bool:
    """A launch that starts early gets whichever slots are free, so some SMs get more of its blocks.

    With few long blocks, those SMs then end much later.
    """
    return moved_bytes(problem)[0] > blocks * LONG_BLOCK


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
