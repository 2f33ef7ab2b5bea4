"""The kernels that `nvidia.catalog` does not list, found by planning sample problems."""

from contextlib import suppress
from dataclasses import replace
from itertools import product

from .. import selection
from ..benchmark.cases import LAYOUTS, Case
from ..configs.direct import Direct, variants_of
from ..core.device import Device
from ..kernels.interface import Spec
from ..nvidia import make_plan
from ..nvidia.catalog import Epilogue
from ..nvidia.launch import specs_of
from ..nvidia.planner import normalize, simplified
from ..selection import direct

LAYER_ROWS = (1, 8, 16, 32, 64, 128, 512, 4096, 32768)
LAYER_SIZES = ((1024, 1024), (1024, 8192), (16384, 4096))  # N and K
# These load vectors or cannot, and swap A and B or do not.
DIRECT_SIZES = ((16, 64, 64), (64, 16, 64), (5, 7, 67), (7, 5, 67))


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
            tiled = selection.candidates(normalize(problem)[0], device, example.config)
            others = {} if example.config else direct.entrants(simplified(problem)[0], device)
            for each in (*tiled, *others):
                if (key := (each.compiled, each.splits_through_workspace)) not in plans:
                    plans[key] = make_plan(problem, device, each)
        specs += specs_of(plans.values())
    return specs


def direct_specs(device: Device, example: Case) -> list[Spec]:
    """In every layout, as it may swap A and B. One variant serves all of BLAS's epilogues."""
    wanted, plans = example.config or Direct(), []
    kinds = [x for x in variants_of(example.dtype) if wanted.tile in (None, x[1])]
    kinds = [x for x in kinds if wanted.stages in (None, x[0])]
    for (stages, tile), splits, layout, (m, n, k) in product(kinds, (1, 2), LAYOUTS, DIRECT_SIZES):
        problem = replace(example, m=m, n=n, k=k, layout=layout).problem()
        config = replace(wanted, tile=tile, stages=stages, split_k=splits)
        with suppress(ValueError):  # Some tiles need one layout, one precision or a newer GPU.
            plans.append(make_plan(problem, device, config))
    return specs_of(plans)
