"""Tuning tables: the measured best config for each problem, in one file for each GPU model."""

import os
import re
import warnings
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path

from filelock import FileLock
from platformdirs import user_data_path

from ..configs import Config
from ..core import shipped
from ..core.device import Device
from ..core.documents import Format
from ..core.problem import Problem

FORMAT = Format("simplegemm-table", 1)


def user_folder() -> Path:
    return _folder(os.environ.get("SIMPLEGEMM_TABLE_DIR"))


@cache
def _folder(chosen: str | None) -> Path:
    return Path(chosen or user_data_path("simplegemm") / "tables").expanduser()


@cache
def path_in(folder: Path, device: Device, suffix: str = ".json") -> Path:
    return folder / ("-".join(re.findall("[a-z0-9]+", device.name.lower())) + suffix)


def search_paths(device: Device) -> list[Path]:
    """The user's table comes first, so it wins."""
    return [path_in(folder, device) for folder in (user_folder(), shipped.TABLES)]


def key(problem: Problem) -> str:
    """What decides the best config for a normalized problem. Part of the file format."""
    sizes = "x".join(map(str, (*problem.batch, problem.m, problem.n, problem.k)))
    words = [sizes, f"{problem.a.dtype},{problem.b.dtype}->{problem.c.dtype}", problem.layout]
    aligned = (problem.a.is_aligned, problem.b.is_aligned, problem.c.has_whole_vectors)
    words += [f"unaligned-{name}" for name, ok in zip("abc", aligned, strict=True) if not ok]
    words += ["beta"] * problem.reads_c + [*problem.epilogue.inputs]
    words += ["scales"] * problem.is_scaled + ["batch-invariant"] * problem.batch_invariant
    return " ".join(words + [word for word in (problem.activation, problem.precision) if word])


def entries_for(problem: Problem, device: Device) -> Iterator[tuple[str, Path]]:
    """The problem's config as each table spells it, and that table."""
    for path in search_paths(device):
        if (table := _read_once(path)) and (text := table.get(key(problem))) is not None:
            yield text, path


def read(path: Path) -> dict[str, str]:
    try:
        entries = FORMAT.read(path).get("entries")
    except (FileNotFoundError, NotADirectoryError):
        return {}
    if not isinstance(entries, dict) or not all(isinstance(each, str) for each in entries.values()):
        raise ValueError(f'{path} needs "entries" that map problems to configs, both as text')
    return entries


def save(folder: Path, device: Device, winners: Mapping[Problem, Config]) -> Path:
    """Add to the device's table. One that cannot be read raises, and stays as it is."""
    path = path_in(folder, device)
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        entries = read(path) | {key(problem): repr(config) for problem, config in winners.items()}
        FORMAT.write(path, {"gpu": device.name, "entries": dict(sorted(entries.items()))})
    _read_once.cache_clear()
    return path


@cache
def _read_once(path: Path) -> dict[str, str]:
    try:
        return read(path)
    except (OSError, ValueError) as error:
        warnings.warn(f"simplegemm ignores a tuning table: {error}", stacklevel=1)
        return {}
