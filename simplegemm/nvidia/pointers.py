"""Runs a strided batch's plan on matrices that arrays of pointers name, as BLAS's gemmBatched."""

from dataclasses import replace
from typing import Any, NamedTuple

from ..core.plans import Plan
from ..core.roles import BUFFERS
from ..kernels.interface import WithPointers
from ..kernels.records import BUFFER_BITS, PointerStrides, View, address
from .launch import Launch

POINTER_BYTES = 8


class PointerArray(NamedTuple):
    address: int  # on the GPU. Kernels read it early, so it must be written before the stream runs.
    element_bytes: int  # of a real number, or of one part of a complex one
    matrix_bytes: int  # from one matrix to the next, in the batch that was planned


def with_pointers(plan: Plan, arrays: dict[str, PointerArray]) -> Plan:
    """Each array holds its pointers less the address that the launch is given for that buffer.

    Every matrix must be as aligned as the least aligned one of the batch that was planned.
    """
    if len(plan.problem.batch) != 1:
        raise ValueError(
            f"the batch is {plan.problem.batch}; an array of pointers has one dimension"
        )

    def changed(step: Any) -> Launch:
        arguments = _through(step.arguments, arrays)
        if arguments == step.arguments:  # it works on workspace alone
            return step
        return replace(step, spec=WithPointers(step.spec), arguments=arguments)

    return replace(plan, steps=tuple(map(changed, plan.steps)))


def _through(record: Any, arrays: dict[str, PointerArray]) -> Any:
    if isinstance(record, View):
        offset, buffer = divmod(record.address, 2**BUFFER_BITS)
        if (array := arrays.get(BUFFERS[buffer])) is None:
            return record
        first, within = divmod(offset, array.matrix_bytes)  # a launch may take part of the batch
        start = array.address + POINTER_BYTES * first
        strides = PointerStrides.of(record.strides, start, array.element_bytes)
        return View(address(BUFFERS[buffer], within), strides)
    if isinstance(record, tuple):
        fields = (_through(field, arrays) for field in record)
        return getattr(record, "_make", tuple)(fields)
    return record
