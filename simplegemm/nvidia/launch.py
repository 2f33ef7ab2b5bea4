"""One launch of a compiled kernel."""

from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from operator import itemgetter
from typing import Any, NamedTuple

from ..configs import Config
from ..core.device import Device
from ..core.epilogue import Scalar
from ..core.plans import Launcher, Plan
from ..core.problem import Problem
from ..core.workspace import Workspace
from ..jit import kernels
from ..kernels.interface import Spec
from ..kernels.records import BROUGHT, BUFFER_BITS, Imaginary, flatten, kinds_of


class Context(NamedTuple):
    """What the launches of one plan share."""

    config: Config
    device: Device
    workspace: Workspace


@dataclass(frozen=True)
class Launch:
    description: str
    spec: Spec
    target: str
    arguments: Any  # one of `kernels.records`
    only_scales: bool = False  # so an alpha of 1 leaves it nothing to do

    def bind(self) -> Launcher:
        kernel = kernels.get(self.spec, self.target)
        words = array("q", flatten(self.arguments, []))
        record: Any = words.buffer_info()[0]
        if self.spec.turing:
            from ..jit.driver import Parameters

            record = Parameters(self.arguments, self.spec)
        kind: type = type(self.arguments)
        places = _open_places(kind, self.spec)
        pick = itemgetter(*[words[at] % 2**BUFFER_BITS + first for at, first in places])

        def launch(addresses: list, alpha: complex, beta: complex, stream: int) -> None:
            kernel(*(record, stream, alpha.real, beta.real) + pick(addresses))

        def launch_complex(addresses: list, alpha: complex, beta: complex, stream: int) -> None:
            if not (self.only_scales and alpha == 1):
                launch([*addresses, 0.0, 0.0, alpha.imag, beta.imag], alpha, beta, stream)

        launch.__dict__["words"] = words  # they must outlive every call
        return launch_complex if any(first for _, first in places) else launch

    def __str__(self) -> str:
        return self.description


@cache
def _open_places(record: type, spec: Spec) -> list[tuple[int, int]]:
    """Each word that a call fills, and where in the call's list its choices start.

    The Scalars' imaginary parts come last, after the addresses and numbers.
    """
    kinds = enumerate(kinds_of(record, spec))
    return [(at, -len(Scalar) * (kind is Imaginary)) for at, kind in kinds if kind in BROUGHT]


def specs_of(plans: Iterable[Plan]) -> list[Spec]:
    """Other back ends build their kernels on first use."""
    return [step.spec for plan in plans for step in plan.steps if isinstance(step, Launch)]


Rest = Callable[[Problem, Context], list[Launch]]  # the lowerings after this one
