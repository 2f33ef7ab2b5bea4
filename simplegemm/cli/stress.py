"""`simplegemm stress`: a burn-in with CoralGemm's command line, and a verdict."""

import contextlib
import signal
import statistics
import sys
from collections.abc import Iterator
from typing import Annotated

import torch
import typer

from ..benchmark.peers import PEER
from ..core.device import describe
from ..core.documents import Format
from ..stress import job as jobs
from ..stress.cluster import Cluster, local_rank
from ..stress.record import Record, has_passed
from ..stress.run import Run
from ..stress.worker import make_workers
from .options import JsonPath, PlotPath, names_in
from .output import check_outputs, print_table

FORMAT = Format("simplegemm-stress", 1)
FAILED, INTERRUPTED = 1, 130
HEADERS = ["Device", "Model", "Throttled by", "Verified", "Wrong", "GFLOPS", "Peak °C", "W", "MHz"]


def stress(
    line: Annotated[
        list[str] | None,
        typer.Argument(metavar=f"[{jobs.USAGE} [WORDS]]", help=f"Words: {', '.join(jobs.WORDS)}."),
    ] = None,
    seconds: Annotated[
        float | None, typer.Option(help="In place of the arguments: a full load for this long.")
    ] = None,
    devices: Annotated[
        list[str] | None,
        typer.Option(metavar="INDICES", help="One worker on each, as in 0,2. Default: every GPU."),
    ] = None,
    vendor: Annotated[bool, typer.Option("--vendor", help=f"Drive {PEER} instead.")] = False,
    json: JsonPath = None,
    plot: PlotPath = None,
) -> None:
    """Repeat one product on every GPU, verify each result, and name the slow or faulty GPU."""
    if line and seconds is not None:
        raise ValueError("--seconds picks its own problem; pass it alone, or use TIME_SPAN")
    job = jobs.parse(line or [], vendor) if seconds is None else None
    indices = _indices(devices)
    job = job or jobs.parse(jobs.full_load(describe(indices[0]), seconds or 0), vendor)
    workers = make_workers(job, indices)
    if vendor:  # or its partial sums could be rounded to 16 bits, and fail the check
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    with contextlib.closing(Cluster()) as cluster:
        if cluster.rank == 0:
            check_outputs(None, json, plot)
            _print_caveats(workers[0].job, cluster)
        run = Run(job, workers, cluster)
        try:
            run.warm_up()
            with _stopping_on_signals(run):
                run.repeat()
        except (KeyboardInterrupt, BrokenPipeError):
            run.stop.set()
    if cluster.rank:  # torchrun would kill rank 0 for another's failure, before it has reported
        raise typer.Exit(FAILED if cluster.lost else 0)
    with contextlib.redirect_stdout(sys.stderr):
        _print_summary(run)
    if json:
        FORMAT.write(json, _log(run))
    if plot:
        from ..stress import plot as chart  # matplotlib is slow to import

        chart.save(run.records, f"{_library(run)}: {job.line}", plot)
    raise typer.Exit(INTERRUPTED * run.stop.is_set() if has_passed(run.records) else FAILED)


def _indices(devices: list[str] | None) -> list[int]:
    if not torch.cuda.is_available():
        raise ValueError(f"stress needs a GPU, and PyTorch {torch.__version__} finds none")
    visible = [str(index) for index in range(torch.cuda.device_count())]
    chosen = names_in(devices) or visible
    for name in chosen:
        if name not in visible:
            raise ValueError(f"--devices has {name!r}; the GPUs are 0 to {visible[-1]}")
    if (rank := local_rank()) is not None:
        if rank >= len(chosen):
            raise ValueError(
                f"local rank {rank} has no GPU, as this node has {len(chosen)}; "
                "start one rank for each, or name each rank's GPU in --devices"
            )
        chosen = [chosen[rank]]
    torch.cuda.set_device(int(chosen[0]))  # so that no other GPU gets a context
    return [int(name) for name in chosen]


def _print_caveats(job: jobs.Job, cluster: Cluster) -> None:
    caveats = job.caveats()
    if cluster.size > 1 and any(job.has("shared", operand) for operand in job.operands):
        caveats.append("matrices are shared only inside a process, so each rank has its own")
    for caveat in caveats:
        print("note:", caveat, file=sys.stderr)


@contextlib.contextmanager
def _stopping_on_signals(run: Run) -> Iterator[None]:
    """The first signal ends the run after this iteration, and a second one at once."""

    def stop(*_: object) -> None:
        run.stop.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    before = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _print_summary(run: Run) -> None:
    records = run.records
    print_table(f"{_library(run)}: {run.job.line}", HEADERS, map(_row, records), text_columns=3)
    for record in records:
        if record.is_slow(records):
            print(f"SLOW: {record} ran at {record.share_of_neighbours(records):.0%} of its peers")
        for fault in record.faults:
            print(f"FAIL: {record} {fault}")
    if has_passed(records):
        verdict = "INTERRUPTED" if run.stop.is_set() else "PASS"
        print(f"{verdict}: every result of {run.seconds:.1f} s was right")


def _row(record: Record) -> list[object]:
    reasons = sorted({reason for each in record.readings("throttled") for reason in each})
    celsius, watts, megahertz = map(record.readings, ("celsius", "watts", "megahertz"))
    figures = [record.gflops(), max(celsius, default=None)]
    figures += [statistics.median(values) if values else None for values in (watts, megahertz)]
    counts = [record.iterations, record.mismatch_count]
    numbers = ["-" if each is None else f"{each:,.0f}" for each in (*counts, *figures)]
    return [record, record.gpu.model, ", ".join(reasons) or "-", *numbers]


def _log(run: Run) -> dict[str, object]:
    return {
        "line": run.job.line,
        "library": _library(run),
        "seconds": run.seconds,
        "interrupted": run.stop.is_set(),
        "passed": has_passed(run.records),
        "devices": [record.as_json(run.records) for record in run.records],
    }


def _library(run: Run) -> str:
    return PEER if run.job.vendor else "simplegemm"
