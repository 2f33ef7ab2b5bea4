"""Compiles a step through the library's kernel cache, and calls it on tensors."""

import importlib
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute

from ..core.device import SHARED_MEMORY, Device, describe
from ..core.problem import MAX_SIZE, VECTOR_BYTES
from ..jit import kernels
from ..jit.cache import digest_files
from ..kernels.common import ceil_div, pointer
from . import STEPS
from .common import Tiling


def module_of(step: int) -> ModuleType:
    if step not in range(1, len(STEPS) + 1):
        raise ValueError(f"step is {step!r}; it must be from 1 to {len(STEPS)}")
    return importlib.import_module(f".step{step:02}_{STEPS[step - 1]}", __package__)


@dataclass(frozen=True)
class StepSpec:
    module: str  # that defines the kernel
    tiling: Tiling
    sources: str  # their digest, so that an edited step compiles again
    kernel_class = ".ladder.launch.StepKernel"
    turing = False


@cache
def specs(step: int) -> tuple[Any, ...]:
    """One for each of the step's tilings."""
    module, sources = module_of(step), digest_files(Path(__file__).parent.glob("*.py"))
    return tuple(StepSpec(module.kernel.__module__, tiling, sources) for tiling in module.TILINGS)


class StepKernel:
    shared_bytes = 0  # the DSL adds up what the step allocates

    def __init__(self, spec: StepSpec, capability: tuple[int, int]) -> None:
        self.step, self.tiling = importlib.import_module(spec.module), spec.tiling

    @cute.jit
    def __call__(
        self,
        a: Int64,
        b: Int64,
        c: Int64,
        m: Int32,
        n: Int32,
        k: Int32,
        alpha: Float32,
        beta: Float32,
        stream: CUstream,
    ) -> None:
        t, matrices = self.tiling, (_matrix(a, m, k), _matrix(b, n, k), _matrix(c, m, n))
        self.step.kernel(*matrices, alpha, beta, t).launch(
            grid=(ceil_div(m, t.m) * ceil_div(n, t.n), 1, 1),
            block=(t.threads, 1, 1),
            stream=stream,
        )


def _matrix(address: Int64, rows: Int32, columns: Int32) -> cute.Tensor:
    layout = cute.make_layout((rows, columns), stride=(Int64(columns), 1))
    return cute.make_tensor(pointer(Float32, address), layout)


def check_device(device: Device) -> None:
    if device.capability < (8, 0) or device.capability not in SHARED_MEMORY:
        raise ValueError(
            f"the ladder needs an NVIDIA GPU that the CuTe DSL compiles for, from sm_80 on; "
            f"{device.name} is {device.target}"
        )


def gemm(
    spec: Any, a: torch.Tensor, b: torch.Tensor, c: torch.Tensor, alpha: float = 1, beta: float = 0
) -> None:
    """C = alpha * A @ B.T + beta * C, with one of a step's `specs`."""
    for name, x in zip("ABC", (a, b, c), strict=True):
        is_plain = x.dim() == 2 and x.is_contiguous() and x.data_ptr() % VECTOR_BYTES == 0
        if x.dtype != torch.float32 or not is_plain or not x.is_cuda or x.device != c.device:
            raise ValueError(f"{name} must be a contiguous, aligned fp32 matrix on C's GPU")
    (m, k), n = a.shape, b.shape[0]
    if b.shape[1] != k or c.shape != (m, n) or max(m, n, k) > MAX_SIZE:
        shapes = ", ".join("x".join(map(str, x.shape)) for x in (a, b, c))
        raise ValueError(f"A, B and C are {shapes}; they must be MxK, NxK and MxN, each below 2^31")
    device = describe(c.device.index)
    check_device(device)
    if c.numel():
        with torch.cuda.device(c.device):
            addresses, stream = (x.data_ptr() for x in (a, b, c)), torch.cuda.current_stream()
            kernel = kernels.get(spec, device.target)
            kernel(*addresses, m, n, k, float(alpha), float(beta), stream.cuda_stream)
