"""Gets a kernel from memory, from disk or from the compiler."""

import os
import platform
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import cache as memoize
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ..kernels.interface import Spec
from . import cache, runtime, workers

PACKAGE = Path(__file__).parent.parent
SOURCES = (
    "kernels/**/*.py",
    "configs/*.py",
    "jit/*.py",
    "core/*.py",
)

_loaded: dict[tuple[Spec, str], Callable[..., None]] = {}
_lock = threading.Lock()


def get(spec: Spec, target: str) -> Callable[..., None]:
    if (spec, target) not in _loaded:
        with _lock:
            if (spec, target) not in _loaded:
                _loaded[spec, target] = _load(spec, target)
    return _loaded[spec, target]


def is_compiled(spec: Spec, target: str) -> bool:
    return (spec, target) in _loaded or cache.holds(*entry(spec, target))


def precompile(specs: Iterable[Spec], target: str, jobs: int | None = None) -> Iterator[Spec]:
    """Fill the disk cache in parallel, yielding each spec when it is there."""
    return in_parallel(lambda spec: _fetch(spec, target, Path.exists), specs, jobs)


def in_parallel(fetch: Callable[[Any], object], items: Iterable, jobs: int | None) -> Iterator:
    """Yields each item once it is fetched. Each thread waits for one compile in another process."""
    threads = ThreadPoolExecutor(jobs or cores())
    try:
        fetches = {threads.submit(fetch, item): item for item in items}
        for done in as_completed(fetches):
            done.result()
            yield fetches[done]
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def cores() -> int:
    return len(os.sched_getaffinity(0))


def _load(spec: Spec, target: str) -> Callable[..., None]:
    if spec.turing:
        from .driver import PtxKernel
    else:
        runtime.check_driver()
    if not is_compiled(spec, target):
        _say_that_kernels_are_compiling()
        # Another process may be compiling this one, and leave the next one to us.
        workers.start()
    return _fetch(spec, target, PtxKernel if spec.turing else runtime.load)


@memoize
def _say_that_kernels_are_compiling() -> None:
    print(
        f"simplegemm is compiling kernels, a few seconds each, and keeps them in {cache.folder()}",
        file=sys.stderr,
    )


def _fetch(spec: Spec, target: str, load: Callable[[Path], Any]) -> Any:
    return cache.fetch(
        *entry(spec, target), lambda: workers.run(partial(build, spec, target)), load
    )


def build(spec: Spec, target: str) -> bytes:
    """Runs the compiler in this process, which should be a worker."""
    from . import compiler, turing

    return turing.compile_ptx(spec).encode() if spec.turing else compiler.object_file(spec, target)


def entry(spec: Spec, target: str) -> tuple[str, str]:
    """The cache's key, and the file's suffix."""
    if spec.turing:  # one PTX serves every GPU
        return f"{spec!r} {toolchain()}", ".json"
    return f"{spec!r} {target} {toolchain()}", ".o"


def source_files() -> set[Path]:
    return {path for pattern in SOURCES for path in PACKAGE.glob(pattern)}


@memoize
def toolchain() -> str:
    """Everything besides the spec and the target that shapes a compiled kernel."""
    sources = cache.digest_files(source_files())
    versions = [version("nvidia-cutlass-dsl"), runtime.toolkit().name, version("apache-tvm-ffi")]
    settings = sorted(
        item
        for item in os.environ.items()
        if item[0].startswith("CUTE_DSL_") and item[0] not in ("CUTE_DSL_ARCH", "CUTE_DSL_LIBS")
    )
    return f"{sources} {versions} {platform.machine()} {settings}"


def _renew_lock() -> None:
    """A thread that held it at a fork does not exist in the child."""
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)
