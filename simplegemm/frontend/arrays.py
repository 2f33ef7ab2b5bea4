"""Between the caller's arrays (torch, NumPy, DLPack; host or GPU) and torch tensors on a GPU."""

import warnings
from collections.abc import Callable
from types import NoneType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.dtypes import DType
from ..core.private_torch import is_zero_tensor
from ..core.roles import ARRAYS
from . import dlpack
from .storage import check_storage

Tensors = dict[str, Tensor]  # those that a call gave, by role


def as_tensors(A: Any, B: Any, C: Any, *others: Any) -> Tensors:
    """Views of the same memory, except for negative strides, which torch lacks."""
    if C is not None and type(C).__module__.startswith("jax"):
        raise TypeError("C is a JAX array, which cannot be written; pass None and use the result")
    given = zip(ARRAYS, (A, B, C, *others), strict=False)
    return {
        name: _as_tensor(name, array)
        for name, array in given
        if array is not None or name in ("A", "B")
    }


def _as_tensor(name: str, array: Any) -> Tensor:
    if isinstance(array, Tensor):
        return _materialized(name, array)
    if backwards := _backward_axes(array):
        return _view(name, _reverse(array, backwards)).flip(backwards)
    return _view(name, array)


def _materialized(name: str, tensor: Tensor) -> Tensor:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} is a sparse or nested tensor; pass a dense one")
    if is_zero_tensor(tensor):  # Autograd passes these for gradients that it knows to be zero.
        if name == "C":
            raise ValueError("C is an immutable zero tensor; pass torch.zeros, or None")
        return tensor.clone()
    if tensor.is_neg():  # The copy would read it before the call is checked.
        check_storage(name, tensor)
    return tensor.resolve_neg()


def _view(name: str, array: Any) -> Tensor:
    if not hasattr(array, "__dlpack__"):
        kind = type(array).__name__
        raise TypeError(f"{name} is a {kind}; pass a torch tensor, a NumPy array or a DLPack array")
    try:
        view = _view_of_numpy if isinstance(array, np.ndarray) else dlpack.view
        tensor = view(array, name == "C")
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
        dtype = getattr(array, "dtype", "unknown")
        raise TypeError(f"{name}, of type {dtype}, cannot be used as a tensor: {error}") from None
    if tensor is None:
        raise ValueError("C is read-only; pass a writable array, or None")
    return tensor


def _view_of_numpy(array: np.ndarray, is_written: bool) -> Tensor | None:
    """NumPy has bf16 and fp8 only through ml_dtypes, which torch does not read: pass the bits."""
    if is_written and not array.flags.writeable:
        return None
    dtype = getattr(torch, array.dtype.name)
    if dtype.is_complex:
        bits = array
    else:
        bits = array.view(np.dtype(f"i{array.itemsize}").newbyteorder(array.dtype.byteorder))
    with warnings.catch_warnings(action="ignore"):  # torch warns of read-only arrays
        return torch.from_numpy(bits).view(dtype)


def _backward_axes(array: Any) -> list[int]:
    strides = getattr(array, "strides", None) or (0,)
    return [axis for axis, stride in enumerate(strides) if stride < 0] if min(strides) < 0 else []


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


def deliver(result: Tensor, arrays: tuple, tensors: Tensors) -> Any:
    """Put the result into the caller's C, or into a new array of A's kind."""
    A, C, is_on_gpu = arrays[0], arrays[2], tensors["A"].is_cuda
    if C is None:
        result = _as_kind_of(A, result if is_on_gpu else result.to(tensors["A"].device))
    elif isinstance(C, Tensor):
        _copy_into(C, C, result)
    elif result is not tensors["C"] or _backward_axes(C):
        _copy_into(C, tensors["C"], result)
    # Inputs count too: their library may overwrite or free them next. One that has just taken the
    # result already waits.
    if is_on_gpu and not {NoneType, type(result)}.issuperset(map(type, arrays)):
        foreign = [x for x in arrays if not isinstance(x, (NoneType, Tensor, type(result)))]
        dlpack.make_libraries_wait(foreign, tensors["A"].device)
    return result if C is None else C


@torch.no_grad()
def _copy_into(C: Any, tensor: Tensor, result: Tensor) -> None:
    if backwards := _backward_axes(C):
        _view("C", _reverse(C, backwards)).copy_(result.flip(backwards))
    else:
        tensor.copy_(result)


def through_tensors(multiply: Callable[[Tensor, Tensor], Tensor], A: Any, B: Any) -> Any:
    """`multiply(A, B)` for arrays of any library. The result is of A's kind."""
    a, b = _as_tensor("A", A), _as_tensor("B", B)
    if not isinstance(A, Tensor) and b.requires_grad and torch.is_grad_enabled():
        raise TypeError(
            f"B requires a gradient, which a result of A's kind, {type(A).__name__}, cannot "
            "record; pass A as a torch tensor, or detach B"
        )
    result = deliver(multiply(a, b), (A, B, None), {"A": a})
    return result[()] if isinstance(result, np.ndarray) and not result.ndim else result


def _as_kind_of(array: Any, tensor: Tensor) -> Any:
    if isinstance(array, Tensor):
        return tensor
    if isinstance(array, np.ndarray):
        if tensor.is_complex():
            return tensor.numpy()
        bits = tensor.view(getattr(torch, f"int{8 * tensor.element_size()}"))
        return bits.numpy().view(_numpy_dtype(tensor.dtype))
    return dlpack.as_kind_of(array, tensor)


def _numpy_dtype(dtype: torch.dtype) -> np.dtype:
    return np.dtype(str(dtype).removeprefix("torch."))
