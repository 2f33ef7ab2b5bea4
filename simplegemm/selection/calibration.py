"""Corrects the cost models' rough estimates with what was measured on a card.

A correction is a small neural network, from a candidate's features to the logarithm of its measured
time over its estimate. It is data: `simplegemm tune --fit` makes one for the card at hand.
"""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..configs import Config
from ..core import shipped
from ..core.device import Device
from ..core.documents import Format
from . import tables

FORMAT = Format("simplegemm-costs", 1)
FEATURE_COUNTS, TILED_FEATURES = {"Sm90": 48}, 10  # of `cost_wgmma`, and of the other models
REFERENCE = "nvidia-h200.costs.json"  # for the Hopper cards that have no costs of their own


class Survey(NamedTuple):
    """What a cost model knows of the candidates for one problem."""

    configs: Sequence[Config]
    estimates: np.ndarray  # in microseconds
    features: np.ndarray  # (feature, candidate)
    is_useful: np.ndarray  # false where another candidate plainly does the same work better


@dataclass(frozen=True, eq=False)
class Correction:
    # Features are held to the range that was measured, so that no guess strays far from it.
    lowest: np.ndarray
    highest: np.ndarray
    layers: list[tuple[np.ndarray, np.ndarray]]  # the weights and biases of each

    def factors(self, features: np.ndarray) -> np.ndarray:
        values = np.minimum(np.maximum(features, self.lowest), self.highest)
        for weights, biases in self.layers[:-1]:
            values = np.maximum(weights @ values + biases, 0)
        weights, biases = self.layers[-1]
        return np.exp(weights @ values + biases)[0]


def path_in(folder: Path, device: Device) -> Path:
    return tables.path_in(folder, device, ".costs.json")


def correction_for(device: Device, family: str) -> Correction | None:
    """The user's own comes first. A card with none runs on the rough estimates."""
    return _load(device, family, tables.user_folder(), shipped.TABLES)


@cache
def _load(
    device: Device, family: str, user_folder: Path, shipped_folder: Path
) -> Correction | None:
    paths = [path_in(folder, device) for folder in (user_folder, shipped_folder)]
    for path in paths + [shipped_folder / REFERENCE] * (device.capability == (9, 0)):
        try:
            if stored := _read(path).get(family):
                lowest, highest, *layers = (np.array(each, np.float32, ndmin=2) for each in stored)
                correction = Correction(
                    lowest.T, highest.T, [(x[:, 1:].copy(), x[:, :1].copy()) for x in layers]
                )
                if len(correction.lowest) != FEATURE_COUNTS.get(family, TILED_FEATURES):
                    raise ValueError("they are for another cost model; run `simplegemm tune --fit`")
                correction.factors(correction.lowest)  # so that a damaged one fails here
                return correction
        except (OSError, ValueError, TypeError, IndexError) as error:
            warnings.warn(f"simplegemm ignores the costs in {path}: {error}", stacklevel=1)
    return None


def save(folder: Path, device: Device, corrections: Mapping[str, Correction]) -> Path:
    """Each family has its lowest and highest features, then each layer's rows, biases first."""
    path = path_in(folder, device)
    families = _read(path)
    for family, own in corrections.items():
        arrays = (own.lowest[:, 0], own.highest[:, 0], *(np.hstack(x[::-1]) for x in own.layers))
        families[family] = [each.astype(float).round(5).tolist() for each in arrays]
    FORMAT.write(path, {"gpu": device.name, "families": families})
    _load.cache_clear()
    return path


def _read(path: Path) -> dict[str, list]:
    try:
        return dict(FORMAT.read(path).get("families", ()))
    except (FileNotFoundError, NotADirectoryError):
        return {}
