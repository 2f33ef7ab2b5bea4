"""The stronger peer: the fastest of the kernels that cuBLASLt's heuristic offers first.

PyTorch runs only the first, so the library is called directly. The numbers are cublasLt.h's.
"""

import ctypes
import weakref
from ctypes import byref, c_float, c_int8, c_int32, c_int64, c_size_t, c_void_p
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ..core.dtypes import FP8, Precision
from . import timing
from .cases import Case, Operands
from .check import poison
from .cublas import COMPUTE_TF32, DATA_TYPES, address, call, compute_type, scalar
from .peers import NoPeerError
from .timing import Work

PICKS = 16
WORKSPACE_BYTES = 2**25  # what NVIDIA recommends for Hopper
AGREEMENT = 0.02  # with our checked result. It shows that the call means the same product.

TRANSPOSE_A, TRANSPOSE_B, EPILOGUE, BIAS_POINTER, FAST_ACCUMULATION = 3, 4, 7, 8, 25
A_SCALE_POINTER, B_SCALE_POINTER, A_SCALE_MODE, B_SCALE_MODE = 17, 18, 31, 32
BATCH_COUNT, BATCH_STRIDE = 5, 6
MAX_WORKSPACE = 1
ONE_SCALE_A_ROW = 3
EPILOGUES = {None: (1, 4), "relu": (2, 6), "gelu_tanh": (32, 36)}  # without a bias, and with

_call = partial(call, "cublasLt")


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
        self.alpha, self.beta = (scalar(case.dtype, each) for each in (case.alpha, case.beta))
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
        c = address(data.c), self.c
        _call(
            "Matmul",
            *(_context(data.c.get_device()), self.operation),
            *(self.alpha, address(data.b), self.b, address(data.a), self.a),
            *(self.beta, *c, *c),
            *(pick.algorithm, address(self.workspace), c_size_t(WORKSPACE_BYTES)),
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
    if case.beta:
        scratch.c.copy_(data.c)
    else:
        poison(scratch.c)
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
    dtype = case.dtype
    compute = COMPUTE_TF32 if case.precision == Precision.TF32 else compute_type(dtype)
    scalars = dtype if dtype.is_complex else dtype.sum_type
    operation = Handle("MatmulDesc", compute, DATA_TYPES[scalars.torch])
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
            operation.set(attribute, address(vector))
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


@cache
def _context(device_index: int) -> Handle:
    return Handle("")
