"""Measures one case beside the vendor's BLAS."""

import math
from collections.abc import Callable, Sequence

from ..core.problem import ceil_div
from . import metrics, overheads, peers, timing
from .cases import Case, Operands
from .layer_cases import LayerCase
from .results import RowResult, Times
from .timing import Work

Contender = Callable[[Operands], Work]

ROTATED_L2_SIZES = 3
MAX_COPIES = 2048  # bounds a graph's length; only operands of a few KiB fall short of L2 by it
GRAPH_MICROSECONDS = 1000  # hides the graph's start, and ends before the power limit bites


def measure(
    case: Case, methods: Sequence[str], sustained_seconds: float, with_cublaslt: bool = False
) -> RowResult:
    """Raises WrongResultError for a wrong product or an impossible time, and NoPeerError."""
    data = case.operands()
    error = case.verify(data)
    peers.try_once(case.peer(data))
    extra_bytes = overheads.extra_memory(case.ours(data))
    contenders: list[Contender] = [case.ours, case.peer]
    no_cublaslt = None
    if with_cublaslt and isinstance(case, LayerCase):
        no_cublaslt = "it is asked only for plain products"
    elif with_cublaslt:
        from . import cublaslt  # only for NVIDIA GPUs

        try:
            contenders.append(cublaslt.fastest(case, data))
        except peers.NoPeerError as reason:
            no_cublaslt = str(reason)
    times = time_each(case, data, contenders, methods, sustained_seconds)
    return RowResult(
        case.group,
        str(case),
        case.flops,
        repr(case.plan().config),
        error.relative,
        extra_bytes,
        {method: Times(*each) for method, each in times.items()},
        no_cublaslt=no_cublaslt,
        bytes=case.traffic,
    )


def time_each(
    case: Case,
    data: Operands,
    contenders: Sequence[Contender],
    methods: Sequence[str],
    sustained_seconds: float,
) -> dict[str, list[float]]:
    """By method, each contender's microseconds."""
    times = {}
    if "flushed" in methods:
        times["flushed"] = timing.flushed([contender(data) for contender in contenders])
    if "rotating" in methods or "sustained" in methods:
        graphs = rotations(case, data, contenders)
        if "rotating" in methods:
            times["rotating"] = timing.rotating(graphs)
        if "sustained" in methods:
            times["sustained"] = timing.sustained(graphs, sustained_seconds)
    peak = metrics.current_peak_tflops(case)
    for by_contender in times.values():
        for microseconds in by_contender:
            metrics.check_time(case, microseconds, peak)
    return times


def rotations(case: Case, data: Operands, contenders: Sequence[Contender]) -> list[list[Work]]:
    """Each contender's launches for one graph, over the same copies of the operands."""
    copies = [data, *(data.clone() for _ in range(copy_count(case, timing.l2_bytes()) - 1))]
    return [_graph_launches(contender, copies) for contender in contenders]


def copy_count(case: Case, l2_bytes: int) -> int:
    return min(ceil_div(ROTATED_L2_SIZES * l2_bytes, case.bytes), MAX_COPIES)


def _graph_launches(contender: Contender, copies: list[Operands]) -> list[Work]:
    """Whole rounds of the copies, so that one replay never starts on data from the last."""
    launches = [contender(data) for data in copies]
    each = max(1.0, min(timing.flushed_launches(launches[0], 2)))
    return launches * math.ceil(GRAPH_MICROSECONDS / (each * len(launches)))
