"""Every kernel that selection can ask for, so that a cache can be filled ahead of time."""

from collections.abc import Iterable
from itertools import chain, product
from typing import NamedTuple

from ..configs import Config, Simt, family_of
from ..core import epilogue as core
from ..core.device import Device
from ..core.dtypes import FP32, DType, Precision
from ..core.operand import VECTOR_BYTES, Operand
from ..core.problem import Problem
from ..kernels.interface import Spec
from ..selection import candidates, survey
from .planner import epilogue_alone, launches, product_of, simplified

# Few tiles and a long K admit every way of splitting, and few rows add the complex product that
# swaps its operands. A size of 1 changes the layout.
EXAMPLE_SIZES = tuple(product((1, 16, 64), (1, 64), (1, 8192)))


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
    examples = []
    b_scales = (False, True) if scales == "row" else (False,)  # B's may be one for all of its rows
    choices = product(layouts, epilogues, b_scales, EXAMPLE_SIZES, (True, False))
    for layout, epilogue, by_row, (m, n, k), is_aligned in choices:
        bias = _dense(out_dtype, (1, n), "bias")._replace(shape=(m, n)) if epilogue.bias else None
        beta = core.Scalar.BETA if epilogue.beta else core.Scalar.ZERO
        terms = core.Epilogue(core.Scalar.ALPHA, beta, epilogue.activation, bias)
        for a, b, c in product(
            _placements(dtype, (m, k), "A", layout[0] == "k", is_aligned),
            _placements(b_dtype or dtype, (n, k), "B", layout[1] == "k", is_aligned),
            _placements(out_dtype, (m, n), "C", True, is_aligned),
        ):
            a = a._replace(scale=_dense(FP32, (m, 1), "scale_a") if scales else None)
            b = b._replace(scale=_dense(FP32, (n, 1), "scale_b") if by_row else None)
            examples.append(simplified(Problem((), a, b, c, terms, Precision.named(precision)))[0])
    family = config or family_of(device)
    found = (_of_every_candidate(each, device, family) for each in dict.fromkeys(examples))
    return list(dict.fromkeys(chain.from_iterable(found)))


def _of_every_candidate(problem: Problem, device: Device, family: Config) -> list[Spec]:
    inner = product_of(problem)
    configs = candidates(inner, device, family)  # It refuses what `gemm` would refuse.
    if inner.k > 1:  # Selection leaves out those that are of no use at the example's size.
        configs = list(survey(inner, device, family)[1].configs)
    distinct: dict[tuple, Config] = {}
    for each in configs:
        in_cluster = isinstance(each, Simt) and each.adds_in_cluster(inner, device)
        key = each.compiled, each.splits_through_workspace, in_cluster
        if key not in distinct and each.why_not(inner, device) is None:
            distinct[key] = each
    steps = [step for each in distinct.values() for step in launches(problem, each, device)[0]]
    return [step.spec for step in (*steps, epilogue_alone(problem, family, device))]


def _placements(
    dtype: DType, shape: tuple[int, int], at: str, row_major: bool, is_aligned: bool
) -> list[Operand]:
    """A single column counts as column-major, unless it is one of a wider matrix."""
    if not row_major:
        return [each.transposed for each in _placements(dtype, shape[::-1], at, True, is_aligned)]
    dense = _dense(dtype, shape, at)._replace(alignment=VECTOR_BYTES if is_aligned else 1)
    return (
        [dense, dense._replace(strides=(VECTOR_BYTES, 0))] if dense.strides == (1, 0) else [dense]
    )


def _dense(dtype: DType, shape: tuple[int, int], at: str) -> Operand:
    rows, columns = shape
    return Operand(dtype, shape, (columns * (rows > 1), int(columns > 1)), (), VECTOR_BYTES, at)
