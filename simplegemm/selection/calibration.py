"""A cost model counts each kind of work and gives it a rough price. A card's costs correct those.

The logarithm of each price's factor is linear in the candidate's traits, such as its tile and
schedule. A `Refinement` may then reorder the best. Both are data: `simplegemm tune --fit` makes
them for the card at hand.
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
from .refinement import FINALISTS, Ranges, Refinement, held, product

FORMAT = Format("simplegemm-costs", 1)
REFERENCE = "nvidia-h100-80gb-hbm3.costs.json"  # for Hopper cards with no costs of their own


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
    facts: dict[str, Any]  # for a refinement. Each is positive: one number, or one for each.

    @property
    def configs(self) -> Sequence[Config]:
        return self.pool.configs

    def busy(self, correction: "Correction | None") -> np.ndarray:
        """(unit, candidate), in microseconds."""
        return (self.pool.units @ (self.counts * _prices(self.pool, correction))).astype(float)

    def estimates(self, correction: "Correction | None") -> np.ndarray:
        """In microseconds."""
        times = total(busy := self.busy(correction))
        (useful,) = self.is_useful.nonzero()
        if not (correction and (network := correction.refinement) and len(useful)):
            return times
        at = useful[times[useful].argsort()[:FINALISTS]]
        factors = network.factors(self.facts_of(at, busy), _biases(self.pool, network)[:, at])
        refined = times * factors.max()  # The others stay behind the finalists.
        refined[at] = times[at] * factors
        return refined

    def facts_of(self, at: np.ndarray, busy: np.ndarray) -> dict[str, Any]:
        """Of some candidates. The first is the estimate."""
        estimate = total(own := busy[:, at])
        shares = {f"unit {unit}": each for unit, each in enumerate(0.5 + own / estimate)}
        facts = {name: x[at] if type(x) is np.ndarray else x for name, x in self.facts.items()}
        return {"estimate": estimate} | shares | facts


def total(busy: Any) -> Any:
    """From each unit's time, in NumPy or PyTorch. The first unit's overlaps with no other's.

    The others overlap well but not fully: a norm is a maximum that feels the runners-up.
    """
    return busy[0] + (((busy[1:] ** 2) ** 2).sum(0) ** 0.5) ** 0.5


@dataclass(frozen=True, eq=False)
class Correction:
    """Work or a trait that it does not name keeps its rough price."""

    ranges: Ranges  # of the traits
    weights: dict[str, list[float]]  # of each kind of work: a constant, then one for each trait
    refinement: Refinement | None = None


@lru_cache(maxsize=1024)
def _prices(pool: Pool, correction: Correction | None) -> np.ndarray:
    if correction is None:
        return np.array(list(pool.prices.values()), np.float32)
    count = len(pool.configs)
    inputs = [np.ones(count), *held(pool.traits, correction.ranges, count)]
    weights = [correction.weights.get(work, [0] * len(inputs)) for work in pool.prices]
    return _prices(pool, None) * np.exp(product(weights, inputs), dtype=np.float32)


@lru_cache(maxsize=1024)
def _biases(pool: Pool, network: Refinement) -> np.ndarray:
    return network.biases(pool.traits, len(pool.configs))


def path_in(folder: Path, device: Device) -> Path:
    return tables.path_in(folder, device, ".costs.json")


def correction_for(device: Device, family: str) -> Correction | None:
    """The user's own comes first. A card with none runs on the rough prices."""
    return _load(device, family, tables.user_folder(), shipped.TABLES)


def inherited(device: Device, family: str, folder: Path) -> Correction | None:
    """What the card would run on, if the folder held no costs for it."""
    own = path_in(folder, device).resolve()
    paths = _shipped_paths(device, shipped.TABLES)
    return _first_of([each for each in paths if each.resolve() != own], family)


@cache
def _load(
    device: Device, family: str, user_folder: Path, shipped_folder: Path
) -> Correction | None:
    return _first_of(
        [path_in(user_folder, device), *_shipped_paths(device, shipped_folder)], family
    )


def _shipped_paths(device: Device, folder: Path) -> list[Path]:
    return [path_in(folder, device)] + [folder / REFERENCE] * (device.capability == (9, 0))


def _first_of(paths: list[Path], family: str) -> Correction | None:
    for path in paths:
        try:
            if stored := _read(path).get(family):
                return _checked(stored)
        except (OSError, ValueError, TypeError, AttributeError, IndexError) as error:
            warnings.warn(f"simplegemm ignores the costs in {path}: {error}", stacklevel=1)
    return None


def _checked(stored: Any) -> Correction:
    network = stored.get("refinement")
    own = Correction(**stored | {"refinement": network and Refinement(**network)})
    for values, length in ((own.ranges, 2), (own.weights, 1 + len(own.ranges))):
        numbers = np.array(list(values.values()))
        if numbers.shape != (len(values), length) or not np.isfinite(numbers).all():
            raise ValueError("each trait needs a range, and each kind of work a weight for it")
    return own


def save(folder: Path, device: Device, corrections: Mapping[str, Correction]) -> Path:
    path = path_in(folder, device)
    families = _read(path) | {
        family: vars(own) | {"refinement": own.refinement and own.refinement.stored}
        for family, own in corrections.items()
    }
    FORMAT.write(path, {"gpu": device.name, "families": families})
    _load.cache_clear()
    return path


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(FORMAT.read(path).get("families", ()))
    except (FileNotFoundError, NotADirectoryError):
        return {}
