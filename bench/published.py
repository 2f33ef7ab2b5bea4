"""The shapes whose speed the manual publishes. No costs may be fitted to them."""

from collections.abc import Iterator
from functools import cache
from itertools import permutations
from pathlib import Path

import routing
import shared_gpu
import torch
from workloads import WORKLOADS, Workload

from simplegemm.benchmark import populations, suite
from simplegemm.benchmark.cases import Case

SEED, COUNT = 3112, 48  # of each population


def is_published(case: Case) -> bool:
    """Whatever its type, layout and epilogue."""
    return (case.batch, case.m, case.n, case.k) in _shapes()


@cache
def _shapes() -> set[tuple[int, ...]]:
    rows = (row for path in Path(__file__).parent.glob("*.csv") for row in suite.read(path))
    cases = [row.case for row in rows if row.case]
    for name in populations.POPULATIONS:
        cases += populations.draw(name, SEED, COUNT)
        cases += populations.draw(name, routing.SEED, routing.SHAPES_DRAWN)
    shapes = {(case.batch, case.m, case.n, case.k) for case in cases}
    shapes |= {(1, *map(int, text.split("x"))) for text in shared_gpu.SHAPES}
    return shapes | {(1, *sizes) for each in WORKLOADS.values() for sizes in _sizes_in(each)}


def _sizes_in(workload: Workload) -> Iterator[tuple[int, ...]]:
    """Each weight's with the tokens, in every order, as a backward pass permutes them."""
    with torch.device("meta"):
        model = workload.build(1)
        tokens = workload.inputs(model)["input_ids"].numel()
    for weight in model.parameters():
        if weight.ndim == 2:
            yield from permutations((tokens, *weight.shape))
