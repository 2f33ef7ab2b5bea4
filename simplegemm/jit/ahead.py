"""Compiles in the background the kernels that a program is likely to need next.

This only fills the disk cache. Which kernel a call runs never depends on it.
"""

import fcntl
import os
import platform
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO

from ..kernels.interface import Spec
from . import cache, kernels, workers

# A call may come to wait for one of these compiles, so a busy machine must not starve them.
NICENESS = 5
MAX_COMPILES = 16  # at once, on one machine. Each takes about 100 MB of its own.


def compile_ahead(needed: list[Spec], predict: Callable[[], Iterable[Spec]], target: str) -> None:
    """If a needed kernel is missing, start on those and on the predicted ones. Returns at once.

    `predict` is pickled, and called in a worker.
    """
    missing = [spec for spec in dict.fromkeys(needed) if not kernels.is_compiled(spec, target)]
    if missing and os.environ.get("SIMPLEGEMM_COMPILE_AHEAD") != "0":
        folder = cache.folder().absolute()
        for spec in missing[1:]:  # The caller is about to ask for the first.
            workers.submit(partial(_compile, spec, target, folder))
        workers.submit(partial(_compile_on_spare_cores, predict, target, folder))


def _compile(spec: Spec, target: str, folder: Path) -> None:
    os.environ["SIMPLEGEMM_CACHE_DIR"] = str(folder)
    cache.fill(*kernels.entry(spec, target), partial(kernels.build, spec, target))


def _compile_on_spare_cores(
    predict: Callable[[], Iterable[Spec]], target: str, folder: Path
) -> None:
    os.environ["SIMPLEGEMM_CACHE_DIR"] = str(folder)
    os.nice(NICENESS)
    for spec in predict():
        if kernels.is_compiled(spec, target):
            continue
        with _claim_core():  # The child inherits the lock, and holds it until it ends.
            if os.fork() == 0:
                try:
                    _compile(spec, target, folder)
                finally:  # A failure is left for the call that needs the kernel to report.
                    os._exit(0)


def _claim_core() -> IO:
    """Wait for one of the locks by which the programs that share a cache share a machine."""
    (folder := cache.folder() / "cores").mkdir(parents=True, exist_ok=True)
    while True:
        for core in range(max(1, min(kernels.cores() - 1, MAX_COMPILES))):
            lock = (folder / f"{platform.node()}-{core}").open("a")
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return lock
            lock.close()
        time.sleep(0.02)
