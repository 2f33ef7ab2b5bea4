"""Compiled files on disk, shared safely between threads and processes."""

import hashlib
import os
import tempfile
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

Loaded = TypeVar("Loaded")


def folder() -> Path:
    return Path(
        os.environ.get("SIMPLEGEMM_CACHE_DIR") or user_cache_path("simplegemm")
    ).expanduser()


def digest(*parts: str | bytes) -> str:
    encoded = (part.encode() if isinstance(part, str) else part for part in parts)
    return hashlib.sha256(b"\0".join(encoded)).hexdigest()[:32]


def digest_files(paths: Iterable[Path]) -> str:
    return digest(*(path.read_bytes() for path in sorted(paths)))


def holds(key: str, suffix: str) -> bool:
    try:
        return _find_intact(_entry(key), suffix) is not None
    except OSError:
        return False


def fetch(
    key: str, suffix: str, build: Callable[[], bytes], load: Callable[[Path], Loaded]
) -> Loaded:
    """Load the entry for `key`, building it first unless an intact one is there.

    `key` must spell out everything that the file's contents depend on.
    """
    entry = _entry(key)
    contents = None
    try:
        path = _find_intact(entry, suffix)
        if path is None:
            entry.mkdir(parents=True, exist_ok=True)
            with FileLock(entry / "lock"):
                path = _find_intact(entry, suffix)
                if path is None:
                    contents = _build_outside_cache(build)
                    path = _publish(entry, suffix, contents)
    except _BuildError as failure:
        raise failure.cause from None
    except OSError as error:
        warnings.warn(
            f"simplegemm cannot write its kernel cache in {folder()} ({error.strerror}), so every "
            "process compiles again. Set SIMPLEGEMM_CACHE_DIR to a writable folder.",
            stacklevel=1,
        )
        with tempfile.TemporaryDirectory() as scratch:
            return load(_publish(Path(scratch), suffix, contents or build()))
    return load(path)


def fill(key: str, suffix: str, build: Callable[[], bytes]) -> None:
    """Build the entry for `key`, unless it is there or another process is building it."""
    entry = _entry(key)
    entry.mkdir(parents=True, exist_ok=True)
    with suppress(Timeout), FileLock(entry / "lock", timeout=0):
        if _find_intact(entry, suffix) is None:
            _publish(entry, suffix, build())


class _BuildError(Exception):
    """Keeps a compiler's OSError from being blamed on the cache folder."""

    def __init__(self, cause: OSError) -> None:
        self.cause = cause


def _build_outside_cache(build: Callable[[], bytes]) -> bytes:
    try:
        return build()
    except OSError as error:
        raise _BuildError(error) from error


def _entry(key: str) -> Path:
    return folder() / "kernels" / digest(key)


def _find_intact(entry: Path, suffix: str) -> Path | None:
    """A file is named after its contents, so a damaged one is a miss."""
    candidates = entry.glob(f"*{suffix}")
    return next((path for path in candidates if path.stem == digest(path.read_bytes())), None)


def _publish(entry: Path, suffix: str, contents: bytes) -> Path:
    draft = entry / "draft"
    try:
        draft.write_bytes(contents)
        return draft.replace(entry / f"{digest(contents)}{suffix}")
    finally:
        draft.unlink(missing_ok=True)
