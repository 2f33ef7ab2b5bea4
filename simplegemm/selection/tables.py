"""What `tune` has measured of each problem, in one file of each kind for each GPU model."""

import os
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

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
    words += [str(problem.b.packing)] if problem.b.packing else []
    words += ["gate"] * bool(problem.gate) + ["epilogue"] * bool(problem.epilogue.program)
    words += [f"groups-{problem.groups.axis}"] if problem.groups else []
    return " ".join(words + [word for word in (problem.activation, problem.precision) if word])


@dataclass(frozen=True)
class Store:
    """Files whose "entries" map the `key` of a problem to a value."""

    format: Format
    suffix: str
    title: str
    value_types: tuple[type, ...]
    value_words: str

    def read(self, path: Path) -> dict[str, Any]:
        try:
            entries = self.format.read(path).get("entries")
        except (FileNotFoundError, NotADirectoryError):
            return {}
        if not isinstance(entries, dict) or {*map(type, entries.values())} - {*self.value_types}:
            raise ValueError(f'{path} needs "entries" that map problems to {self.value_words}')
        return entries

    def save(self, folder: Path, device: Device, values: Mapping[Problem, Any]) -> Path:
        """Add to the device's file. One that cannot be read raises, and stays as it is."""
        path = path_in(folder, device, self.suffix)
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):
            entries = self.read(path) | {key(problem): each for problem, each in values.items()}
            self.format.write(path, {"gpu": device.name, "entries": dict(sorted(entries.items()))})
        _read_once.cache_clear()
        return path


WINNERS = Store(FORMAT, ".json", "a tuning table", (str,), "configs, both as text")
# The vendor's library's time over ours.
GAINS = Store(
    Format("simplegemm-gains", 1), ".gains.json", "a file of gains", (int, float), "numbers"
)
read = WINNERS.read


def save(folder: Path, device: Device, winners: Mapping[Problem, Config]) -> Path:
    return WINNERS.save(folder, device, {problem: repr(each) for problem, each in winners.items()})


def entries_for(problem: Problem, device: Device) -> Iterator[tuple[str, Path]]:
    """The problem's config as each table spells it, and that table."""
    for path in search_paths(device):
        if (table := _read_once(WINNERS, path)) and (text := table.get(key(problem))) is not None:
            yield text, path


def gains_of(device: Device) -> dict[str, float]:
    return _read_once(GAINS, path_in(user_folder(), device, GAINS.suffix))


@cache
def _read_once(store: Store, path: Path) -> dict[str, Any]:
    try:
        return store.read(path)
    except (OSError, ValueError) as error:
        warnings.warn(f"simplegemm ignores {store.title}: {error}", stacklevel=1)
        return {}
