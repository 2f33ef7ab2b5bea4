"""Every library that selection can ask for, so that a cache can be filled ahead of time."""

from collections.abc import Iterable, Iterator
from itertools import product

from ..configs.gfx import family_of
from ..core.device import Device
from ..core.problem import Problem
from ..jit.kernels import in_parallel
from . import library
from .instances import Build
from .planning import make_plan

# Every instance takes these, split or not. `skinny` runs the second one transposed.
EXAMPLE_SIZES = ((64, 128, 8192), (128, 64, 8192))


def builds(examples: Iterable[Problem], device: Device) -> list[Build]:
    """For problems of any size that have the types, layout and epilogue of an example."""
    family = type(family_of(device))
    configs = [family(instance="large"), family(instance="skinny")]
    configs += [family(instance=name, split_k=n) for name, n in product(("mid", "any"), (1, 2))]
    plans = (
        make_plan(problem, device, config)
        for problem, config in product(examples, configs)
        if config.takes(problem.a.dtype, problem.b.dtype)
    )
    steps = (step for plan in plans for step in plan.steps)
    return list(dict.fromkeys(step.build for step in steps if isinstance(step, library.Launch)))


def precompile(wanted: Iterable[Build], jobs: int | None = None) -> Iterator[object]:
    """Fill the disk cache in parallel, yielding once for each library."""
    return in_parallel(lambda build: library.fetch(build, str), wanted, jobs)
