"""One launch of a compiled kernel."""

from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple

from ..core.plans import Launcher
from ..core.problem import Buffer
from ..jit import kernels
from ..kernels.interface import Spec


class Place(NamedTuple):
    buffer: Buffer
    offset: int = 0


@dataclass(frozen=True)
class Launch:
    description: str
    spec: Spec
    target: str
    places: tuple[Place, ...]
    arguments: tuple
    uses_alpha: bool = True  # False where a later launch scales the result

    def bind(self) -> Launcher:
        kernel = kernels.get(self.spec, self.target)
        arguments = self._prepared_arguments()
        places = [(int(buffer), offset) for buffer, offset in self.places]

        def launch(addresses: list[int], alpha: float, beta: float, stream: int) -> None:
            pointers = [addresses[buffer] + offset for buffer, offset in places]
            kernel(*pointers, arguments, alpha if self.uses_alpha else 1.0, beta, stream)

        pick = itemgetter(*(buffer for buffer, _ in places))

        def launch_plainly(addresses: list[int], alpha: float, beta: float, stream: int) -> None:
            kernel(*pick(addresses), arguments, alpha, beta, stream)

        is_plain = self.uses_alpha and not any(offset for _, offset in places)
        return launch_plainly if is_plain else launch  # saves a microsecond where it shows

    def _prepared_arguments(self) -> object:
        """Converted once, so that a call passes a single handle."""
        if self.spec.turing:
            from ..jit.driver import Parameters

            return Parameters(len(self.places), self.arguments)
        import tvm_ffi

        return tvm_ffi.convert(self.arguments)

    def __str__(self) -> str:
        return self.description
