"""Builds and loads the libraries of hip/, and calls their C interface."""

import ctypes
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ..core import shipped
from ..core.dtypes import FP8
from ..core.operand import Operand
from ..core.plans import Launcher
from ..core.problem import Problem
from ..core.roles import BUFFERS
from ..jit import cache as disk_cache
from . import toolchain
from .instances import Build

IN_WHEEL = Path(__file__).parent / "sources"
SOURCES = IN_WHEEL if IN_WHEEL.is_dir() else shipped.ROOT / "hip"

# These mirror hip/interface.hpp.
TYPES = ("fp16", "bf16", "fp32", "int8", "int32", "fp64", "fp8")
MATRICES = ("a", "b", "c", "bias", "scale_a", "scale_b")
ACTIVATIONS = (None, "relu", "gelu", "gelu_tanh", "silu")


class CMatrix(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in ("row_stride", "column_stride", "batch_stride")),
        ("type", ctypes.c_int32),
    )


class CCall(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("m", "n", "k", "batch")),
        *((name, CMatrix) for name in MATRICES),
        *((name, ctypes.c_double) for name in ("alpha", "beta")),
        *((name, ctypes.c_double) for name in ("alpha_imaginary", "beta_imaginary")),
        ("signs", ctypes.c_int32 * 4),
        ("activation", ctypes.c_int32),
        ("stream", ctypes.c_void_p),
    )


@dataclass(frozen=True)
class Launch:
    """One call of an entry point, with at most one batch dimension."""

    function: str  # "gemm", "finish", "copy", "expand" or "combine"
    build: Build
    problem: Problem
    k: int | None = None  # if not the problem's: the slices of "finish", the rows of "expand"
    signs: tuple[int, ...] = ()  # for hip/complex.cpp
    only_scales: bool = False  # so an alpha of 1 leaves it nothing to do

    def bind(self) -> Launcher:
        function = getattr(load(self.build), f"simplegemm_{self.function}")
        function.argtypes, function.restype = [ctypes.POINTER(CCall)], ctypes.c_char_p
        problem = self.problem
        matrices = {name: matrix for name in MATRICES if (matrix := getattr(problem, name))}
        coefficients = problem.epilogue.alpha, problem.epilogue.beta
        template = CCall(
            m=problem.m,
            n=problem.n,
            k=problem.k if self.k is None else self.k,
            signs=self.signs,
            batch=problem.batch_count,
            activation=ACTIVATIONS.index(problem.activation),
            **{name: _describe(matrix) for name, matrix in matrices.items()},
        )

        def launch(addresses: list[int], alpha: complex, beta: complex, stream: int) -> None:
            if self.only_scales and alpha == 1:
                return
            call = CCall.from_buffer_copy(template)  # threads share the template
            for name, matrix in matrices.items():
                getattr(call, name).data = addresses[BUFFERS.index(matrix.buffer)] + matrix.offset
            alpha, beta = (each.value_in(alpha, beta) for each in coefficients)
            call.alpha, call.alpha_imaginary = alpha.real, alpha.imag
            call.beta, call.beta_imaginary = beta.real, beta.imag
            call.stream = stream
            if error := function(call):
                raise RuntimeError(f"{self} failed on {self.build.target}: {error.decode()}")

        return launch

    def __str__(self) -> str:
        size = "x".join(map(str, (*self.problem.batch, self.problem.m, self.problem.n)))
        if self.function == "gemm":
            return f"composable_kernel GEMM of {self.problem}"
        if self.function == "copy":
            return f"copy of {self.problem.a.buffer} ({size}) into the workspace"
        if self.function == "expand":
            form = "2x2 blocks" if self.k == 2 else "pairs"
            return f"expand {self.problem.a.buffer} ({size}) into real {form}"
        if self.function == "combine":
            return f"the complex epilogue, for {size}" + ", unless alpha is 1" * self.only_scales
        return f"sum of {self.k} slices and the epilogue, for {size}"


def fetch(build: Build, use: Callable[[Path], disk_cache.Loaded]) -> disk_cache.Loaded:
    """Build the library unless the disk cache has it. Needs no GPU and no HIP runtime."""
    tools = toolchain.find()
    sources = disk_cache.digest_files([SOURCES / build.source, *SOURCES.glob("*.hpp")])

    def compile_library() -> bytes:
        notice = "simplegemm is building %s for %s, once; a GEMM takes a minute or more"
        logging.getLogger("simplegemm").warning(notice, build.source, build.target)
        return tools.compile(SOURCES / build.source, build.target, dict(build.macros))

    key = f"{build} {sources} {toolchain.fingerprint(tools)}"
    return disk_cache.fetch(key, ".so", compile_library, use)


@cache
def load(build: Build) -> ctypes.CDLL:
    _share_runtime()
    return fetch(build, lambda path: ctypes.CDLL(str(path)))


def _share_runtime() -> None:
    """Let our libraries find their HIP functions in the runtime that PyTorch loaded."""
    mapped = re.search(
        r"/.*/libamdhip64[^/\n]*$", Path("/proc/self/maps").read_text(), re.MULTILINE
    )
    if mapped is None:
        raise RuntimeError("no HIP runtime is loaded; AMD GPUs need a ROCm build of PyTorch")
    ctypes.CDLL(mapped[0], ctypes.RTLD_GLOBAL)


def _describe(matrix: Operand) -> CMatrix:
    (batch_stride,) = matrix.batch_strides or (0,)
    type_name = "fp8" if matrix.dtype in FP8 else matrix.dtype.name
    return CMatrix(None, *matrix.strides, batch_stride, TYPES.index(type_name))
