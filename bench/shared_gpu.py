"""Times products while another stream's kernel holds some SMs, as a collective does in DDP.

python bench/shared_gpu.py --json shared.json
"""

import ctypes
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from cuda.bindings import driver, nvrtc

from simplegemm.benchmark import timing
from simplegemm.benchmark.cases import Case
from simplegemm.benchmark.check import WrongResultError, poison
from simplegemm.cli.info import versions
from simplegemm.cli.output import check_outputs, print_table
from simplegemm.cli.prepare import compile_plans
from simplegemm.core.device import describe
from simplegemm.core.documents import Format
from simplegemm.core.dtypes import BF16

FORMAT = Format("simplegemm-shared-gpu", 1)
SHAPES = ["8192x8192x8192", "4096x4096x4096", "2400x4096x4096"]
LAUNCHES, ROUNDS = 3, 4
HOLDER = """
extern "C" __global__ void hold(volatile int* is_released, int* timeouts) {
    const long long start = clock64(), limit = 2000000000;  // about a second
    while (!*is_released) {
        __nanosleep(2000);
        if (clock64() - start > limit) { atomicAdd(timeouts, 1); return; }
    }
}
"""


def checked(result: tuple) -> Any:
    status, *values = result
    if status:
        raise RuntimeError(f"CUDA reported {status!r}")
    return values[0] if values else None


def compile_holder(architecture: str) -> bytes:
    program = checked(nvrtc.nvrtcCreateProgram(HOLDER.encode(), b"hold.cu", 0, [], []))
    checked(nvrtc.nvrtcCompileProgram(program, 1, [f"-arch={architecture}".encode()]))
    cubin = b" " * checked(nvrtc.nvrtcGetCUBINSize(program))
    checked(nvrtc.nvrtcGetCUBIN(program, cubin))
    return cubin


@cache
def holder() -> tuple[Any, int]:
    """The kernel and its shared memory: all there is, so that each block has an SM to itself."""
    gpu = describe(torch.cuda.current_device())
    module = checked(driver.cuModuleLoadData(compile_holder("sm_{}{}".format(*gpu.capability))))
    kernel = checked(driver.cuModuleGetFunction(module, b"hold"))
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    checked(driver.cuFuncSetAttribute(kernel, limit, gpu.shared_memory))
    return kernel, gpu.shared_memory


@contextmanager
def holding(sms: int) -> Iterator[None]:
    """Until the work queued inside has ended."""
    is_released, timeouts = torch.zeros(2, 1, dtype=torch.int32, device="cuda")
    # Loading a kernel would wait for the holder, so each one must have run before.
    is_released.fill_(0)
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    if sms:
        kernel, shared_bytes = holder()
        arguments = (is_released.data_ptr(), timeouts.data_ptr()), (ctypes.c_void_p,) * 2
        shape, stream = (sms, 1, 1, 1, 1, 1), torch.cuda.Stream().cuda_stream
        checked(driver.cuLaunchKernel(kernel, *shape, shared_bytes, stream, arguments, 0))
    torch.cuda._sleep(timing.FIRST_SPIN_CYCLES)  # the holder settles, and the host gets ahead
    yield
    is_released.fill_(1)
    torch.cuda.synchronize()
    if timeouts.item():
        raise RuntimeError(f"the work did not end while {sms} SMs were held")


def time_beside_holder(work: timing.Work, sms: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    time.sleep(timing.REST_SECONDS)
    with holding(sms):
        start.record()
        for _ in range(LAUNCHES):
            work()
        end.record()
    return 1000 * start.elapsed_time(end) / LAUNCHES


def measure(case: Case, held: list[int]) -> Iterator[dict[str, Any]]:
    data = case.operands()
    works = case.ours(data), case.peer(data)
    works[1]()
    case.verify(data)
    alone = data.c.clone()
    for sms in held:
        poison(data.c)
        with holding(sms):
            works[0]()
        if not torch.equal(data.c, alone):
            raise WrongResultError(f"{case} gives other bits with {sms} SMs held")
        samples: tuple[list[float], ...] = [], []
        for which in timing.turns(len(works), ROUNDS):
            samples[which].append(time_beside_holder(works[which], sms))
        ours, peer = map(statistics.median, samples)
        yield {"problem": str(case), "held_sms": sms, "ours_us": ours, "peer_us": peer}


def main(
    shapes: Annotated[list[str] | None, typer.Argument(help="Each MxNxK, in bf16.")] = None,
    held: Annotated[list[int] | None, typer.Option(min=0, help="SMs. Default: 0, 8, 16.")] = None,
    json: Path | None = None,
) -> None:
    """Time our kernels and cuBLAS while another stream's kernel holds some SMs."""
    check_outputs(None, json)
    gpu, held = describe(torch.cuda.current_device()), held or [0, 8, 16]
    if max(held) >= gpu.sms:
        raise typer.BadParameter(f"{gpu.name} has {gpu.sms} SMs; leave some free")
    cases = [Case(BF16, *map(int, shape.split("x", 2))) for shape in shapes or SHAPES]
    compile_plans((case.plan() for case in cases), gpu.target)
    rows = [row for case in cases for row in measure(case, held)]
    ratios = [row["peer_us"] / row["ours_us"] for row in rows]
    lines = (
        (
            row["problem"],
            row["held_sms"],
            f"{row['ours_us']:.1f}",
            f"{row['peer_us']:.1f}",
            f"{x:.3f}",
        )
        for row, x in zip(rows, ratios, strict=True)
    )
    print_table(gpu.name, ["problem", "SMs held", "our us", "cuBLAS us", "cuBLAS / ours"], lines)
    for sms in held:
        alike = (x for row, x in zip(rows, ratios, strict=True) if row["held_sms"] == sms)
        print(f"With {sms} SMs held, the geometric mean is {statistics.geometric_mean(alike):.3f}")
    if json:
        FORMAT.write(json, {"gpu": gpu.name, "versions": versions(), "rows": rows})


if __name__ == "__main__":
    typer.run(main)
