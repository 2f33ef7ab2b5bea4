"""A job's matrices: on a GPU, on another GPU, or in pinned host memory."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..core.problem import round_up
from .job import Job, Operand

WORD_BYTES = 8  # results are compared in words
FILL_ELEMENTS = 2**22  # at a time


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
    size = bytes_of(operand, count)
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


def bytes_of(operand: Operand, count: int) -> int:
    return round_up(count * operand.elements * operand.dtype.size, WORD_BYTES)


def _alias(owner: Tensor, device: torch.device) -> Tensor:
    """PyTorch's public routes ask the driver where an address lies, and copy it if elsewhere."""
    storage = torch._C._construct_storage_from_data_pointer(owner.data_ptr(), device, owner.nbytes)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)
