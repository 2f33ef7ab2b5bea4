"""A cost model counts each kind of work and gives it a rough price. A card's costs correct those.

The logarithm of each price's factor is linear in the candidate's traits, such as its tile and
schedule. That is data: `simplegemm tune --fit` makes it for the card at hand.
"""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..configs import Config
from ..core import shipped
from ..core.device import Device
from ..core.documents import Format
from . import tables

FORMAT = Format("simplegemm-costs", 1)
REFERENCE = "nvidia-h200.costs.json"  # for the Hopper cards that have no costs of their own


@dataclass(frozen=True, eq=False)
class Pool:
    """Candidates, and what a cost model knows of them before it counts their work."""

    configs: Sequence[Config]
    prices: dict[str, np.ndarray]  # of each kind of work: microseconds for each candidate
    units: np.ndarray  # (unit, work): 1 where the unit of the GPU does the work
    traits: dict[str, np.ndarray]


class Survey(NamedTuple):
    """What a cost model knows of the candidates for one problem."""

    pool: Pool
    counts: np.ndarray  # (work, candidate)
    is_useful: np.ndarray  # false where another candidate plainly does the same work better

    @property
    def configs(self) -> Sequence[Config]:
        return self.pool.configs

    def estimates(self, correction: "Correction | None") -> np.ndarray:
        """In microseconds."""
        busy = self.pool.units @ (self.counts * _prices(self.pool, correction))
        return total(busy.astype(float))


def total(busy: Any) -> Any:
    """From each unit's time, in NumPy or PyTorch. The first unit's overlaps with no other's.

    The others overlap well but not fully: a norm is a maximum that feels the runners-up.
    """
    return busy[0] + (((busy[1:] ** 2) ** 2).sum(0) ** 0.5) ** 0.5


@dataclass(frozen=True, eq=False)
class Correction:
    """Work or a trait that it does not name keeps its rough price."""

    # Traits are held to the range that was measured, so that no guess strays far from it.
    ranges: dict[str, tuple[float, float]]
    weights: dict[str, list[float]]  # of each kind of work: a constant, then one for each trait


@lru_cache(maxsize=1024)
def _prices(pool: Pool, correction: Correction | None) -> np.ndarray:
    if correction is None:
        return np.array(list(pool.prices.values()), np.float32)
    ones = np.ones(len(pool.configs))
    held = [
        np.clip(pool.traits.get(name, lowest * ones), lowest, highest)
        for name, (lowest, highest) in correction.ranges.items()
    ]
    weights = [correction.weights.get(work, [0] * (1 + len(held))) for work in pool.prices]
    return _prices(pool, None) * np.exp(np.array(weights) @ [ones, *held], dtype=np.float32)


def path_in(folder: Path, device: Device) -> Path:
    return tables.path_in(folder, device, ".costs.json")


def correction_for(device: Device, family: str) -> Correction | None:
    """The user's own comes first. A card with none runs on the rough prices."""
    return _load(device, family, tables.user_folder(), shipped.TABLES)


@cache
def _load(
    device: Device, family: str, user_folder: Path, shipped_folder: Path
) -> Correction | None:
    paths = [path_in(folder, device) for folder in (user_folder, shipped_folder)]
    for path in paths + [shipped_folder / REFERENCE] * (device.capability == (9, 0)):
        try:
            if stored := _read(path).get(family):
                return _checked(stored)
        except (OSError, ValueError, TypeError, AttributeError) as error:
            warnings.warn(f"simplegemm ignores the costs in {path}: {error}", stacklevel=1)
    return None


def _checked(stored: Any) -> Correction:
    own = Correction(**stored)
    for values, length in ((own.ranges, 2), (own.weights, 1 + len(own.ranges))):
        numbers = np.array(list(values.values()))
        if numbers.shape != (len(values), length) or not np.isfinite(numbers).all():
            raise ValueError("each trait needs a range, and each kind of work a weight for it")
    return own


def save(folder: Path, device: Device, corrections: Mapping[str, Correction]) -> Path:
    path = path_in(folder, device)
    families = _read(path) | {family: vars(own) for family, own in corrections.items()}
    FORMAT.write(path, {"gpu": device.name, "families": families})
    _load.cache_clear()
    return path


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(FORMAT.read(path).get("families", ()))
    except (FileNotFoundError, NotADirectoryError):
        return {}
