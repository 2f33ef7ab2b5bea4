"""The kernels that `nvidia.catalog` does not list, found by planning sample problems."""

from contextlib import suppress
from dataclasses import replace
from itertools import product

from .. import selection
from ..benchmark.cases import LAYOUTS, Case
from ..configs.direct import TILES, Direct
from ..core.device import Device
from ..kernels.interface import Spec
from ..nvidia import make_plan
from ..nvidia.catalog import Epilogue
from ..nvidia.planner import normalize
from .prepare import specs_of

LAYER_ROWS = (1, 8, 16, 32, 64, 128, 512, 4096, 32768)
LAYER_SIZES = ((1024, 1024), (1024, 8192), (16384, 4096))  # N and K
DIRECT_SIZES = ((16, 64, 32), (5, 7, 9))  # which load vectors, and which cannot


def layer_specs(
    device: Device, example: Case, layouts: list[str], terms: list[Epilogue]
) -> list[Spec]:
    """Of every candidate for aligned layers from one token to a long prompt."""
    specs: list[Spec] = []
    layouts = [each for each in layouts if each[1] == "k" or not example.problem().b.packing]
    for layout, epilogue in product(layouts, terms):
        plans = {}
        for m, (n, k) in product(LAYER_ROWS, LAYER_SIZES):
            problem = replace(example, m=m, n=n, k=k, layout=layout, **epilogue._asdict()).problem()
            for each in selection.candidates(normalize(problem)[0], device, example.config):
                if (key := (each.compiled, each.splits_through_workspace)) not in plans:
                    plans[key] = make_plan(problem, device, each)
        specs += specs_of(plans.values())
    return specs


def direct_specs(device: Device, example: Case) -> list[Spec]:
    """In every layout, as it may swap A and B. One variant serves all of BLAS's epilogues."""
    wanted, plans = example.config or Direct(), []
    tiles = [wanted.tile] if wanted.tile else TILES[example.dtype.size]
    for tile, splits, layout, (m, n, k) in product(tiles, (1, 2), LAYOUTS, DIRECT_SIZES):
        problem = replace(example, m=m, n=n, k=k, layout=layout).problem()
        with suppress(ValueError):  # The tensor cores' tile has only one layout.
            plans.append(make_plan(problem, device, replace(wanted, tile=tile, split_k=splits)))
    return specs_of(plans)
