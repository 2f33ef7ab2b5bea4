"""The six examples of CoralGemm's README, as `stress` runs them on an MI300X."""

import pytest
import torch

from simplegemm import hip
from simplegemm.stress import job, matrices, worker

from .harness import device, run
from .variants import DOUBLE, EVERY_INSTANCE

MI300X = device("gfx942", compute_units=304)
# By the type that each means on this card: its precisions, and the words after the sizes.
EXAMPLES = {
    "fp64": ("R_64F R_64F R_64F R_64F", ""),
    "fp32": ("R_32F R_32F R_32F R_32F", ""),
    "bf16": ("R_16B R_16B R_32F R_32F", "ex"),
    "fp16": ("R_16F R_16F R_32F R_32F", "ex"),
    "e5m2fnuz": ("R_8B R_8B R_32F R_32F", "lt"),
    "e4m3fnuz": ("R_8F R_8F R_32F R_32F", "lt"),
}


def job_of(name, m, n, k):
    precisions, words = EXAMPLES[name]
    line = f"{precisions} OP_N OP_T {m} {n} {k} {m} {n} {m} 2 0 {words}"
    return job.parse(line.split()).on(MI300X)


@pytest.mark.parametrize("name", EXAMPLES)
def test_each_example_plans(name):
    plan = hip.make_plan(worker.problem_of(job_of(name, 12800, 12800, 12800)), MI300X, None)
    assert (plan.problem.a.dtype.name, plan.config.instance) == (name, "large")


@DOUBLE.group
@pytest.mark.parametrize("name", EXAMPLES if EVERY_INSTANCE else ["fp64"])
def test_each_example_runs_small(gpu, name):
    small = job_of(name, 80, 72, 256)
    a, b, c = (
        matrices.allocate(each, 1, torch.device("cpu"), small).matrices[0]
        for each in small.operands
    )
    alpha, beta = small.coefficients
    run(gpu, "gfx942", b.mT, a, c.mT, alpha=alpha, beta=beta)
