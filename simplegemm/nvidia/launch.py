"""One launch of a compiled kernel."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from operator import itemgetter
from typing import Any, NamedTuple

from ..configs import Config
from ..core.device import Device
from ..core.plans import Launcher
from ..core.problem import Problem
from ..core.workspace import Workspace
from ..jit import kernels
from ..kernels.interface import Spec
from ..kernels.records import BUFFER_BITS, Address, Number, flatten, kinds_of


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
        kernel, only_scales = kernels.get(self.spec, self.target), self.only_scales
        words = array("q", flatten(self.arguments, []))
        record: Any = words.buffer_info()[0]
        if self.spec.turing:
            from ..jit.driver import Parameters

            record = Parameters(self.arguments, self.spec)
        kind: type = type(self.arguments)
        places = _open_places(kind, self.spec)
        pick = itemgetter(*[words[at] % 2**BUFFER_BITS for at in places])

        def launch(addresses: list[int], alpha: complex, beta: complex, stream: int) -> None:
            if not (only_scales and alpha == 1):
                kernel(
                    record, stream, alpha.real, beta.real, alpha.imag, beta.imag, *pick(addresses)
                )

        launch.__dict__["words"] = words  # they must outlive every call
        return launch

    def __str__(self) -> str:
        return self.description


@cache
def _open_places(record: type, spec: Spec) -> list[int]:
    """Of the words that name something that each call brings."""
    return [at for at, kind in enumerate(kinds_of(record, spec)) if kind in (Address, Number)]


Rest = Callable[[Problem, Context], list[Launch]]  # the lowerings after this one
