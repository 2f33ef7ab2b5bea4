"""The CPU time of planning each M from 1 to 4096 at one N and K, in random order. Needs no GPU.

python bench/planning.py 4096 14336
"""

import statistics
import time
from random import Random

import typer

from simplegemm.benchmark.cases import Case
from simplegemm.core.device import for_target
from simplegemm.core.dtypes import BF16
from simplegemm.nvidia import make_plan

ROWS, FIRST = 4096, 50


def main(n: int, k: int, target: str = "sm_90") -> None:
    device, times, kernels = for_target(target), [], set()
    problems = [Case(BF16, m, n, k).problem() for m in Random(0).sample(range(1, ROWS + 1), ROWS)]
    make_plan(Case(BF16, ROWS + 1, n, k).problem(), device, None)  # lists the candidates, once
    for problem in problems:
        start = time.process_time()
        plan = make_plan(problem, device, None)
        times.append(1e6 * (time.process_time() - start))
        kernels.update(step.spec for step in plan.steps)
    print(f"mean {statistics.mean(times):.0f} us, median {statistics.median(times):.0f} us")
    print(f"median of the first {FIRST}: {statistics.median(times[:FIRST]):.0f} us")
    print(f"{len(kernels)} kernels")


if __name__ == "__main__":
    typer.run(main)
