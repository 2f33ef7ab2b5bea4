"""Other libraries' arrays, through DLPack. Each exchange also orders the two libraries' streams."""

import ctypes
import sys
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import DLDeviceType, to_dlpack

from ..core import private_torch

LEGACY_STREAM, PER_THREAD_STREAM, NO_STREAM = 1, 2, -1  # as the `stream` of `__dlpack__`
GPU = DLDeviceType.kDLROCM if torch.version.hip else DLDeviceType.kDLCUDA
VERSION = (1, 0)
READ_ONLY, IS_COPIED = 1, 2  # flags of a DLManagedTensorVersioned
FLAGS_OFFSET = 24  # in that struct: after the version, the manager and the deleter
VERSIONED = b"dltensor_versioned"  # the name of a capsule that holds one


def view(array: Any, is_written: bool) -> Tensor | None:
    """A tensor on the array's memory, or None if a result must be written there and cannot be."""
    kind, index = array.__dlpack_device__()
    if kind != GPU:
        capsule = _export(array)
    elif index == private_torch.current_device():
        capsule = _export(array, stream=_our_stream(index))
    else:  # A library looks up its current stream on the current device.
        with torch.cuda.device(index):
            capsule = _export(array, stream=_our_stream(index))
    if is_written and _capsule_is_valid(capsule, VERSIONED):  # PyTorch ignores these flags.
        flags = ctypes.c_uint64.from_address(_capsule_pointer(capsule, VERSIONED) + FLAGS_OFFSET)
        if flags.value & (READ_ONLY | IS_COPIED):
            return None
    return torch.from_dlpack(capsule)


def _export(array: Any, **options: Any) -> Any:
    try:
        return array.__dlpack__(max_version=VERSION, **options)
    except TypeError:  # as the protocol asks, for a library from before its versions
        return array.__dlpack__(**options)


def _our_stream(index: int) -> int:
    """As DLPack names it. PyTorch's own objects for streams take longer than a launch."""
    return private_torch.current_stream(index) or (0 if torch.version.hip else LEGACY_STREAM)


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
    kind: type = type(array)
    return _importer_of_package(kind)


@cache
def _importer_of_package(array_type: type) -> Callable[[Any], Any] | None:
    packages = (sys.modules.get(kind.__module__.partition(".")[0]) for kind in array_type.__mro__)
    return next((each.from_dlpack for each in packages if hasattr(each, "from_dlpack")), None)  # type: ignore[union-attr]


class _Export:
    """PyTorch exports only from the current device, and never to a per-thread default stream."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __dlpack_device__(self) -> tuple[int, int]:
        if not self.tensor.is_cuda:
            return self.tensor.__dlpack_device__()
        return GPU, self.tensor.get_device()

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        index = self.tensor.get_device()
        is_current = self.tensor.is_cuda and index == private_torch.current_device()
        if is_current and stream == _our_stream(index) and not options.get("copy"):
            return to_dlpack(self.tensor)  # The usual case needs no event, and no version.
        with torch.cuda.device(index):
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
