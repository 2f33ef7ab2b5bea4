"""The ladder: every step is right on every shape, and the command reports what it measured."""

import json

import pytest
import torch

from simplegemm import cli
from simplegemm.benchmark.check import check, poison
from simplegemm.core.dtypes import FP32
from simplegemm.ladder import STEPS, launch

from .harness import embedded, operands, random

SHAPES = [
    (4096, 4096, 4096),
    (5120, 4096, 4096),
    (8, 4096, 4096),
    (127, 129, 65),
    (257, 130, 44),  # aligned rows, but no whole number of tiles
    (1, 1, 1),
    (3, 2_200_000, 2),  # more columns of tiles than a grid's y holds
]
SPECS = {
    spec: f"{step}: {spec.tiling}"
    for step in range(len(STEPS), 0, -1)
    for spec in launch.specs(step)
}


@pytest.fixture(autouse=True)
def needs_ampere():
    if torch.version.hip or torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("the ladder needs sm_80 or newer")


@pytest.mark.parametrize("spec", SPECS, ids=SPECS.get)
def test_a_step_matches_float64(spec):
    for m, n, k in SHAPES:
        a, b = map(embedded, operands(m, n, k, FP32))  # with NaN before and after
        rows = poison(random(m + 4, n, dtype=FP32))
        launch.gemm(spec, a, b, rows[:m])
        check(rows[:m], a, b)
        assert rows[m:].isnan().all(), "it wrote past C"
    for k in (65, 0):
        (a, b), old_c = operands(127, 129, k, FP32), random(127, 129, dtype=FP32)
        c = old_c.clone()
        launch.gemm(spec, a, b, c, alpha=0.5, beta=-2)
        check(c, a, b, alpha=0.5, beta=-2, old_c=old_c)


def test_matrices_that_a_step_cannot_read_are_refused():
    (spec,), (a, b), c = launch.specs(1), operands(8, 12, 16, FP32), random(8, 12, dtype=FP32)
    with pytest.raises(ValueError, match="B must be a contiguous, aligned fp32"):
        launch.gemm(spec, a, b.T, c)
    with pytest.raises(ValueError, match="8x16, 16x12, 8x12; they must be MxK, NxK and MxN"):
        launch.gemm(spec, a, b.T.contiguous(), c)


def test_the_command_times_chosen_steps_beside_the_library(tmp_path):
    file = tmp_path / "ladder.json"
    arguments = ["127", "129", "65", "--step", "1,7,ieee,fp16x3", "--json", str(file)]
    assert cli.invoke(["ladder", *arguments]) == 0
    rungs = json.loads(file.read_text())["rungs"]
    assert [rung["kind"] for rung in rungs] == ["step", "step", "library", "library", "peer"]
    assert all(rung["microseconds"] > 1 and 0 < rung["relative_error"] < 1e-6 for rung in rungs)
