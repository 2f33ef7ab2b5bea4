"""The memory that kernels may touch: every live storage whose address was asked for."""

import ctypes

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef

ALIGNMENT = 512  # of PyTorch's allocations on a GPU
POISON = 0xFF


class Allocation(ctypes.Structure):
    """As in machine.hpp."""

    _fields_ = (
        ("start", ctypes.c_uint64),
        ("size", ctypes.c_uint64),
        ("is_constant", ctypes.c_bool),
        ("was_written", ctypes.c_bool),
        ("is_written", ctypes.c_bool),
    )


class Allocations:
    def __init__(self):
        self._by_start = {}

    def note(self, tensor):
        storage = tensor.untyped_storage()
        if storage.device.type == "cpu" and (start := storage.data_ptr()):
            known, allocation = self._by_start.get(start, (None, None))
            if known is None or known.expired() or allocation.size < storage.nbytes():
                self._by_start[start] = StorageWeakRef(storage), Allocation(start, storage.nbytes())

    def table(self, constants):
        self._by_start = {at: each for at, each in self._by_start.items() if not each[0].expired()}
        live = [allocation for _, allocation in self._by_start.values()]
        own = Allocation(ctypes.addressof(constants), len(constants), is_constant=True)
        return (Allocation * (len(live) + 1))(*live, own)

    def record_writes(self, table):
        for (_, allocation), after in zip(self._by_start.values(), table, strict=False):
            allocation.was_written = after.is_written


def poisoned(shape, strides, dtype):
    """As `torch.empty_strided` on a GPU, but an element that is never written shows."""
    size = (
        torch.empty_strided(shape, strides, dtype=dtype, device="meta").untyped_storage().nbytes()
    )
    memory = np.full(size + ALIGNMENT, POISON, np.uint8)
    aligned = memory[-memory.ctypes.data % ALIGNMENT :][:size]
    storage = torch.from_numpy(aligned).untyped_storage()
    return torch.empty(0, dtype=dtype).set_(storage, 0, shape, strides)
