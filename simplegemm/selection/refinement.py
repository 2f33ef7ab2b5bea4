"""A small network that reorders a cost model's finalists.

Counts and prices miss what depends on where tiles fall, such as which requests merge on their way
to L2. The network learns that from a card's timings, as a factor on each finalist's estimate.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

FINALISTS = 32  # It is fitted to likely winners, and knows nothing of the rest.

Ranges = dict[str, tuple[float, float]]


class Refinement:
    """Each input is held to the range that was measured."""

    def __init__(self, facts: Ranges, traits: Ranges, layers: list[list[list[float]]]) -> None:
        """`facts` depend on the problem's sizes, and go in as logarithms; `traits` do not.

        A layer has a row for each output: a weight for each input, and then a constant.
        """
        self.facts, self.traits, self.layers = facts, traits, layers
        limits = np.array([*facts.values(), *traits.values()], np.float32)
        first, *later = arrays = [np.array(each, np.float32) for each in layers]
        inputs, outputs = [each.shape[-1] - 1 for each in arrays], list(map(len, arrays))
        if limits.shape != (inputs[0], 2) or outputs != [*inputs[1:], 1]:
            raise ValueError("the refinement's layers do not fit its inputs, or each other")
        if not all(np.isfinite(each).all() for each in (limits, *arrays)):
            raise ValueError("the refinement needs finite numbers")
        self._lowest, self._highest = limits[: len(facts)].T[..., None]
        self._of_facts, self._of_traits = np.hsplit(first, [len(facts)])
        self._later = [np.hsplit(each, [-1]) for each in later]

    @property
    def stored(self) -> dict[str, Any]:
        return {"facts": self.facts, "traits": self.traits, "layers": self.layers}

    def biases(self, traits: Mapping[str, np.ndarray], count: int) -> np.ndarray:
        """What the traits of so many candidates add in the first layer."""
        inputs = [*held(traits, self.traits, count), np.ones(count)]
        return product(self._of_traits, np.array(inputs, np.float32))

    def factors(self, facts: Mapping[str, Any], biases: np.ndarray) -> np.ndarray:
        inputs = np.log(as_table([facts.get(name, 1) for name in self.facts], biases.shape[1]))
        sums = self._of_facts @ np.minimum(np.maximum(inputs, self._lowest), self._highest) + biases
        for weights, constants in self._later:
            sums = weights @ np.maximum(sums, 0) + constants
        return np.exp(sums[0])


def held(traits: Mapping[str, np.ndarray], ranges: Ranges, count: int) -> list[np.ndarray]:
    """So that no guess strays far from what was measured. A missing trait takes its lowest."""
    return [np.clip(traits.get(name, np.full(count, x[0])), *x) for name, x in ranges.items()]


def product(weights: Any, inputs: Any) -> np.ndarray:
    """Without BLAS, which would wake a thread on every core and leave them spinning."""
    return np.einsum("oi,ic->oc", weights, inputs)


def as_table(rows: list, count: int) -> np.ndarray:
    """A row is a number for each of so many candidates, or one number for them all."""
    table = np.empty((len(rows), count), np.float32)
    for at, row in enumerate(rows):
        table[at] = row
    return table
