"""Whether a job fits, and how to verify it in the memory that its matrices leave."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import psutil
import torch

from ..benchmark import check
from .baselines import Checksums
from .job import Job, Operand
from .matrices import WORD_BYTES, bytes_of

RESERVED_BYTES = 2**27  # on each GPU, for kernels that load later and the allocator's rounding
POINTER_ARRAYS = 6  # of A, B and C, as given and as the kernels read them
SMALLEST_BLOCK = 2**18  # elements, of the float64 check


class Allowance(NamedTuple):
    """What one worker's verifier may use."""

    copies_c: bool  # or else it keeps checksums
    block_elements: int


def allowances(job: Job, indices: Sequence[int], workspace_bytes: int) -> list[Allowance]:
    """One for each worker. Raises before anything is allocated, if the job does not fit."""
    needs: Counter[int | None] = Counter(dict.fromkeys(indices, RESERVED_BYTES))
    for worker, index in enumerate(indices):
        for operand in job.operands:
            size = bytes_of(operand, job.batch_count)
            if job.has("shared", operand) and worker > 0:
                _check_reach(job, operand, index, indices[0])
            elif job.has("host", operand):
                needs[None] += 2 ** (size - 1).bit_length()  # PyTorch pins in powers of two
            else:
                needs[index] += size
        needs[index] += job.follows_pointers * POINTER_ARRAYS * WORD_BYTES * job.batch_count
        needs[index] += workspace_bytes + _least_to_verify(job)
    spare = {place: _spare(place, needed) for place, needed in needs.items()}
    return [_allowance(job, spare[index] // indices.count(index)) for index in indices]


def _least_to_verify(job: Job) -> int:
    initial = (job.c.leading_dimension + job.c.columns) * job.c.dtype.size
    checksums = Checksums.peak_bytes(bytes_of(job.c, job.batch_count))
    return initial + checksums + check.peak_bytes(job.c.dtype, SMALLEST_BLOCK)


def _allowance(job: Job, spare: int) -> Allowance:
    """The first result is checked before it is kept, so the two can use the same memory."""
    c_bytes = bytes_of(job.c, job.batch_count)
    block = SMALLEST_BLOCK + spare // check.peak_bytes(job.c.dtype, 1)
    return Allowance(c_bytes + c_bytes // WORD_BYTES <= spare, min(block, check.BLOCK_ELEMENTS))


def _spare(index: int | None, needed: int) -> int:
    """On a GPU, or on the host, where Linux kills a process that overdraws."""
    if index is None:
        name, free = "host memory", psutil.virtual_memory().available
    else:
        name, free = f"memory on cuda:{index}", torch.cuda.mem_get_info(index)[0]
    if needed > free:
        raise MemoryError(
            f"the problem is too large: it needs {needed / 2**30:,.1f} GiB of {name}, "
            f"and {free / 2**30:,.1f} GiB is free; lower BATCH_COUNT or the sizes"
        )
    return free - needed


def _check_reach(job: Job, operand: Operand, index: int, home: int) -> None:
    is_near = index == home or job.has("host", operand)
    if not (is_near or torch.cuda.can_device_access_peer(index, home)):
        raise ValueError(
            f"shared{operand.name} lies on cuda:{home}, which cuda:{index} cannot read; "
            f"add host{operand.name}"
        )
