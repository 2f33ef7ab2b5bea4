"""What `tune` measured against the vendor's library: its time over ours, for each problem."""

import warnings
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from filelock import FileLock

from ..core.device import Device
from ..core.documents import Format
from ..core.problem import Problem
from . import tables

FORMAT = Format("simplegemm-gains", 1)
key = tables.key


def of(device: Device) -> dict[str, float]:
    """By the `key` of each normalized problem."""
    return _read_once(_path_in(tables.user_folder(), device))


def save(folder: Path, device: Device, gains: Mapping[Problem, float]) -> None:
    """Add to the file beside the device's table. One that cannot be read raises, and stays."""
    path = _path_in(folder, device)
    with FileLock(folder / ".lock"):
        entries = _read(path) | {key(problem): gain for problem, gain in gains.items()}
        FORMAT.write(path, {"gpu": device.name, "entries": dict(sorted(entries.items()))})
    _read_once.cache_clear()


def _path_in(folder: Path, device: Device) -> Path:
    return tables.path_in(folder, device, ".gains.json")


def _read(path: Path) -> dict[str, float]:
    try:
        entries = FORMAT.read(path).get("entries")
    except (FileNotFoundError, NotADirectoryError):
        return {}
    if not isinstance(entries, dict) or any(type(x) not in (int, float) for x in entries.values()):
        raise ValueError(f'{path} needs "entries" that map problems to numbers')
    return entries


@cache
def _read_once(path: Path) -> dict[str, float]:
    try:
        return _read(path)
    except (OSError, ValueError) as error:
        warnings.warn(f"simplegemm ignores a file of gains: {error}", stacklevel=1)
        return {}
