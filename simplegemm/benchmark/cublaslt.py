"""The stronger peer: the fastest of the kernels that cuBLASLt's heuristic offers first.

PyTorch runs only the first, so the library is called directly. The numbers are cublasLt.h's.
"""

import ctypes
import weakref
from ctypes import byref, c_double, c_float, c_int8, c_int32, c_int64, c_size_t, c_void_p
from functools import cache, partial
from typing import Any

import torch
from cuda.pathfinder import load_nvidia_dynamic_lib
from torch import Tensor

from ..core.dtypes import FP8, FP64, INT32, Precision
from . import timing
from .cases import Case, Operands
from .check import poison
from .peers import NoPeerError
from .timing import Work

PICKS = 16
WORKSPACE_BYTES = 2**25  # what NVIDIA recommends for Hopper
AGREEMENT = 0.02  # with our checked result. It shows that the call means the same product.

DATA_TYPES = {
    **{torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.bfloat16: 14},
    **{torch.complex64: 4, torch.complex128: 5, torch.int8: 3, torch.int32: 10},
    **{torch.float8_e4m3fn: 28, torch.float8_e5m2: 29},
}
COMPUTE_32F, COMPUTE_64F, COMPUTE_32I, COMPUTE_TF32 = 68, 70, 72, 77
TRANSPOSE_A, TRANSPOSE_B, EPILOGUE, BIAS_POINTER, FAST_ACCUMULATION = 3, 4, 7, 8, 25
A_SCALE_POINTER, B_SCALE_POINTER, A_SCALE_MODE, B_SCALE_MODE = 17, 18, 31, 32
BATCH_COUNT, BATCH_STRIDE = 5, 6
MAX_WORKSPACE = 1
ONE_SCALE_A_ROW = 3
EPILOGUES = {None: (1, 4), "relu": (2, 6), "gelu_tanh": (32, 36)}  # without a bias, and with


class Pick(ctypes.Structure):
    """cublasLtMatmulHeuristicResult_t"""

    _fields_ = (
        ("algorithm", ctypes.c_uint64 * 8),
        ("workspace_bytes", c_size_t),
        ("status", c_int32),
        ("waves", c_float),
        ("reserved", c_int32 * 4),
    )


class Handle:
    """One of the library's objects, which all have a Create, a SetAttribute and a Destroy."""

    def __init__(self, kind: str, *arguments: Any) -> None:
        self.kind, self._as_parameter_ = kind, c_void_p()
        _call(f"{kind}Create", byref(self._as_parameter_), *arguments)
        weakref.finalize(self, _call, f"{kind}Destroy", self._as_parameter_).atexit = False

    def set(self, attribute: int, value: Any) -> None:
        size = c_size_t(ctypes.sizeof(value))
        _call(f"{self.kind}SetAttribute", self, attribute, byref(value), size)


class Matmul:
    """The library is column-major, so it is asked for C.T = B @ A.T: its A is our B."""

    def __init__(self, case: Case, data: Operands) -> None:
        self.data = data  # the operation holds the addresses of its bias and scales
        self.operation = _operation(case, data)
        self.a = _layout(data.a if case.layout[0] == "k" else data.a.mT)
        self.b = _layout(data.b if case.layout[1] == "k" else data.b.mT)
        self.c = _layout(data.c)
        self.alpha, self.beta = (_scalar(case, each) for each in (case.alpha, case.beta))
        self.workspace = torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device=data.c.device)

    def picks(self) -> list[Pick]:
        preference = Handle("MatmulPreference")
        preference.set(MAX_WORKSPACE, c_size_t(WORKSPACE_BYTES))
        found, count = (Pick * PICKS)(), c_int32()
        problem = _context(torch.cuda.current_device()), self.operation, self.b, self.a, self.c
        _call("MatmulAlgoGetHeuristic", *problem, self.c, preference, PICKS, found, byref(count))
        return [pick for pick in found[: count.value] if pick.status == 0]

    def work(self, pick: Pick, data: Operands) -> Work:
        return partial(self._launch, pick, data)

    def _launch(self, pick: Pick, data: Operands) -> None:
        c = _address(data.c), self.c
        _call(
            "Matmul",
            *(_context(data.c.get_device()), self.operation),
            *(self.alpha, _address(data.b), self.b, _address(data.a), self.a),
            *(self.beta, *c, *c),
            *(pick.algorithm, _address(self.workspace), c_size_t(WORKSPACE_BYTES)),
            c_void_p(torch.cuda.current_stream().cuda_stream),
        )


def fastest(case: Case, data: Operands) -> "partial[Work]":
    """Gives the call for any copy of `data`. Raises NoPeerError if the library has none."""
    matmul = Matmul(case, data)
    picks = matmul.picks()
    if not picks:
        raise NoPeerError("cuBLASLt offers no kernel")
    scratch = data._replace(c=data.c.clone())
    times = timing.screen({index: matmul.work(pick, scratch) for index, pick in enumerate(picks)})
    best = partial(matmul.work, picks[min(times, key=times.__getitem__)])

    ours = data._replace(c=data.c.clone())
    scratch.c.copy_(data.c) if case.beta else poison(scratch.c)
    case.ours(ours)()
    best(scratch)()
    wide = torch.promote_types(data.c.dtype, torch.float32)
    theirs, right = scratch.c.to(wide), ours.c.to(wide)
    if not (theirs - right).norm() <= AGREEMENT * right.norm():
        raise NoPeerError("cuBLASLt's result is not the product")
    return best


def _operation(case: Case, data: Operands) -> Handle:
    if case.activation not in EPILOGUES or (case.scales and case.dtype not in FP8):
        raise NoPeerError("cuBLASLt has no such epilogue")
    sums = case.dtype.sum_type
    compute = {FP64: COMPUTE_64F, INT32: COMPUTE_32I}.get(sums, COMPUTE_32F)
    scalars = DATA_TYPES[case.dtype.torch if case.dtype.is_complex else sums.torch]
    operation = Handle(
        "MatmulDesc", COMPUTE_TF32 if case.precision == Precision.TF32 else compute, scalars
    )
    operation.set(TRANSPOSE_A, c_int32(case.layout[1] == "k"))
    operation.set(TRANSPOSE_B, c_int32(case.layout[0] != "k"))
    operation.set(EPILOGUE, c_int32(EPILOGUES[case.activation][case.bias]))
    if case.precision == Precision.FAST:
        operation.set(FAST_ACCUMULATION, c_int8(1))
    vectors = {
        BIAS_POINTER: data.bias,
        A_SCALE_POINTER: data.scale_b,
        B_SCALE_POINTER: data.scale_a,
    }
    for attribute, vector in vectors.items():
        if vector is not None:
            operation.set(attribute, _address(vector))
    if case.scales == "row":
        operation.set(A_SCALE_MODE, c_int32(ONE_SCALE_A_ROW))
        operation.set(B_SCALE_MODE, c_int32(ONE_SCALE_A_ROW))
    return operation


def _layout(contiguous: Tensor) -> Handle:
    """Its rows are the library's columns."""
    *batch, columns, rows = contiguous.shape
    layout = Handle(
        "MatrixLayout", DATA_TYPES[contiguous.dtype], *map(c_int64, (rows, columns, rows))
    )
    if batch:
        layout.set(BATCH_COUNT, c_int32(batch[0]))
        layout.set(BATCH_STRIDE, c_int64(rows * columns))
    return layout


def _scalar(case: Case, value: complex) -> ctypes.Array:
    """A real and an imaginary part. For a real type, only the first is read."""
    if case.dtype.sum_type == INT32:
        return (c_int32 * 2)(int(value.real))
    return ((c_double if case.dtype.sum_type == FP64 else c_float) * 2)(value.real, value.imag)


def _address(tensor: Tensor) -> c_void_p:
    return c_void_p(tensor.data_ptr())


@cache
def _context(device_index: int) -> Handle:
    return Handle("")


@cache
def _library() -> ctypes.CDLL:
    """The copy that PyTorch has loaded."""
    return ctypes.CDLL(load_nvidia_dynamic_lib("cublasLt").abs_path)


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), f"cublasLt{name}")(*arguments):
        raise NoPeerError(f"cublasLt{name} gave status {status}")
