"""Gets a kernel from memory, from disk or from the compiler."""

import multiprocessing
import os
import platform
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import cache as memoize
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ..kernels.interface import Spec
from . import cache

PACKAGE = Path(__file__).parent.parent
SOURCES = (
    "kernels/**/*.py",
    "configs/*.py",
    "jit/*.py",
    "core/device.py",
    "core/dtypes.py",
    "core/problem.py",
    "core/rewrite.py",
)

_loaded: dict[tuple[Spec, str], Callable[..., None]] = {}
_compiler_lock = threading.Lock()  # the DSL keeps global state


def get(spec: Spec, target: str) -> Callable[..., None]:
    if (spec, target) not in _loaded:
        with _compiler_lock:
            if (spec, target) not in _loaded:
                from . import compiler, driver

                load = driver.PtxKernel if spec.turing else compiler.load
                _loaded[spec, target] = _fetch(spec, target, load)
    return _loaded[spec, target]


def precompile(specs: Iterable[Spec], target: str, jobs: int | None = None) -> Iterator[Spec]:
    """Fill the disk cache in parallel, yielding each spec when it is there."""
    missing = []
    for spec in specs:
        if cache.holds(*_entry(spec, target)):
            yield spec
        else:
            missing.append(spec)
    if not missing:  # starting the workers takes seconds
        return
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([f"{__package__}.compiler"])
    pool = ProcessPoolExecutor(jobs or len(os.sched_getaffinity(0)), context)
    try:
        for done in as_completed([pool.submit(_ensure, spec, target) for spec in missing]):
            yield done.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _ensure(spec: Spec, target: str) -> Spec:
    _fetch(spec, target, lambda path: None)
    return spec


def _fetch(spec: Spec, target: str, load: Callable[[Path], Any]) -> Any:
    from . import compiler, turing

    def build() -> bytes:
        if spec.turing:
            return turing.compile_ptx(spec).encode()
        return compiler.object_file(spec, target)

    return cache.fetch(*_entry(spec, target), build, load)


def _entry(spec: Spec, target: str) -> tuple[str, str]:
    """The cache's key, and the file's suffix."""
    if spec.turing:  # one PTX serves every GPU
        return f"{spec!r} {toolchain()}", ".json"
    return f"{spec!r} {target} {toolchain()}", ".o"


def source_files() -> set[Path]:
    return {path for pattern in SOURCES for path in PACKAGE.glob(pattern)}


@memoize
def toolchain() -> str:
    """Everything besides the spec and the target that shapes a compiled kernel."""
    import cutlass

    sources = cache.digest_files(source_files())
    versions = [version("nvidia-cutlass-dsl"), cutlass.CUDA_VERSION, version("apache-tvm-ffi")]
    settings = sorted(
        item
        for item in os.environ.items()
        if item[0].startswith("CUTE_DSL_") and item[0] != "CUTE_DSL_LIBS"
    )
    return f"{sources} {versions} {platform.machine()} {settings}"
