"""Every kernel that selection can ask for, so that a cache can be filled ahead of time."""

from collections.abc import Iterable
from itertools import product
from typing import NamedTuple

from ..configs import Config, family_of
from ..core import epilogue as core
from ..core.device import Device
from ..core.dtypes import FP32, DType, Precision
from ..core.operand import Operand
from ..core.problem import Problem
from ..kernels.interface import Spec
from ..selection import candidates
from .planner import epilogue_alone, launches, product_of, simplified

# Few tiles and a long K admit every way of splitting. Odd sizes add the unaligned paths, and few
# rows the complex product that swaps its operands.
EXAMPLE_SIZES = ((64, 64, 8192), (63, 63, 8191), (16, 64, 8192))


class Epilogue(NamedTuple):
    """The terms of a call. The persistent Hopper kernels are compiled for each combination."""

    beta: bool = False
    bias: bool = False
    activation: str | None = None


def specs(
    device: Device,
    dtype: DType,
    out_dtype: DType,
    layouts: Iterable[str],
    epilogues: Iterable[Epilogue],
    config: Config | None = None,
    *,
    precision: str | None = None,
    scales: str | None = None,
    b_dtype: DType | None = None,
) -> list[Spec]:
    """For calls of any size, batch and alignment whose C is row-major."""
    found: list[Spec] = []
    family = config or family_of(device)
    b_scales = (False, True) if scales == "row" else (False,)  # B's may be one for all of its rows
    for layout, epilogue, by_row, (m, n, k) in product(layouts, epilogues, b_scales, EXAMPLE_SIZES):
        a = _dense(dtype, m, k, "A", layout[0] == "k")
        b = _dense(b_dtype or dtype, n, k, "B", layout[1] == "k")
        bias = Operand(out_dtype, (m, n), (0, 1), (), 16, "bias") if epilogue.bias else None
        beta = core.Scalar.BETA if epilogue.beta else core.Scalar.ZERO
        example = Problem(
            batch=(),
            a=a._replace(scale=_dense(FP32, m, 1, "scale_a") if scales else None),
            b=b._replace(scale=_dense(FP32, n, 1, "scale_b") if by_row else None),
            c=_dense(out_dtype, m, n, "C"),
            epilogue=core.Epilogue(core.Scalar.ALPHA, beta, epilogue.activation, bias),
            precision=Precision.named(precision),
        )
        problem, _ = simplified(example)
        for candidate in candidates(product_of(problem), device, family):
            found += [step.spec for step in launches(problem, candidate, device)[0]]
        found.append(epilogue_alone(problem, family, device).spec)
    return list(dict.fromkeys(found))


def _dense(dtype: DType, rows: int, columns: int, at: str, row_major: bool = True) -> Operand:
    return Operand(dtype, (rows, columns), (columns, 1) if row_major else (1, rows), (), 16, at)
