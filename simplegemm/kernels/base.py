"""What every kernel has: a record of arguments, and a launch."""

from functools import partial
from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import cute

from .cluster_launch import launch_in_clusters


class Kernel:
    """A subclass has a `kernel(arguments)`. One that needs TMA descriptors has its own launch."""

    record: type  # of its arguments
    threads: int
    shared_bytes = 0
    follows_pointers = False

    def __init__(self, spec: Any, capability: tuple[int, int]) -> None:
        self.spec = spec
        # Programmatic dependent launch: the kernel may start before the one ahead of it has ended.
        self.launch_options: dict[str, Any] = {"use_pdl": capability >= (9, 0)}

    @cute.jit
    def __call__(self, arguments: tuple, stream: CUstream) -> None:
        self.launch(self.kernel(arguments), arguments.blocks, stream)

    def launch(
        self, kernel: Any, blocks: Any, stream: CUstream, cluster_size: Any = None, **options: Any
    ) -> None:
        shape = {"grid": (blocks, 1, 1), "block": (self.threads, 1, 1)}
        launch = partial(kernel.launch, stream=stream, **shape, **self.launch_options, **options)
        if cluster_size is None:
            launch()
        else:
            launch_in_clusters(launch, cluster_size)

    def wait_for_prior_grid(self) -> None:
        """Call this before the first access to global memory. It lets the next kernel start."""
        if self.launch_options["use_pdl"]:
            cute.arch.griddepcontrol_wait()
            cute.arch.griddepcontrol_launch_dependents()
