"""Finds the fastest config for a case by timing the candidates."""

import math
from contextlib import suppress
from dataclasses import dataclass

from .. import selection
from ..configs import Config
from ..core.device import Device
from ..core.problem import Problem
from ..nvidia.planner import normalize
from . import compare, metrics, peers, timing
from .cases import Case

FINALISTS = 4
FINAL_ROUNDS = 4
FINAL_REST_SECONDS = 0.01


@dataclass(frozen=True)
class Race:
    """Times are in microseconds, by the flushed method unless their name says otherwise."""

    case: Case
    estimated: dict[Config, float]  # the cost model's pick comes first
    screened: dict[Config, float]  # every candidate, from a few launches
    final: dict[Config, float]  # the fastest few and the model's pick, taking turns
    peer: float | None  # None where the vendor's BLAS has no such product
    rotating: dict[Config, float]  # the finalists again
    peer_rotating: float | None

    @property
    def pick(self) -> Config:
        return next(iter(self.estimated))

    @property
    def winner(self) -> Config:
        return min(self.final, key=self.time_of)

    @property
    def model_loss(self) -> float:
        """0.03 when the cost model's pick takes 3% longer than the winner."""
        return self.time_of(self.pick) / self.time_of(self.winner) - 1

    @property
    def ratio(self) -> float | None:
        """The peer's time over the winner's."""
        if self.peer is None or self.peer_rotating is None:
            return None
        return math.sqrt(self.peer * self.peer_rotating) / self.time_of(self.winner)

    def time_of(self, finalist: Config) -> float:
        """The two methods count alike: each flatters some kernels, and models meet both."""
        return math.sqrt(self.final[finalist] * self.rotating[finalist])


def normalized(case: Case) -> Problem:
    return normalize(case.problem())[0]


def entrants(case: Case, device: Device, limit: int | None) -> dict[Config, float]:
    """The candidates with the best estimates."""
    return selection.ranked(normalized(case), device, case.config, limit or selection.SHORTLIST)


def race(case: Case, estimated: dict[Config, float]) -> Race:
    """Raises WrongResultError unless the winner's product and time are credible."""
    result = _time(case, estimated)
    metrics.check_time(case, result.final[result.winner], metrics.current_peak_tflops(case))
    # On new operands: with a beta, the timed launches have piled up in C.
    case.with_config(result.winner).verify(case.operands())
    return result


def _time(case: Case, estimated: dict[Config, float]) -> Race:
    data = case.operands()
    screened = timing.screen({each: case.with_config(each).ours(data) for each in estimated})
    fastest = sorted(screened, key=screened.__getitem__)[:FINALISTS]
    finalists = list(dict.fromkeys([next(iter(estimated)), *fastest]))
    contenders: list[compare.Contender] = [case.with_config(each).ours for each in finalists]
    with suppress(peers.NoPeerError):
        peers.try_once(case.peer(data))
        contenders.append(case.peer)
    works = [contender(data) for contender in contenders]
    flushed = iter(timing.flushed(works, FINAL_ROUNDS, FINAL_REST_SECONDS))
    graphs = compare.rotations(case, data, contenders)
    rotating = iter(timing.rotating(graphs, FINAL_ROUNDS, FINAL_REST_SECONDS))
    return Race(
        case,
        estimated,
        screened,
        final={config: next(flushed) for config in finalists},
        peer=next(flushed, None),
        rotating={config: next(rotating) for config in finalists},
        peer_rotating=next(rotating, None),
    )
