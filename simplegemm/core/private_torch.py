"""The private names of PyTorch that a call uses, each with a public way that is slower.

A PyTorch that drops one of them costs speed, and neither the import nor a result.
"""

from collections.abc import Callable
from operator import attrgetter, call
from typing import Any, TypeVar

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable)

FOUND: dict[str, bool] = {}  # by their path below `torch`


def _private(path: str, otherwise: Any) -> Any:
    try:
        found = attrgetter(path)(torch)
    except AttributeError:
        found = otherwise
    FOUND[path] = found is not otherwise
    return found


def _empty_on_gpu(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")


def _current_stream(device_index: int) -> int:
    return torch.cuda.current_stream(device_index).cuda_stream


# The first four are what torch.compile's own launch code uses.
_TensorGuards = _private("_C._dynamo.guards.TensorGuards", None)
empty_on_gpu = _private("_C._dynamo.guards._empty_strided_cuda", _empty_on_gpu)
current_device = _private("_C._cuda_getDevice", lambda: torch.cuda.current_device())
current_stream = _private("_C._cuda_getCurrentRawStream", _current_stream)
increment_versions = _private("_C._increment_version", torch.autograd.graph.increment_version)
# Without this one, kernels take every SM.
sm_carveout = _private("_C._get_sm_carveout_experimental", lambda: None)
# Without this one, every new call goes through the dispatcher, where any mode will see it.
count_dispatch_modes = _private("_C._len_torch_dispatch_stack", lambda: 1)
# Without this one, so does every call of compiled code.
is_profiling = _private("_C._autograd._profiler_enabled", lambda: True)
# Without this one, such a tensor is refused like any other that has no memory.
is_zero_tensor = _private("Tensor._is_zerotensor", lambda tensor: False)


def guard(*tensors: Tensor) -> Callable[..., bool]:
    """Tests for the same class, type, device, shape, strides, `requires_grad`, and lazy
    conjugation or negation.
    """
    if _TensorGuards is None:
        kinds, expected = list(map(type, tensors)), list(map(_facts, tensors))
        return lambda *new: list(map(type, new)) == kinds and list(map(_facts, new)) == expected
    if len(set(map(id, tensors))) < len(tensors):  # as in `gemm(X, X)`, which one guard refuses
        each = list(map(guard, tensors))
        return lambda *new: all(map(call, each, new))
    return _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def _facts(tensor: Tensor) -> tuple | None:
    try:
        tensor.data_ptr()
        layout = tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
    except RuntimeError:  # It is sparse or nested, or a transform has wrapped it.
        return None
    return (
        tensor.dtype,
        tensor.device,
        tensor.requires_grad,
        layout,
        count_dispatch_modes(),
        torch.jit.is_tracing(),
    )


def runs_while_tracing(function: Function) -> Function:
    """As `torch.compiler.assume_constant_result`, whose import of the compiler takes a second."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
