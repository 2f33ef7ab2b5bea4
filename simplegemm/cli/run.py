"""`simplegemm M N K ITERS`: check and time one problem."""

import sys
import time
import warnings
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
import torch
import typer

from ..benchmark import metrics, peers, timing
from ..benchmark.cases import Case
from ..benchmark.peers import PEER
from ..core.documents import Format
from ..frontend import reference
from ..frontend.arrays import as_tensors
from .options import (
    BDTypeName,
    ConfigText,
    DTypeName,
    Layout,
    OutDTypeName,
    Precision,
    Scales,
    example_case,
    use_gpu,
)
from .output import track
from .prepare import check_memory

FORMAT = Format("simplegemm-run", 1)
TURN_LAUNCHES = 20
CPU_LABEL = "CPU reference path"


def run(
    m: Annotated[int, typer.Argument(metavar="M", help="Rows of A and C.")],
    n: Annotated[int, typer.Argument(metavar="N", help="Rows of B, and columns of C.")],
    k: Annotated[int, typer.Argument(metavar="K", help="Columns of A and B.")],
    iters: Annotated[int, typer.Argument(metavar="ITERS", min=1, help="Launches to time.")],
    dtype: DTypeName = "fp16",
    b_dtype: BDTypeName = None,
    out_dtype: OutDTypeName = None,
    precision: Precision = None,
    scales: Scales = None,
    layout: Layout = "kk",
    batch: Annotated[int, typer.Option(help="Products in each launch.")] = 1,
    config: ConfigText = None,
    device: Annotated[
        str | None, typer.Option(help="cuda, cuda:INDEX or cpu. Default: a GPU, if there is one.")
    ] = None,
    compare: Annotated[bool, typer.Option("--compare", help=f"Time {PEER} as well.")] = False,
    json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Check one product C = A @ B.T, then time it with L2 flushed before each launch."""
    like = example_case(dtype, b_dtype, out_dtype, precision, scales, config)
    case = replace(like, m=m, n=n, k=k, batch=batch, layout=layout.lower())
    if case.scales == "block":
        raise ValueError("block scales have no such run; put the problem in a suite for `bench`")
    on_gpu = torch.cuda.is_available() if device is None else device.lower() != "cpu"
    if on_gpu:
        use_gpu(device or "cuda")
    check_memory(case, on_gpu)
    if not on_gpu:
        notice = f"{'No GPU is used' if device else 'No GPU was found'}: timing the {CPU_LABEL}."
        notice += " --config and --compare need a GPU." if config or compare else ""
        print(notice, file=sys.stderr if json else sys.stdout, flush=True)
    figures = _on_gpu(case, iters, compare) if on_gpu else _on_cpu(case, iters)
    print(FORMAT.dumps(figures) if json else _as_text(figures))


def _on_gpu(case: Case, iters: int, compare: bool) -> dict[str, Any]:
    plan, data = case.plan(), case.operands()
    assert plan.config is not None
    error = case.verify(data)
    works = [case.ours(data), case.peer(data)] if compare else [case.ours(data)]
    if compare:
        peers.try_once(works[1])
    for work in works:
        timing.flushed_launches(work, 1)  # the first use of a timer, or of the peer, is slow
    totals = [0.0] * len(works)
    turns = range(0, iters, TURN_LAUNCHES)
    for turn, done in enumerate(track(turns, "Timing", len(turns))):
        for which in range(len(works))[:: -1 if turn % 2 else 1]:
            count = min(TURN_LAUNCHES, iters - done)
            totals[which] += sum(timing.flushed_launches(works[which], count))
    if data.c.isnan().any():
        raise RuntimeError("C holds a NaN after the timed launches")
    peak = metrics.current_peak_tflops(case)
    for total in totals:
        metrics.check_time(case, total / iters, peak)
    figures = _figures(case, iters, totals[0], plan.config.blk[:2], error.relative, peak)
    figures |= {"device": plan.device_name, "config": repr(plan.config)}
    if compare:
        figures["peer"] = {
            "name": PEER,
            "total_ms": totals[1] / 1000,
            "tflops": metrics.tflops(case.flops * iters, totals[1]),
            "ratio": totals[1] / totals[0],
        }
    return figures


def _on_cpu(case: Case, iters: int) -> dict[str, Any]:
    problem, data = case.problem(), case.operands("cpu")

    def work() -> None:  # not `gemm`, which sends host operands to a GPU if there is one
        data.c.copy_(reference.gemm(problem, as_tensors(*data), 1.0, 0.0))

    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # already announced
        error = case.verify(data, work)
    total = 0.0
    for _ in track(range(iters), "Timing", iters):
        start = time.perf_counter()
        work()
        total += 1e6 * (time.perf_counter() - start)
    return _figures(case, iters, total, (case.m, case.n), error.relative, peak=None)


def _figures(
    case: Case, iters: int, total: float, tile: tuple[int, int], error: float, peak: float | None
) -> dict[str, Any]:
    each = total / iters
    return {
        "device": CPU_LABEL,
        "config": None,
        "problem": str(case),
        "iters": iters,
        "total_ms": total / 1000,
        "tflops": metrics.tflops(case.flops, each),
        "bandwidth_gb_s": metrics.gigabytes_per_second(metrics.tile_traffic(case, *tile), each),
        "minimum_dram_gb_s": metrics.gigabytes_per_second(metrics.minimum_traffic(case), each),
        "peak_tflops": peak,
        "relative_error": error,
        "peer": None,
    }


def _as_text(figures: dict[str, Any]) -> str:
    """Scripts parse the lines for time, TFLOPS and bandwidth: their form must not change."""
    peak, peer = figures["peak_tflops"], figures["peer"]
    share = f"{figures['tflops'] / peak:.1%} of {peak:.0f} TFLOPS" if peak else "unknown"
    lines = [
        f"Device: {figures['device']}",
        f"Config: {figures['config'] or 'none'}",
        f"Problem: {figures['problem']}",
        f"Time elapse: {_decimal(figures['total_ms'])}ms",
        f"TFLOPS: {_decimal(figures['tflops'])}",
        f"Bandwidth: {_decimal(figures['bandwidth_gb_s'])}GB/s",
        f"Minimum DRAM traffic: {_decimal(figures['minimum_dram_gb_s'])}GB/s",
        f"Share of peak: {share}",
        f"Relative error: {figures['relative_error']:.2e} against float64",
    ]
    if peer:
        lines.append(
            f"{peer['name']}: {_decimal(peer['total_ms'])}ms, {_decimal(peer['tflops'])} TFLOPS; "
            f"its time over ours is {peer['ratio']:.3f}"
        )
    return "\n".join(lines)


def _decimal(value: float) -> str:
    """Six significant digits, and never an exponent."""
    return np.format_float_positional(value, precision=6, fractional=False, trim="0")
