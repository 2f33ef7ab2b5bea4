"""`enable`'s `precision`: one name for every type that offers it, or a name for each type."""

from collections.abc import Mapping
from typing import Any

import torch

from ...core.device import AmdDevice, Device
from ...core.dtypes import Precision
from ...core.problem import Problem
from ...nvidia.lowerings.ozaki import why_not_emulated
from ...nvidia.planner import simplified
from ..autograd import PRECISIONS, check_precision

ByType = frozenset[tuple[torch.dtype, str]]  # hashable, so that equal requests share their routes


def by_type(precision: Any) -> ByType:
    """A real type's entry also serves its complex type, unless that has one of its own."""
    if not isinstance(precision, Mapping):
        check_precision(precision)
        return frozenset((x, precision) for x, names in PRECISIONS.items() if precision in names)
    for dtype, name in precision.items():
        if dtype not in PRECISIONS:
            raise TypeError(f"precision has the key {dtype!r}; use a type such as torch.float64")
        if name not in (None, *PRECISIONS[dtype]):
            choices = " or ".join(map(repr, (None, *PRECISIONS[dtype])))
            raise ValueError(f"precision[{dtype}] is {name!r}; that type takes {choices}")
    names = {dtype: precision.get(dtype, precision.get(dtype.to_real())) for dtype in PRECISIONS}
    return frozenset((dtype, name) for dtype, name in names.items() if name)


def settled(problem: Problem, device: Device) -> Problem:
    """Without "ozaki" if it will not be emulated, so that it is routed and reported as it runs."""
    if problem.precision != Precision.OZAKI:
        return problem
    is_native = isinstance(device, AmdDevice) or why_not_emulated(
        simplified(problem)[0], device, None
    )
    return problem._replace(precision=Precision.NATIVE) if is_native else problem
