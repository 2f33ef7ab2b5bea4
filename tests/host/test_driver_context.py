"""Launching through the driver leaves the thread's CUDA context as it was."""

from typing import NamedTuple
from unittest.mock import Mock

import pytest
import torch
from cuda.bindings.driver import CUresult

from simplegemm.jit import driver

OK = CUresult.CUDA_SUCCESS


class Arguments(NamedTuple):
    blocks: int


class FakeDriver:
    """Keeps a thread's stack of contexts, and notes in which one each launch ran."""

    CUresult, CUfunction_attribute = CUresult, Mock()

    def __init__(self, stack, launch_status):
        self.stack, self.launch_status, self.used = list(stack), launch_status, []

    def __getattr__(self, name):
        return lambda *_: (OK, "primary" if name == "cuDevicePrimaryCtxRetain" else 1)

    def cuCtxSetCurrent(self, context):
        self.stack[-1:] = [context]
        return (OK,)

    def cuCtxPushCurrent(self, context):
        self.stack.append(context)
        return (OK,)

    def cuCtxPopCurrent(self):
        return OK, self.stack.pop()

    def cuModuleLoadData(self, text):
        self.used.append(self.stack[-1])
        return OK, 1

    def cuLaunchKernel(self, *arguments):
        self.used.append(self.stack[-1])
        return (self.launch_status,)


@pytest.mark.parametrize("stack", [[], ["the caller's"]])
def test_a_launch_runs_in_the_primary_context_and_restores_the_callers(
    monkeypatch, tmp_path, stack
):
    monkeypatch.setattr(driver, "driver", fake := FakeDriver(stack, OK))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    (path := tmp_path / "kernel.json").write_bytes(driver.Ptx("", "kernel", 32, 0).encode())
    kernel, parameters = driver.PtxKernel(path), driver.Parameters(Arguments(1))
    kernel(parameters, 0, 1.0, 0.0)
    fake.launch_status = CUresult.CUDA_ERROR_INVALID_VALUE
    with pytest.raises(RuntimeError, match="could not launch"):
        kernel(parameters, 0, 1.0, 0.0)
    assert fake.used == ["primary"] * 3 and fake.stack == stack
