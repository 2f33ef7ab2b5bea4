"""Finds the fastest config for a case by timing the candidates."""

import statistics
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from .. import selection
from ..configs import Config
from ..core.device import Device
from ..core.problem import Problem
from ..nvidia.planner import normalize
from . import metrics, peers, timing
from .cases import Case
from .timing import Work

SECOND_LOOK = 1.5  # a candidate within this factor of the fastest is timed again
TURN_MICROSECONDS = 1000
MAX_TURN_LAUNCHES = 6
FINALISTS = 4
FINAL_ROUNDS = 4
FINAL_REST_SECONDS = 0.01
REST_IN_LAUNCHES = 40  # a short kernel leaves no heat to wait for


@dataclass(frozen=True)
class Race:
    """Times are in microseconds, by the flushed method."""

    case: Case
    estimated: dict[Config, float]  # the cost model's pick comes first
    screened: dict[Config, float]  # every candidate, from a few launches
    final: dict[Config, float]  # the fastest few and the model's pick, taking turns
    peer: float | None  # None where the vendor's BLAS has no such product

    @property
    def pick(self) -> Config:
        return next(iter(self.estimated))

    @property
    def winner(self) -> Config:
        return min(self.final, key=self.final.__getitem__)

    @property
    def model_loss(self) -> float:
        """0.03 when the cost model's pick takes 3% longer than the winner."""
        return self.final[self.pick] / self.final[self.winner] - 1


def normalized(case: Case) -> Problem:
    return normalize(case.problem())[0]


def entrants(case: Case, device: Device, limit: int | None) -> dict[Config, float]:
    """The candidates with the best estimates."""
    return dict(islice(selection.ranked(normalized(case), device, case.config).items(), limit))


def race(case: Case, estimated: dict[Config, float]) -> Race:
    """Raises WrongResultError unless the winner's product and time are credible."""
    result = _time(case, estimated)
    metrics.check_time(case, result.final[result.winner], metrics.current_peak_tflops(case))
    # On new operands: with a beta, the timed launches have piled up in C.
    case.with_config(result.winner).verify(case.operands())
    return result


def _time(case: Case, estimated: dict[Config, float]) -> Race:
    data = case.operands()
    works = {config: case.with_config(config).ours(data) for config in estimated}
    screened = _screen(works)
    fastest = sorted(screened, key=screened.__getitem__)[:FINALISTS]
    finalists = list(dict.fromkeys([next(iter(estimated)), *fastest]))
    contenders = [works[config] for config in finalists]
    with suppress(peers.NoPeerError):
        peers.try_once(peer := case.peer(data))
        contenders.append(peer)
    rest = min(FINAL_REST_SECONDS, REST_IN_LAUNCHES * screened[fastest[0]] / 1e6)
    times = iter(timing.flushed(contenders, FINAL_ROUNDS, rest))
    final = {config: next(times) for config in finalists}
    return Race(case, estimated, screened, final, peer=next(times, None))


def _screen(works: dict[Config, Work]) -> dict[Config, float]:
    for work in works.values():  # planning and loading would let the GPU catch up with the host
        work()
    times = {config: min(_turn(work, 2)) for config, work in works.items()}
    cutoff = SECOND_LOOK * min(times.values())
    for config, first in reversed(list(times.items())):
        if first <= cutoff:
            count = max(2, min(int(TURN_MICROSECONDS / first), MAX_TURN_LAUNCHES))
            times[config] = statistics.median([first, *_turn(works[config], count)])
    return times


def _turn(work: Work, count: int) -> list[float]:
    times = timing.flushed_launches(work, count)
    # Idle for as long as it ran, to stay under the power limit.
    time.sleep(min(count * min(times) / 1e6, FINAL_REST_SECONDS))
    return times
