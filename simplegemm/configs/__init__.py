"""One config class for each GPU architecture: what it can run, and its candidates."""

import ast
from dataclasses import fields, replace
from functools import cache

import torch

from ..core.device import AmdDevice, Device, describe
from ..core.dtypes import FP32, FP64
from ..core.problem import Problem
from . import gfx, weight_only
from .base import Config
from .direct import Direct
from .gfx import Gfx90a, Gfx942, Gfx950
from .simt import Simt
from .sm75 import Sm75
from .sm80 import Sm80
from .sm89 import Sm89
from .sm90 import Sm90
from .weight_only import WeightOnly

__all__ = [
    "Config",
    "Direct",
    "Gfx90a",
    "Gfx942",
    "Gfx950",
    "Simt",
    "Sm75",
    "Sm80",
    "Sm89",
    "Sm90",
    "WeightOnly",
    "for_device",
    "kernel_family",
    "parse",
]

FAMILIES: dict[str, type[Config]] = {
    family.__name__.lower(): family for family in (Sm75, Sm80, Sm89, Sm90, Simt, Direct, WeightOnly)
}
FAMILIES |= gfx.BY_TARGET


@cache
def family_of(device: Device) -> Config:
    if isinstance(device, AmdDevice):
        return gfx.family_of(device)
    if device.capability < Sm75.CAPABILITY:
        raise ValueError(
            f"{device.name} is {device.target}; simplegemm needs Turing (sm_75) or newer"
        )
    if device.capability == (9, 0):
        return Sm90()
    if device.capability < Sm80.CAPABILITY:
        return Sm75()
    # Blackwell has no wgmma, but it has Ada's fp8.
    return Sm89() if device.capability >= Sm89.CAPABILITY else Sm80()


def kernel_family(config: Config, problem: Problem) -> Config:
    """The config whose kernel multiplies the problem's type, with the fields that were fixed."""
    dtype, is_cut_along_k = problem.a.dtype, problem.groups and problem.groups.axis == "k"
    if not isinstance(config, Sm75 | Sm80 | Sm89 | Sm90):
        return config
    if (dtype == FP32 and not problem.precision) or (dtype == FP64 and config.turing):
        family: Config = Simt(sm75=config.turing)
    elif isinstance(config, Sm90) and (dtype == FP64 or (dtype == FP32 and is_cut_along_k)):
        family = Sm80()  # wgmma has no fp64, and reads fp32 only along K
    else:
        return weight_only.in_place_of(config, problem)
    if foreign := sorted(config.fixed.keys() - {field.name for field in fields(family)}):
        raise ValueError(
            f"config {config} cannot run {problem}: {dtype} runs on the {type(family).__name__} "
            f"kernel, which has no {' or '.join(foreign)}"
        )
    return replace(family, **config.fixed)


def for_device(device: torch.device | str | int | None = None) -> Config:
    """The family that `gemm` uses on a GPU, by default the current one, with no field fixed."""
    if not torch.cuda.is_available():
        raise ValueError("no GPU is available, so there is no config to pick")
    place = torch.device("cuda" if device is None else device)
    index = torch.cuda.current_device() if place.index is None else place.index
    if place.type != "cuda" or index >= torch.cuda.device_count():
        raise ValueError(f"device is {device!r}; pass one of {torch.cuda.device_count()} GPUs")
    return family_of(describe(index))


def parse(text: str) -> Config:
    """Read a config as it prints, such as `Sm90(tile=(128, 256, 64))` or just `Sm90`."""
    name, bracket, rest = text.strip().partition("(")
    family = FAMILIES.get(name.strip().lower())
    if family is None:
        names = ", ".join(family.__name__ for family in FAMILIES.values())
        raise ValueError(f"config {text!r} names no family; use one of {names}")
    try:
        call = ast.parse(f"config({rest if bracket else ')'}", mode="eval").body
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)) or call.args:
            raise SyntaxError
        values = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
    except (SyntaxError, ValueError):
        example = f"{family.__name__}(tile=(128, 128, 64))"
        raise ValueError(f"config {text!r} cannot be read; write it like {example}") from None
    try:
        return family(**values)
    except TypeError as error:
        raise ValueError(f"config {text!r}: {error}") from None
