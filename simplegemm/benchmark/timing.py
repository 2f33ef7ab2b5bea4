"""Three ways to time GPU work. Each takes turns between the contenders, and gives microseconds."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import torch

from ..core.device import describe

Work = Callable[[], object]
Key = TypeVar("Key")

# The GPU rests between turns, so that one contender's heat does not slow the next. A short turn
# leaves less heat to wait for.
REST_SECONDS = 0.03
REST_IN_TURNS = 10
TURN_MICROSECONDS, MAX_TURN_LAUNCHES = 2000, 12  # too short to reach the power limit
SECOND_LOOK = 1.5  # in a screening, work within this factor of the fastest is timed again
# The GPU spins while the host queues work, or the events would time the host. A host that has just
# woken from a rest needs the longer spin.
FIRST_SPIN_CYCLES, SPIN_CYCLES = 3_000_000, 200_000


def l2_bytes() -> int:
    return describe(torch.cuda.current_device()).l2_bytes


def flushed_launches(work: Work, count: int) -> list[float]:
    """The time of each of `count` launches, with L2 overwritten before each."""
    flush = torch.empty(l2_bytes(), dtype=torch.uint8, device="cuda")
    events = [(_event(), _event()) for _ in range(count)]
    torch.cuda._sleep(FIRST_SPIN_CYCLES)
    for start, end in events:
        torch.cuda._sleep(SPIN_CYCLES)
        flush.zero_()
        start.record()
        work()
        end.record()
    torch.cuda.synchronize()
    return [1000 * start.elapsed_time(end) for start, end in events]


def flushed(contenders: Sequence[Work], rounds: int = 4, rest: float = REST_SECONDS) -> list[float]:
    """Median times of single launches that find L2 full of other data."""
    slowest = max(min(flushed_launches(work, 2)) for work in contenders)
    count = max(1, min(MAX_TURN_LAUNCHES, int(TURN_MICROSECONDS / slowest)))
    samples: list[list[float]] = [[] for _ in contenders]
    for which in turns(len(contenders), rounds):
        _rest(count * slowest, rest)
        samples[which] += flushed_launches(contenders[which], count)
    return [statistics.median(times) for times in samples]


def screen(works: Mapping[Key, Work]) -> dict[Key, float]:
    """Rough flushed times of many contenders, from a few launches each."""
    for work in works.values():  # planning and loading would let the GPU catch up with the host
        work()
    times = {key: min(_short_turn(work, 2)) for key, work in works.items()}
    cutoff = SECOND_LOOK * min(times.values())
    for key, first in reversed(list(times.items())):
        if first <= cutoff:
            count = max(2, min(int(TURN_MICROSECONDS / first), MAX_TURN_LAUNCHES) // 2)
            times[key] = statistics.median([first, *_short_turn(works[key], count)])
    return times


def rotating(
    contenders: Sequence[Sequence[Work]], rounds: int = 4, rest: float = REST_SECONDS
) -> list[float]:
    """Median times a launch, with each contender's launches back to back in one CUDA graph."""
    graphs = [capture(launches) for launches in contenders]
    samples: list[list[float]] = [[] for _ in contenders]
    replay = max(_timed(graph.replay, 1) for graph in graphs)
    for which in turns(len(contenders), rounds):
        _rest(replay, rest)
        samples[which].append(_timed(graphs[which].replay, 1) / len(contenders[which]))
    return [statistics.median(times) for times in samples]


def sustained(contenders: Sequence[Sequence[Work]], seconds: float) -> list[float]:
    """Mean times a launch over `seconds` of load each, when power sets the clock."""
    graphs = [capture(launches) for launches in contenders]
    rounds = 4
    replays = [max(1, round(1e6 * seconds / rounds / _timed(graph.replay, 1))) for graph in graphs]
    totals = [0.0] * len(graphs)
    for which in turns(len(graphs), 1):  # heat the card first
        _timed(graphs[which].replay, replays[which])
    for which in turns(len(graphs), rounds):
        totals[which] += _timed(graphs[which].replay, replays[which]) / len(contenders[which])
    return [total / rounds for total in totals]


def host_time(work: Work, calls: int = 200, rounds: int = 15) -> float:
    """The median time that a call keeps the CPU busy, while the GPU's queue has room."""
    times = []
    for _ in range(rounds):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        times.append(1e6 * (time.perf_counter() - start) / calls)
    return statistics.median(times)


def _rest(turn_microseconds: float, at_most: float) -> None:
    time.sleep(min(at_most, REST_IN_TURNS * turn_microseconds / 1e6))


def _short_turn(work: Work, count: int) -> list[float]:
    times = flushed_launches(work, count)
    # Idle for as long as it ran, to stay under the power limit.
    time.sleep(min(count * min(times) / 1e6, REST_SECONDS / 3))
    return times


def turns(contenders: int, rounds: int) -> Iterator[int]:
    """ABBA: a drift in clock or temperature falls on everyone alike."""
    for round_ in range(rounds):
        yield from range(contenders)[:: -1 if round_ % 2 else 1]


def capture(launches: Sequence[Work]) -> torch.cuda.CUDAGraph:
    launches[0]()  # compile, and let the peer pick its kernel
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for launch in launches:
            launch()
    graph.replay()
    return graph


def _timed(work: Work, count: int) -> float:
    start, end = _event(), _event()
    torch.cuda._sleep(FIRST_SPIN_CYCLES)
    start.record()
    for _ in range(count):
        work()
    end.record()
    end.synchronize()
    return 1000 * start.elapsed_time(end) / count


def _event() -> torch.cuda.Event:
    return torch.cuda.Event(enable_timing=True)
