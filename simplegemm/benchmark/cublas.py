"""Direct calls to cuBLAS and cuBLASLt, for what PyTorch does not reach. NVIDIA's GPUs only."""

import ctypes
from ctypes import c_double, c_float, c_int32, c_void_p
from functools import cache
from typing import Any

import torch
from cuda.pathfinder import load_nvidia_dynamic_lib
from torch import Tensor

from ..core.dtypes import FP64, INT32, DType
from .peers import NoPeerError

# cudaDataType and cublasComputeType_t
DATA_TYPES = {
    **{torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.bfloat16: 14},
    **{torch.complex64: 4, torch.complex128: 5, torch.int8: 3, torch.int32: 10},
    **{torch.float8_e4m3fn: 28, torch.float8_e5m2: 29},
}
COMPUTE_32F, COMPUTE_64F, COMPUTE_32I, COMPUTE_TF32 = 68, 70, 72, 77


def compute_type(dtype: DType) -> int:
    return {FP64: COMPUTE_64F, INT32: COMPUTE_32I}.get(dtype.sum_type, COMPUTE_32F)


def scalar(dtype: DType, value: complex) -> ctypes.Array:
    """A real and an imaginary part. For a real type, only the first is read."""
    if dtype.sum_type == INT32:
        return (c_int32 * 2)(int(value.real))
    return ((c_double if dtype.sum_type == FP64 else c_float) * 2)(value.real, value.imag)


def address(tensor: Tensor) -> c_void_p:
    return c_void_p(tensor.data_ptr())


def call(library: str, name: str, *arguments: Any) -> None:
    if status := getattr(_load(library), library + name)(*arguments):
        raise NoPeerError(f"{library}{name} gave status {status}")


@cache
def _load(library: str) -> ctypes.CDLL:
    """The copy that PyTorch has loaded."""
    return ctypes.CDLL(load_nvidia_dynamic_lib(library).abs_path)
