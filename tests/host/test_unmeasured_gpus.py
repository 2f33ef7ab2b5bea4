import warnings
from dataclasses import replace

import pytest
import torch

from simplegemm.benchmark.cases import Case
from simplegemm.core.device import for_target
from simplegemm.core.dtypes import FP16
from simplegemm.frontend import calls
from simplegemm.jit import kernels
from simplegemm.selection import measured, tables


def warnings_for(name, target):
    measured.warn_if_unmeasured.cache_clear()
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            measured.warn_if_unmeasured(replace(for_target(target), name=name))
    assert all(each.category is measured.UnmeasuredGpuWarning for each in caught)
    return [str(each.message) for each in caught]


@pytest.mark.parametrize("name", ["NVIDIA H100 80GB HBM3", "NVIDIA H200"])
def test_a_measured_gpu_says_nothing(name):
    assert warnings_for(name, "sm_90") == []


@pytest.mark.parametrize(
    "name, target, is_blackwell",
    [
        ("NVIDIA H20", "sm_90", False),
        ("NVIDIA A100-SXM4-80GB", "sm_80", False),
        ("AMD Instinct MI300X", "gfx942", False),
        ("NVIDIA B200", "sm_100", True),
        ("NVIDIA GeForce RTX 5090", "sm_120", True),
    ],
)
def test_any_other_says_once_how_to_measure_it(name, target, is_blackwell):
    (message,) = warnings_for(name, target)
    assert name in message and "unmeasured" in message and "simplegemm bench" in message
    assert ("tensor core instructions" in message) == is_blackwell


def test_a_gpu_that_the_user_has_tuned_says_nothing():
    tables.save(tables.user_folder(), replace(for_target("sm_89"), name="NVIDIA L4"), {})
    assert warnings_for("NVIDIA L4", "sm_89") == []


def test_the_first_product_on_such_a_gpu_warns(monkeypatch, gpu):
    torch.cuda.get_device_properties(0).name = "Fake H20"
    monkeypatch.setattr(kernels, "get", lambda *_: None)
    calls.forget_plans()
    with pytest.warns(measured.UnmeasuredGpuWarning, match="Fake H20"):
        calls.bind(Case(FP16, 64, 64, 64).problem(), 0, None)
    calls.forget_plans()
