"""Between the caller's arrays (torch, NumPy, DLPack; host or GPU) and torch tensors on a GPU."""

import sys
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.dtypes import DType
from ..core.roles import ROLES

Tensors = dict[str, Tensor]  # those that a call gave, by role


def as_tensors(A: Any, B: Any, C: Any, *others: Any) -> Tensors:
    """Views of the same memory, except for negative strides, which torch lacks."""
    if isinstance(C, np.ndarray) and not C.flags.writeable:
        raise ValueError("C is read-only; pass a writable array, or None")
    if type(C).__module__.startswith("jax"):
        raise TypeError("C is a JAX array, which cannot be written; pass None and use the result")
    given = zip(ROLES, (A, B, C, *others), strict=False)
    return {
        name: _as_tensor(name, array)
        for name, array in given
        if array is not None or name in ("A", "B")
    }


def _as_tensor(name: str, array: Any) -> Tensor:
    if isinstance(array, Tensor):
        if array.layout != torch.strided or array.is_nested:
            raise TypeError(f"{name} is a sparse or nested tensor; pass a dense one")
        if torch._C._functorch.is_functorch_wrapped_tensor(array):
            raise TypeError(f"{name} is inside a torch.func transform; call gemm outside it")
        return array.resolve_neg()
    if backwards := _backward_axes(array):
        return _view(name, _reverse(array, backwards)).flip(backwards)
    return _view(name, array)


def _view(name: str, array: Any) -> Tensor:
    if not hasattr(array, "__dlpack__"):
        kind = type(array).__name__
        raise TypeError(f"{name} is a {kind}; pass a torch tensor, a NumPy array or a DLPack array")
    try:
        if not isinstance(array, np.ndarray):
            return torch.from_dlpack(array)
        # NumPy has bf16 and fp8 only through ml_dtypes, which torch does not read: pass the bits.
        dtype = getattr(torch, array.dtype.name)
        if dtype.is_complex:
            bits = array
        else:
            bits = array.view(np.dtype(f"i{array.itemsize}").newbyteorder(array.dtype.byteorder))
        with warnings.catch_warnings(action="ignore"):  # torch warns of read-only arrays
            return torch.from_numpy(bits).view(dtype)
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
        dtype = getattr(array, "dtype", "unknown")
        raise TypeError(f"{name}, of type {dtype}, cannot be used as a tensor: {error}") from None


def _backward_axes(array: Any) -> list[int]:
    return [axis for axis, stride in enumerate(getattr(array, "strides", ())) if stride < 0]


def _reverse(array: Any, axes: list[int]) -> Any:
    return array[tuple(slice(None, None, -1 if axis in axes else 1) for axis in range(array.ndim))]


def upload(tensors: Tensors, reads_c: bool) -> Tensors:
    def on_gpu(name: str, tensor: Tensor) -> Tensor:
        is_read = reads_c or name != "C"
        return tensor.detach().cuda() if is_read else torch.empty_like(tensor, device="cuda")

    return {name: on_gpu(name, tensor) for name, tensor in tensors.items()}


def as_uploaded(tensors: Tensors) -> Tensors:
    """Untouched host memory with the strides and alignment that `upload` would give."""
    return {name: torch.empty_like(tensor) for name, tensor in tensors.items()}


def check_result_type(A: Any, C: Any, dtype: DType) -> None:
    """A new C is the same kind of array as A, which NumPy cannot be for every type."""
    if C is None and isinstance(A, np.ndarray):
        try:
            _numpy_dtype(dtype.torch)
        except TypeError:
            raise TypeError(f"NumPy has no {dtype}; import ml_dtypes, or pass out_dtype") from None


def deliver(result: Tensor, A: Any, C: Any, tensors: Tensors) -> Any:
    """Put the result into the caller's C, or into a new array of A's kind."""
    if C is None:
        return _as_kind_of(A, result.to(tensors["A"].device))
    with torch.no_grad():
        if backwards := _backward_axes(C):
            _view("C", _reverse(C, backwards)).copy_(result.flip(backwards))
        elif isinstance(C, Tensor):
            C.copy_(result)
        elif result is not tensors["C"]:
            tensors["C"].copy_(result)
    if tensors["A"].is_cuda:
        _as_kind_of(C, result)  # DLPack's handshake makes the library's own stream wait for ours
    return C


def _as_kind_of(array: Any, tensor: Tensor) -> Any:
    if isinstance(array, Tensor):
        return tensor
    if isinstance(array, np.ndarray):
        if tensor.is_complex():
            return tensor.numpy()
        bits = tensor.view(getattr(torch, f"int{8 * tensor.element_size()}"))
        return bits.numpy().view(_numpy_dtype(tensor.dtype))
    if hasattr(array, "__array_namespace__"):
        return array.__array_namespace__().from_dlpack(tensor)
    library = sys.modules.get(type(array).__module__.partition(".")[0])
    return getattr(library, "from_dlpack", lambda result: result)(tensor)


def _numpy_dtype(dtype: torch.dtype) -> np.dtype:
    return np.dtype(str(dtype).removeprefix("torch."))
