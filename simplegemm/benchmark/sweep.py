"""Times many launches of one case briefly, by both methods. The cost model is fitted to these."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import cycle
from random import Random

import numpy as np
import torch

from .. import selection
from ..configs import Config
from ..core.device import Device
from ..core.plans import Plan
from ..core.problem import Problem
from ..core.roles import BUFFERS, WORKSPACE
from ..nvidia.planner import launches, simplified
from .cases import Case, Operands
from .timing import Work, l2_bytes

BURST = 4  # launches back to back, after the flushed one
QUEUED = 24  # contenders at a time: the host must queue them all while the GPU spins
BUSY_MICROSECONDS = 4000  # ... and they must end before the card nears its power limit
SECONDS_PER_CASE, LEAST_ENTRANTS = 0.03, 12
RIVAL = 1.4  # a candidate expected within this factor of the best may yet win
SPIN_CYCLES_EACH = 450_000
PASSES, LEAST_RACING = 4, 5  # One flushed launch is off by about half a microsecond.


def entrants(
    problem: Problem, device: Device, config: Config | None, generator: Random
) -> dict[Config, float]:
    """The candidates that are expected to win, and as many others, with their estimates.

    The others are the best of each kernel and of each way to launch one. Timing only the model's
    favourites would never show where it is wrong.
    """
    ranked = list(selection.ranked(problem, device, config).items())
    best = ranked[0][1]
    half = max(LEAST_ENTRANTS, int(1e6 * SECONDS_PER_CASE / ((BURST + 2) * best + 200))) // 2
    firsts: dict[object, tuple[Config, float]] = {}
    for each, time in ranked:
        for kind in (each.compiled, tuple(getattr(each, x) for x in each.RUN_TIME_FIELDS)):
            firsts.setdefault(kind, (each, time))
    leaders = set(firsts.values())
    others = [each for each in ranked[half:] if each in leaders and each[1] < RIVAL * best]
    return dict(ranked[:half] + generator.sample(others, min(half, len(others))))


def launcher(case: Case, config: Config, device: Device) -> Callable[[Operands], Work]:
    """Like `case.ours`, without the checks and the planning that a first call pays for."""
    problem, _ = simplified(case.problem())
    steps, size = launches(problem, config, device)
    launch = Plan(problem, device.name, config, "", tuple(steps)).bind()
    workspace = torch.empty(size, dtype=torch.uint8, device="cuda")
    stream = torch.cuda.current_stream().cuda_stream

    def work(data: Operands) -> Work:
        given = data.by_buffer() | {WORKSPACE: workspace}
        addresses = [0 if (each := given.get(x)) is None else each.data_ptr() for x in BUFFERS]
        return lambda: (launch(addresses, case.alpha, case.beta, stream), workspace)

    return work


def medians(
    case: Case, entrants: dict[Config, float], device: Device, generator: Random
) -> dict[Config, tuple[float, float]]:
    """The first pass times them all, and the later ones only the fastest.

    Each pass has its own order, since a launch's place in the queue moves its time.
    """
    launchers = {each: launcher(case, each, device) for each in entrants}
    samples: dict[Config, list[tuple[float, float]]] = {each: [] for each in entrants}
    racing, expected = list(entrants), min(entrants.values())
    for _ in range(PASSES):
        generator.shuffle(racing)
        for each, times in zip(
            racing, sweep(case, [launchers[x] for x in racing], expected), strict=True
        ):
            samples[each].append(times)
        racing.sort(key=lambda each: math.prod(samples[each][0]))
        del racing[max(LEAST_RACING, len(entrants) // 3) :]
    return {each: tuple(np.median(times, 0).tolist()) for each, times in samples.items()}


def sweep(
    case: Case, contenders: Sequence[Callable[[Operands], Work]], microseconds: float
) -> Iterator[tuple[float, float]]:
    """The flushed and the rotating time of each. `microseconds` is about what one takes."""
    burst = BURST if microseconds < 150 else 1
    copies = 1 + min(burst, 3 * l2_bytes() // case.bytes)
    sets = [case.operands()]
    sets += [sets[0].clone() for _ in range(copies - 1)]
    flush = torch.empty(l2_bytes(), dtype=torch.uint8, device="cuda")
    count = max(1, min(QUEUED, int(BUSY_MICROSECONDS / ((burst + 2) * microseconds))))
    done, spin = 0, SPIN_CYCLES_EACH
    while done < len(contenders):
        queued = [[each(data) for data in sets] for each in contenders[done : done + count]]
        torch.cuda._sleep(max(spin * len(queued), int(2000 * burst * microseconds)))
        (spun, *_), *events = _events()
        spun.record()
        timed = []
        for works, (before, after, end) in zip(queued, events, strict=False):
            turns = cycle(works)
            next(turns)()  # leaves the kernel's code in the SMs, as a repeated call finds it
            flush.zero_()
            before.record()
            next(turns)()
            after.record()
            for _ in range(burst):
                next(turns)()
            end.record()
            if spun.query():  # the GPU may have waited for the host, so these times are no good
                break
            timed.append((before, after, end))
        torch.cuda.synchronize()
        for before, after, end in timed:
            yield 1000 * before.elapsed_time(after), 1000 * after.elapsed_time(end) / burst
        done, spin = done + len(timed), SPIN_CYCLES_EACH if timed else 2 * spin


@cache
def _events() -> list[list[torch.cuda.Event]]:
    return [[torch.cuda.Event(enable_timing=True) for _ in range(3)] for _ in range(QUEUED + 1)]
