"""What a call costs besides its kernel: host time, memory, and the first call's compile."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial

import torch

from ..core.dtypes import FP16
from ..frontend import api
from . import timing
from .cases import Case
from .timing import Work

TINY_SIZE = 64  # its kernel ends before the next call, so the host never waits for the GPU
LARGE_SIZE = 8192


def cases() -> tuple[Case, Case]:
    return _cube(TINY_SIZE), _cube(LARGE_SIZE)


def repeated_call() -> dict[str, float]:
    tiny, large = cases()
    data = tiny.operands()
    tiny.verify(data)
    tiny.peer(data)()
    return {
        "host_us": timing.host_time(partial(api.gemm, *data[:3])),
        "torch_host_us": timing.host_time(tiny.peer(data)),
        "extra_bytes": extra_memory(large.ours(large.operands())),
    }


def extra_memory(work: Work) -> int:
    """The most bytes that one call holds in torch's allocator, which serves all its workspace."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before


def cold_call() -> dict[str, float]:
    """The first call in a new process with an empty kernel cache."""
    script = f"import sys, {__name__} as here; print(here.first_call_seconds(int(sys.argv[1])))"
    with tempfile.TemporaryDirectory() as empty:
        start = time.perf_counter()
        child = subprocess.run(
            [sys.executable, "-c", script, str(torch.cuda.current_device())],
            env=os.environ | {"SIMPLEGEMM_CACHE_DIR": empty},
            capture_output=True,
            text=True,
        )
        whole = time.perf_counter() - start
    if child.returncode:
        cause = child.stderr.strip().rpartition("\n")[2] or f"exit status {child.returncode}"
        raise RuntimeError(f"the cold first call failed: {cause}")
    return {"cold_call_s": float(child.stdout.split()[-1]), "cold_process_s": whole}


def first_call_seconds(device_index: int) -> float:
    """Loading the compiler, compiling and running; CUDA has started by then."""
    torch.cuda.set_device(device_index)
    case = _cube(LARGE_SIZE)
    work = case.ours(case.operands())
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def _cube(size: int) -> Case:
    return Case(FP16, size, size, size)
