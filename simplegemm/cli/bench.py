"""`simplegemm bench`: a suite of problems beside the vendor's BLAS."""

import math
from pathlib import Path
from typing import Annotated

import torch
import typer

from ..benchmark import compare, overheads, rivals, suite
from ..benchmark.check import WrongResultError
from ..benchmark.peers import PEER, NoPeerError
from ..benchmark.populations import DEFAULT_COUNT
from ..benchmark.results import METHODS, Results, RowResult
from ..benchmark.suite import Row
from ..core import shipped
from ..core.device import describe
from .info import versions
from .options import (
    Classes,
    Count,
    GpuName,
    JsonPath,
    MoreOptions,
    PlotPath,
    Populations,
    Seed,
    chosen,
    drawn,
    example_case,
    in_classes,
    use_gpu,
)
from .output import check_outputs, one_line, print_table, track
from .prepare import compile_plans, skip_if_refused
from .report import present

OVERHEADS = {"overhead": overheads.repeated_call, "cold": overheads.cold_call}
ALL_METHODS = (*METHODS, *OVERHEADS)
POPULATION_METHODS = ["flushed", "rotating"]


def bench(
    suite_file: Annotated[
        Path | None, typer.Argument(metavar="SUITE", help="A CSV file. Default: the shipped suite.")
    ] = None,
    classes: Classes = None,
    populations: Populations = None,
    seed: Seed = 0,
    count: Count = DEFAULT_COUNT,
    dtype: Annotated[str, typer.Option(metavar="TYPE", help="Of the drawn shapes.")] = "bf16",
    options: MoreOptions = "",
    methods: Annotated[
        list[str] | None,
        typer.Option("--method", metavar="NAMES", help=f"Only some of {', '.join(ALL_METHODS)}."),
    ] = None,
    seconds: Annotated[
        float, typer.Option(help="Of sustained load, for each contender and row.")
    ] = 1.0,
    cublaslt: Annotated[
        bool, typer.Option("--cublaslt", help="Also time the fastest of cuBLASLt's 16 first picks.")
    ] = False,
    json: JsonPath = None,
    plot: PlotPath = None,
    device: GpuName = "cuda",
    list_rows: Annotated[
        bool, typer.Option("--list", help="Only print the rows as read. Needs no GPU.")
    ] = False,
) -> None:
    """Measure a suite of problems beside the vendor's BLAS."""
    if populations:
        methods = methods or POPULATION_METHODS
    else:
        suite_file = suite_file or shipped.SUITE
    rows = suite.read(suite_file) if suite_file else []
    if options and not populations:
        raise ValueError("--options is for drawn shapes; a suite's rows have their own")
    like = example_case(dtype, None, None, None, None, None, options)
    rows += map(Row.of, drawn(populations, seed, count, like))
    rows = in_classes(rows, classes)
    methods = chosen("--method", methods, ALL_METHODS)
    if not 0 < seconds < math.inf:
        raise ValueError(f"--seconds is {seconds}; it must be a positive number")
    if list_rows:
        listed = ((row.group, row.name) for row in rows)
        print_table(f"{len(rows)} rows", ["class", "problem"], listed, text_columns=2)
        return
    if cublaslt and torch.version.hip:
        raise ValueError("--cublaslt needs an NVIDIA GPU")
    check_outputs(suite_file, json, plot)
    gpu = describe(use_gpu(device))
    rows = [skip_if_refused(row) for row in rows] if set(methods) & set(METHODS) else []
    cases = [row.case for row in rows if row.case]
    cases += overheads.cases() if "overhead" in methods else ()
    compile_plans((case.plan() for case in cases), gpu.target)

    results = Results(gpu.name, PEER, versions(), seconds, seed=seed if populations else None)
    results.memory_rate = gpu.memory_rate
    try:
        for row in track(rows, "Measuring", len(rows)):
            results.rows.append(_measure(row, methods, seconds, cublaslt))
        for name, measure in OVERHEADS.items():
            if name in methods:
                results.overheads |= measure()
    finally:  # an interrupted run keeps what it has measured
        if results.rows or results.overheads:
            if json:
                results.save(json)
            present(results, plot if results.methods else None)
    if failures := [row for row in results.rows if row.failed]:
        raise RuntimeError(f"{len(failures)} of {len(rows)} rows failed: {failures[0].failed}")
    if not results.methods and (rows or plot):
        raise ValueError("no row was timed" + (", so there is nothing to plot" if plot else ""))


def _measure(row: Row, methods: list[str], seconds: float, cublaslt: bool) -> RowResult:
    if row.case is None:
        return RowResult(row.group, row.name, skipped=row.skipped)
    try:
        measured = compare.measure(row.case, methods, seconds, cublaslt)
        return rivals.added_to(measured, row.case, seconds)
    except NoPeerError as reason:
        return RowResult(row.group, row.name, skipped=str(reason))
    except (WrongResultError, torch.OutOfMemoryError) as error:
        return RowResult(row.group, row.name, failed=one_line(error))
