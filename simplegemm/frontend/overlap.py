"""Whether strided tensors share memory. Exact, so that disjoint slices of one buffer pass."""

from functools import lru_cache
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch

MAX_SEARCH = 10**6  # the question is NP-hard; strides that need longer count as overlapping


class Footprint(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    size: int  # of an element

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Footprint":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.element_size())

    @property
    def span(self) -> int:
        """Bytes from the first element to the end of the last."""
        if 0 in self.shape:
            return 0
        pairs = zip(self.shape, self.strides, strict=True)
        return (1 + sum((size - 1) * stride for size, stride in pairs)) * self.size


@lru_cache(maxsize=1024)
def overlap(first: Footprint, second: Footprint, distance: int) -> bool:
    """Whether they meet when `second` starts `distance` bytes after `first`."""
    return _share_memory(_phantom(first, 0), _phantom(second, distance))


def check_no_overlap(tensors: dict[str, torch.Tensor]) -> None:
    if (c := tensors.get("C")) is None:
        return
    own = Footprint.of(c)
    for name, tensor in tensors.items():
        distance, other = tensor.data_ptr() - c.data_ptr(), Footprint.of(tensor)
        is_near = name != "C" and -other.span < distance < own.span
        if is_near and overlap(own, other, distance):
            raise ValueError(f"C shares memory with {name}; pass another C, or a copy of {name}")


def overlaps_itself(footprint: Footprint) -> bool:
    if footprint.span == 0:
        return False
    # Two indices of one element first differ along some axis; shift them so that one is 0 there.
    array = _phantom(footprint, 0)
    while array.ndim:
        if _share_memory(array[:1], array[1:]):
            return True
        array = array[0, ...]
    return False


def _phantom(footprint: Footprint, offset: int) -> np.ndarray:
    """An array at a made-up address, for NumPy's solver, which never reads the elements."""
    interface = {
        "version": 3,
        "shape": footprint.shape,
        "strides": tuple(stride * footprint.size for stride in footprint.strides),
        "typestr": f"|V{footprint.size}",
        "data": (2**60 + offset, True),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _share_memory(first: np.ndarray, second: np.ndarray) -> bool:
    try:
        return np.shares_memory(first, second, max_work=MAX_SEARCH)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
