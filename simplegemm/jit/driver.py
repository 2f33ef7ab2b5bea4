"""Loads PTX and launches it through the CUDA driver, where the DSL's own launcher cannot go."""

import ctypes
import json
import struct
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver

from ..core.epilogue import Scalar
from ..kernels.records import BROUGHT, BUFFER_BITS, Address, flatten, kinds_of

FILLED = (*BROUGHT, Scalar)  # by each call
SLOT_BYTES = 8  # for each parameter. The driver takes the low half of one that has 32 bits.


class Ptx(NamedTuple):
    text: str
    entry: str
    threads: int
    shared_bytes: int

    def encode(self) -> bytes:
        return json.dumps(self).encode()


class Parameters:
    """A launch's record, as the kernel's parameters. It does on the host what `Entry` does."""

    def __init__(self, record: Any, spec: Any = None) -> None:
        layout: type = type(record)
        words, kinds = flatten(record, []), kinds_of(layout, spec)
        self.open = [(at, kind, words[at]) for at, kind in enumerate(kinds) if kind in FILLED]
        self.blocks = record.blocks
        self.slots = (ctypes.c_int64 * len(words))(*words)
        starts = (ctypes.addressof(self.slots) + SLOT_BYTES * i for i in range(len(words)))
        self.pointers = (ctypes.c_void_p * len(words))(*starts)
        self.lock = threading.Lock()  # held until the driver has copied the slots

    def fill(self, alpha: float, beta: float, brought: Iterator) -> int:
        for at, kind, word in self.open:
            if kind is Address:
                self.slots[at] = next(brought) + (word >> BUFFER_BITS)
            else:
                value = Scalar(word).value_in(alpha, beta) if kind is Scalar else next(brought)
                struct.pack_into("d", self.slots, SLOT_BYTES * at, value)
        return ctypes.addressof(self.pointers)


class PtxKernel:
    """Called as a compiled DSL kernel is, with `Parameters` for the arguments."""

    def __init__(self, path: Path) -> None:
        self.ptx = Ptx(*json.loads(path.read_bytes()))
        self._by_device: dict[int, tuple[driver.CUcontext, driver.CUfunction]] = {}
        self._load_lock = threading.Lock()

    def __call__(
        self, parameters: Parameters, stream: int, alpha: float, beta: float, *brought: float
    ) -> None:
        device = torch.cuda.current_device()
        context, function = self._by_device.get(device) or self._load(device)
        grid, block = (parameters.blocks, 1, 1), (self.ptx.threads, 1, 1)
        with parameters.lock:
            values = parameters.fill(alpha, beta, iter(brought))
            launch = (function, *grid, *block, self.ptx.shared_bytes, stream, values, 0)
            self._check(self._within(context, driver.cuLaunchKernel, *launch), "launch")

    def _within(self, context: driver.CUcontext, action: Callable, *arguments: Any) -> Any:
        """A new thread has no context, and another may have one of its own, which it keeps."""
        self._check(driver.cuCtxPushCurrent(context), "make the GPU current for")
        try:
            return action(*arguments)
        finally:
            driver.cuCtxPopCurrent()

    def _load(self, device: int) -> tuple[driver.CUcontext, driver.CUfunction]:
        with self._load_lock:
            if device not in self._by_device:
                handle = self._check(driver.cuDeviceGet(device), "find the GPU for")
                context = self._check(driver.cuDevicePrimaryCtxRetain(handle), "open the GPU for")
                self._by_device[device] = context, self._within(context, self._load_function)
            return self._by_device[device]

    def _load_function(self) -> driver.CUfunction:
        ptx = self.ptx
        module = self._check(driver.cuModuleLoadData(ptx.text.encode() + b"\0"), "load the PTX of")
        function = self._check(driver.cuModuleGetFunction(module, ptx.entry.encode()), "find")
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        result = driver.cuFuncSetAttribute(function, limit, ptx.shared_bytes)
        self._check(result, f"reserve {ptx.shared_bytes} bytes of shared memory for")
        return function

    def _check(self, result: tuple, action: str) -> Any:
        if (status := result[0]) != driver.CUresult.CUDA_SUCCESS:
            raise RuntimeError(
                f"the CUDA driver could not {action} {self.ptx.entry}: {status.name}"
            )
        return result[-1]
