"""A plan: the launches that one problem needs, worked out once and run many times."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from .problem import Problem
from .rewrite import HostLoop

if TYPE_CHECKING:
    from ..configs import Config

# Takes the addresses (in the order of `roles.BUFFERS`), alpha, beta and a raw stream. The scalars
# are floats, unless C is complex.
Launcher = Callable[[list[int], Any, Any, int], None]


class Step(Protocol):
    """One launch. `str(step)` says what it does."""

    def bind(self) -> Launcher:
        """Compile or load the kernel."""


@dataclass(frozen=True)
class Plan:
    problem: Problem
    device_name: str
    config: "Config | None"  # None when there is nothing to multiply
    reason: str
    steps: tuple[Step, ...] = ()
    workspace_bytes: int = 0
    host_loop: HostLoop = field(default_factory=HostLoop)

    def bind(self) -> Launcher:
        launchers = [step.bind() for step in self.steps]
        if len(launchers) == 1 and not self.host_loop.sizes:
            return launchers[0]

        def run_steps(addresses: list[int], alpha: complex, beta: complex, stream: int) -> None:
            for launch in launchers:
                launch(addresses, alpha, beta, stream)

        def run_loop(addresses: list[int], alpha: complex, beta: complex, stream: int) -> None:
            for own in self.host_loop.moved(addresses):
                run_steps(own, alpha, beta, stream)

        return run_loop if self.host_loop.sizes else run_steps

    def __str__(self) -> str:
        rows: list[tuple[str, object]] = [("problem", self.problem), ("device", self.device_name)]
        rows += [("config", self.config)] if self.config else []
        rows += [("why", self.reason), *(("launch", step) for step in self.steps)]
        if self.host_loop.sizes:
            rows += [("repeated", f"for each index of the batch sizes {self.host_loop.sizes}")]
        rows += [("workspace", f"{self.workspace_bytes:,} bytes")]
        return "\n".join(f"{label + ':':<11}{value}" for label, value in rows)

    __repr__ = __str__
