"""Rates from times, and the card's peak."""

import math
from functools import cache

import pynvml
import torch

from ..core.device import Device, describe
from ..core.dtypes import Precision
from ..core.problem import ceil_div
from . import nvml
from .cases import Case
from .check import WrongResultError

# Dense FLOPs that one SM can do in a clock, by compute capability. Turing, sm_86, Ada and sm_120
# are missing because their rate depends on the product: GeForce cards sum in fp32 at half speed.
FLOPS_PER_CLOCK = {
    (8, 0): {"16-bit": 2048, "8-bit": 4096, "tf32": 1024, "fp32": 128, "fp64": 128},
    (9, 0): {"16-bit": 4096, "8-bit": 8192, "tf32": 2048, "fp32": 256, "fp64": 256},
    (10, 0): {"16-bit": 8192, "8-bit": 16384, "tf32": 4096, "fp32": 256, "fp64": 128},
}
CAPPED_MODELS = {"H20", "H20-3e"}  # sold with slower tensor cores than their architecture has


def tflops(flops: int, microseconds: float) -> float:
    return flops / microseconds / 1e6


def gigabytes_per_second(size: int, microseconds: float) -> float:
    return size / microseconds / 1e3


def tile_traffic(case: Case, blk_m: int, blk_n: int) -> int:
    """Bytes that the tiles load and store in one launch, whichever cache serves them."""
    rows = case.m * ceil_div(case.n, blk_n) + case.n * ceil_div(case.m, blk_m)
    return case.batch * (rows * case.k * case.dtype.size + case.m * case.n * case.output.size)


def minimum_traffic(case: Case) -> int:
    """Bytes that cross the memory bus if each element does so once."""
    return tile_traffic(case, case.m, case.n)


def peak_tflops(case: Case, device: Device, megahertz: int | None) -> float | None:
    """None where the rate or the clock is not known."""
    rates = FLOPS_PER_CLOCK.get(device.capability)
    if case.precision == Precision.OZAKI:  # how many int8 products it takes depends on the data
        return None
    if not rates or not megahertz or CAPPED_MODELS.intersection(device.name.split()):
        return None
    return device.sms * _of_unit(rates, case) * megahertz / 1e6


def _of_unit(rates: dict[str, int], case: Case) -> float:
    """The rate of the unit that multiplies this type at this precision."""
    if case.dtype.size <= 2:
        return rates[f"{8 * case.dtype.size}-bit"]
    if case.precision == Precision.FP16X3:
        return rates["16-bit"] / 3
    return rates["tf32" if case.precision == Precision.TF32 else case.dtype.accumulator]


def current_peak_tflops(case: Case) -> float | None:
    index = torch.cuda.current_device()
    return peak_tflops(case, describe(index), max_megahertz(index))


@cache
def max_megahertz(index: int) -> int | None:
    """From NVML: CUDA reports the advertised boost clock, which cards exceed."""
    handle = nvml.find(index).handle
    try:
        return handle and pynvml.nvmlDeviceGetMaxClockInfo(handle, pynvml.NVML_CLOCK_SM)
    except pynvml.NVMLError:
        return None


def check_time(case: Case, microseconds: float, peak: float | None) -> None:
    """An impossible time means that work was skipped, or that the timer missed it."""
    if not 0 < microseconds < math.inf:
        raise WrongResultError(f"a launch was timed at {microseconds} us")
    if peak and (rate := tflops(case.flops, microseconds)) > peak:
        raise WrongResultError(f"{rate:.1f} TFLOPS is above the card's peak of {peak:.1f}")
