"""Repeats a call on CuPy's arrays without DLPack, whose exchanges take longer than the launch."""

import sys
from collections.abc import Hashable
from typing import Any

import torch

from ..core import private_torch
from ..core.operand import VECTOR_BYTES
from ..core.problem import Problem
from ..core.roles import ARRAYS
from . import calls
from .arrays import Tensors
from .calls import AT_C, AT_WORKSPACE, NO_ADDRESSES, Call
from .operands import Options, check_coefficients


def repeat(arrays: tuple, alpha: complex, beta: complex, options: Hashable) -> Any:
    """Launch and return C, if a call like this one is remembered."""
    addresses = NO_ADDRESSES.copy()
    if not (found := calls.of_cupy.get(_key(arrays, alpha + beta, options, addresses))):
        return None
    (call, shape, dtype), cupy = found, sys.modules["cupy"]
    stream = private_torch.current_stream(call.device_index)
    if private_torch.current_device() != call.device_index:
        return None
    if call.is_exact:
        check_coefficients(call.output, alpha, beta)
    if (c := arrays[AT_C]) is None:
        c = cupy.ndarray(shape, dtype)
        addresses[AT_C] = c.data.ptr
    elif any(least < addresses[AT_C] - addresses[x] < most for x, least, most in call.meetings):
        return None  # They may overlap, which the usual path looks into.
    if call.workspace_bytes:
        workspace = private_torch.empty_on_gpu((call.workspace_bytes,), (1,), torch.uint8)
        addresses[AT_WORKSPACE] = workspace.data_ptr()
    if (theirs := cupy.cuda.get_current_stream().ptr) == stream:
        call.launch(addresses, alpha, beta, stream)
        return c
    event, runtime = cupy.cuda.Event(disable_timing=True), cupy.cuda.runtime
    runtime.eventRecord(event.ptr, theirs)
    runtime.streamWaitEvent(stream, event.ptr)
    call.launch(addresses, alpha, beta, stream)
    runtime.eventRecord(event.ptr, stream)
    runtime.streamWaitEvent(theirs, event.ptr)
    return c


def can_remember(arrays: tuple, scalar: complex, options: Hashable) -> bool:
    """Whether the arrays are all CuPy's, and the call is new. `scalar` is alpha plus beta."""
    key = _key(arrays, scalar, options, NO_ADDRESSES.copy())
    return key is not None and key not in calls.of_cupy


def remember(
    arrays: tuple,
    scalar: complex,
    options: Hashable,
    problem: Problem,
    tensors: Tensors,
    result: Any,
) -> None:
    """After a call that ran `problem` on `tensors`."""
    addresses = NO_ADDRESSES.copy()
    key = _key(arrays, scalar, options, addresses)
    if any(addresses[ARRAYS.index(name)] != each.data_ptr() for name, each in tensors.items()):
        return  # An array with negative strides was copied.
    if len(calls.of_cupy) >= calls.MAX_REMEMBERED_SHAPES:
        calls.of_cupy.clear()
    config = options.config if isinstance(options, Options) else None
    call = Call(*calls.bind(problem, tensors["A"].get_device(), config), tensors)
    calls.of_cupy[key] = call, result.shape, result.dtype


def _key(arrays: tuple, scalar: complex, options: Hashable, addresses: list[int]) -> tuple | None:
    """All that a plan depends on, or None if an array is not CuPy's. It fills in `addresses`."""
    if type(arrays[0]) is not getattr(sys.modules.get("cupy"), "ndarray", None):
        return None
    facts: list = [options, type(scalar), private_torch.sm_carveout()]
    for at, array in enumerate(arrays):
        if type(array) is type(arrays[0]):
            memory = array.data
            addresses[at] = memory.ptr
            misalignment = addresses[at] % VECTOR_BYTES
            facts += at, array.shape, array.strides, array.dtype, memory.device_id, misalignment
        elif array is not None:
            return None
    try:
        hash(options)
    except TypeError:  # a bad argument, which the usual path will name
        return None
    return tuple(facts)
