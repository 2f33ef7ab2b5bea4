"""An emulated NVIDIA GPU, behind the project's own planner and launch code."""

import inspect
import sys
import threading
import warnings
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import pytest

from simplegemm.core import private_torch
from simplegemm.core.device import for_target
from simplegemm.frontend import calls
from simplegemm.jit import driver, kernels
from simplegemm.selection.measured import UnmeasuredGpuWarning

from . import allocations, launchers
from .disguise import disguise


class Gpu:
    def __init__(self, target, sms=None, busy_sms=0, seed=0, seconds=120):
        """With few `sms`, small problems make persistent blocks loop.

        `busy_sms` are held by another kernel, so some blocks start late. `seed` sets the order in
        which warps take turns. A launch that takes more than `seconds` counts as a deadlock.
        """
        device = for_target(target)
        self.device = replace(device, name=f"Emulated {device.target}", sms=sms or device.sms)
        self.busy_sms, self.seed, self.seconds = busy_sms, seed, seconds
        self.allocations = allocations.Allocations()
        self.launched = []  # the name and the shape of each launch
        self.lock = threading.RLock()

    def run(self, program, shape, arguments):
        with self.lock:
            self.launched.append((program.entry.name, shape))
            program.run(self, shape, arguments)


@contextmanager
def emulate(target, **options):
    """Inside, CPU tensors count as a GPU's, and run its kernels. Yields the `Gpu`."""
    gpu = Gpu(target, **options)
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.simplefilter("ignore", UnmeasuredGpuWarning)
        disguise(patch, gpu)
        patch.setenv("SIMPLEGEMM_COMPILE_AHEAD", "0")
        patch.setattr(kernels, "_loaded", {})
        patch.setattr(kernels, "_load", partial(launchers.load_kernel, gpu))
        patch.setattr(kernels, "precompile", lambda specs, *_, **__: iter(specs))
        patch.setattr(driver, "driver", launchers.stand_in_driver(gpu))
        patch.setattr(private_torch, "empty_on_gpu", allocations.poisoned)
        patch.setattr(private_torch, "current_device", lambda: 0)
        patch.setattr(private_torch, "current_stream", lambda index: 0)
        _forget_the_device()
        try:
            yield gpu
        finally:
            _forget_the_device()


def _forget_the_device():
    """Every GPU here has index 0, so whatever is remembered by an index must go."""
    calls.forget_plans()
    modules = [each for name, each in sys.modules.items() if name.startswith("simplegemm.")]
    for value in (value for module in modules for value in vars(module).values()):
        if hasattr(type(value), "cache_clear"):
            names = inspect.signature(value).parameters
            if "index" in names or "device_index" in names:
                value.cache_clear()
