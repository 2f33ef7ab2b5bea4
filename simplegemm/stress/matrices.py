"""A job's matrices: on a GPU, on another GPU, or in pinned host memory."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import psutil
import torch
from torch import Tensor

from ..benchmark import check
from ..core.problem import round_up
from .job import Job, Operand

WORD_BYTES = 8  # results are compared in words
FILL_ELEMENTS = 2**26  # at a time
CHECK_COPIES = 10  # of a block, that the float64 check holds at once


class Batch(NamedTuple):
    operand: Operand
    length: int
    memory: Tensor  # bytes, as the worker's GPU addresses them
    owner: Tensor  # keeps the memory alive

    @property
    def elements(self) -> Tensor:
        """(batch, columns, leading dimension): with the padding."""
        _, dtype, _, _, columns, leading_dimension = self.operand
        shape = (self.length, columns, leading_dimension)
        return self.memory.view(dtype.torch)[: self.length * self.operand.elements].view(shape)

    @property
    def matrices(self) -> Tensor:
        """op(X), for each X of the batch."""
        transposed = self.elements[..., : self.operand.rows]
        if self.operand.op == "OP_N":
            return transposed.mT
        return transposed.conj() if self.operand.op == "OP_C" else transposed

    def seen_from(self, device: torch.device) -> "Batch":
        """The same memory, which that GPU's kernels then reach over the bus."""
        if self.memory.device == device:
            return self
        if self.owner.is_cuda:  # PyTorch opens peer access when it first copies
            self.owner[:1].to(device).to(self.owner.device)
        return self._replace(memory=_alias(self.owner, device))


def allocate(
    operand: Operand, count: int, device: torch.device, job: Job, on_host: bool = False
) -> Batch:
    """Filled with the same values on every device."""
    size = _bytes(operand, count)
    owner = torch.zeros(
        size, dtype=torch.uint8, device="cpu" if on_host else device, pin_memory=on_host
    )
    batch = Batch(operand, count, _alias(owner, device) if on_host else owner, owner)
    if owner.is_meta:
        return batch
    generator = torch.Generator(device).manual_seed(ord(operand.name))
    drawn = torch.float16 if operand.dtype.size == 1 else operand.dtype.torch
    for part in batch.elements.view(-1).split(FILL_ELEMENTS):
        if "testing" in job.words:
            part.copy_(torch.ones_like(part, dtype=drawn))
        elif operand.dtype.rounding == 0:  # integers from 0 to 1 would leave most bits at rest
            part.random_(-128, 128, generator=generator)
        else:
            part.copy_(torch.empty_like(part, dtype=drawn).uniform_(generator=generator))
    return batch


def check_memory(job: Job, indices: Sequence[int], workspace_bytes: int) -> None:
    """Before anything is allocated: Linux kills a process that overdraws the host."""
    needs: Counter[int | None] = Counter()
    for worker, index in enumerate(indices):
        for operand in job.operands:
            size = _bytes(operand, job.batch_count)
            if job.has("shared", operand) and worker > 0:
                _check_reach(job, operand, index, indices[0])
            elif job.has("host", operand):
                needs[None] += 2 ** (size - 1).bit_length()  # PyTorch pins in powers of two
            else:
                needs[index] += size
        result = _bytes(job.c, job.batch_count)
        block = min(check.BLOCK_ELEMENTS, job.batch_count * max(x.elements for x in job.operands))
        checking = CHECK_COPIES * block * (16 if job.c.dtype.is_complex else 8)
        verifying = result + result // WORD_BYTES + _bytes(job.c, 1)
        needs[index] += verifying + checking + workspace_bytes
    for place, needed in needs.items():
        if place is None:
            name, free = "host memory", psutil.virtual_memory().available
        else:
            name, free = f"memory on cuda:{place}", torch.cuda.mem_get_info(place)[0]
        if needed > free:
            raise MemoryError(
                f"the problem is too large: it needs {needed / 2**30:,.1f} GiB of {name}, "
                f"and {free / 2**30:,.1f} GiB is free; lower BATCH_COUNT or the sizes"
            )


def _check_reach(job: Job, operand: Operand, index: int, home: int) -> None:
    is_near = index == home or job.has("host", operand)
    if not (is_near or torch.cuda.can_device_access_peer(index, home)):
        raise ValueError(
            f"shared{operand.name} lies on cuda:{home}, which cuda:{index} cannot read; "
            f"add host{operand.name}"
        )


def _bytes(operand: Operand, count: int) -> int:
    return round_up(count * operand.elements * operand.dtype.size, WORD_BYTES)


def _alias(owner: Tensor, device: torch.device) -> Tensor:
    """PyTorch's public routes ask the driver where an address lies, and copy it if elsewhere."""
    storage = torch._C._construct_storage_from_data_pointer(owner.data_ptr(), device, owner.nbytes)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)
