"""Other libraries' arrays, through DLPack. Each exchange also orders the two libraries' streams."""

import ctypes
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

PER_THREAD_STREAM, NO_STREAM = 2, -1  # as the `stream` of `__dlpack__`
READ_ONLY, IS_COPIED = 1, 2  # flags of a DLManagedTensorVersioned
FLAGS_OFFSET = 24  # in that struct: after the version, the manager and the deleter
VERSIONED = b"dltensor_versioned"  # the name of a capsule that holds one


def view(array: Any) -> tuple[Tensor, bool]:
    """A tensor on the array's memory, and whether a result may be written into it."""
    imported = _Import(array)
    return torch.from_dlpack(imported), not imported.flags & (READ_ONLY | IS_COPIED)


def as_kind_of(array: Any, tensor: Tensor) -> Any:
    """An array of the same library, or the tensor itself if that library cannot take one."""
    from_dlpack = _importer(array)
    return from_dlpack(_Export(tensor)) if from_dlpack else tensor


def make_libraries_wait(arrays: Iterable[Any], device: torch.device) -> None:
    """Have each array's library queue its next work on this GPU after our stream's."""
    for array in {type(each): each for each in arrays}.values():
        if _importer(array):  # Any library can take this type, whatever the result's is.
            as_kind_of(array, torch.empty(1, dtype=torch.float32, device=device))
        else:  # Nothing tells us its stream.
            torch.cuda.current_stream(device).synchronize()


def _importer(array: Any) -> Callable[[Any], Any] | None:
    if hasattr(array, "__array_namespace__"):
        return array.__array_namespace__().from_dlpack
    packages = (sys.modules.get(kind.__module__.partition(".")[0]) for kind in type(array).__mro__)
    return next((each.from_dlpack for each in packages if hasattr(each, "from_dlpack")), None)  # type: ignore[union-attr]


class _Import:
    """Reads the flags of the capsule as it passes, since PyTorch ignores them."""

    def __init__(self, array: Any) -> None:
        self.array, self.flags = array, 0
        self.__dlpack_device__ = array.__dlpack_device__

    def __dlpack__(self, **options: Any) -> Any:
        # A library looks up its current stream on the current device.
        index = -1 if options.get("stream") is None else self.__dlpack_device__()[1]
        with torch.cuda.device(index):
            capsule = self.array.__dlpack__(**options)
        if _capsule_is_valid(capsule, VERSIONED):
            flags = _capsule_pointer(capsule, VERSIONED) + FLAGS_OFFSET
            self.flags = ctypes.c_uint64.from_address(flags).value
        return capsule


class _Export:
    """PyTorch exports only from the current device, and never to a per-thread default stream."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.__dlpack_device__ = tensor.__dlpack_device__

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        with torch.cuda.device(self.tensor.get_device()):
            if stream == PER_THREAD_STREAM:
                torch.cuda.ExternalStream(stream).wait_stream(torch.cuda.current_stream())
                stream = NO_STREAM
            return self.tensor.__dlpack__(stream=stream, **options)


def _capsule_function(name: str, result: type) -> Callable[[Any, bytes], int]:
    """A prototype of our own: those on `ctypes.pythonapi` are shared with the whole program."""
    prototype = ctypes.PYFUNCTYPE(result, ctypes.py_object, ctypes.c_char_p)
    return prototype((name, ctypes.pythonapi))


_capsule_is_valid = _capsule_function("PyCapsule_IsValid", ctypes.c_int)
_capsule_pointer = _capsule_function("PyCapsule_GetPointer", ctypes.c_void_p)
