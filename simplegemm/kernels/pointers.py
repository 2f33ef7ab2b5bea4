"""Batches whose matrices lie anywhere, and are found through an array of pointers.

Only a kernel compiled for a `WithPointers` spec gets `PointerStrides`, and so has any of this code.
Such a batch starts at its lowest matrix, and the array holds the distance of each from there.
"""

from typing import Any

import cutlass
from cutlass import Int32, Int64, cute

from ..core.operand import VECTOR_BYTES
from .records import PointerStrides, Shape, Strides

# TMA reaches only what a descriptor covers. So the two batch dimensions span all of memory: one in
# steps of 16 bytes, and one in steps of all of those.
FINE_STEPS, COARSE_STEPS = 2**30, 2**23


def distance(strides: Strides, batch: tuple[Int32, Int32]) -> Int64:
    """In elements, from the start of a batch to one of its matrices."""
    strided = batch[0] * strides.batch0 + batch[1] * strides.batch1
    if not isinstance(strides, PointerStrides):
        return strided
    elements = _read_pointer(strides, batch[0]) >> strides.element_log2
    return _choose(strides, elements, strided)


def batch_dimensions(strides: Strides, shape: Shape, vector: int) -> tuple[Strides, Shape]:
    """What to make a tensor of aligned matrices from. `vector` elements make 16 bytes."""
    if not isinstance(strides, PointerStrides):
        return strides, shape
    fine = _choose(strides, Int64(vector), strides.batch0)
    coarse = _choose(strides, Int64(vector * FINE_STEPS), strides.batch1)
    sizes = (FINE_STEPS, shape.batch0), (COARSE_STEPS, shape.batch1)
    counts = (_choose(strides, Int32(spanning), own) for spanning, own in sizes)
    return Strides(*strides[:2], fine, coarse), Shape(*shape[:2], *counts)


def kept(strides: Strides) -> Strides | None:
    """What `coordinates` needs beside a TMA descriptor: in a strided kernel, nothing."""
    return strides if isinstance(strides, PointerStrides) else None


def coordinates(strides: Strides | None, batch: tuple[Int32, Int32]) -> tuple[Int32, Int32]:
    """Of one matrix, along `batch_dimensions`."""
    if not isinstance(strides, PointerStrides):
        return batch
    steps = _read_pointer(strides, batch[0]) // VECTOR_BYTES
    fine, coarse = Int32(steps % FINE_STEPS), Int32(steps // FINE_STEPS)
    return _choose(strides, fine, batch[0]), _choose(strides, coarse, batch[1])


@cute.jit
def _read_pointer(strides: PointerStrides, index: Int32) -> Int64:
    address = Int64(0)
    if strides.has_pointers:
        array = cute.make_ptr(Int64, strides.array, cutlass.AddressSpace.gmem, assumed_align=8)
        address = cute.make_tensor(array + index, 1)[0]
    return address


def _choose(strides: PointerStrides, with_pointers: Any, strided: Any) -> Any:
    """The same kernel may also meet workspace, which is strided."""
    return type(with_pointers)(cutlass.select_(strides.has_pointers, with_pointers, strided))
