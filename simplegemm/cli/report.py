"""`simplegemm report`: the tables and chart of a benchmark."""

from pathlib import Path
from typing import Annotated

import typer

from ..benchmark import metrics
from ..benchmark.overheads import LARGE_SIZE
from ..benchmark.results import LOSS, OF_CUBLASLT, Results
from .options import PlotPath
from .output import check_outputs, print_table

OVERHEAD_LINES = {
    "host_us": "Host time of a repeated call: {:.1f} us",
    "torch_host_us": "Host time of torch.mm: {:.1f} us",
    "extra_bytes": f"Extra GPU memory for aligned operands ({LARGE_SIZE} cubed): {{:,.0f}} bytes",
    "cold_call_s": "Cold first call, with an empty cache: {:.1f} s",
    "cold_process_s": "The whole cold process, with its imports: {:.1f} s",
}


def report(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="What `bench --json` saved.")],
    plot: PlotPath = None,
) -> None:
    """Show or plot a saved benchmark again. Needs no GPU."""
    check_outputs(file, plot=plot)
    present(Results.load(file), plot)


def present(results: Results, plot: Path | None) -> None:
    print(f"{results.gpu}. Ratios are {results.peer}'s time over ours: above 1, we are faster.\n")
    if any(column.endswith(OF_CUBLASLT) for column in results.columns):
        print(f"Columns marked{OF_CUBLASLT} compare with the fastest of cuBLASLt's first picks.\n")
    if any("groups=" in row.problem for row in results.rows):
        print("For rows with groups, the peer is PyTorch's own grouped product.\n")
    lacking = ((row.group, row.problem, row.no_cublaslt) for row in results.rows if row.no_cublaslt)
    print_table("Without cuBLASLt", ["class", "problem", "reason"], lacking, text_columns=3)
    failures = ((row.problem, *each) for row in results.rows for each in row.no_rivals.items())
    print_table("Libraries that failed", ["problem", "library", "reason"], failures, text_columns=3)
    skipped = ((row.group, row.problem, row.skipped) for row in results.rows if row.skipped)
    print_table("Skipped", ["class", "problem", "reason"], skipped, text_columns=3)
    if results.methods:
        _print_rows(results)
        _print_classes(results)
    failed = ((row.group, row.problem, row.failed) for row in results.rows if row.failed)
    print_table("FAILED", ["class", "problem", "reason"], failed, text_columns=3)
    for name, line in OVERHEAD_LINES.items():
        if name in results.overheads:
            print(line.format(results.overheads[name]))
    if plot:
        from ..benchmark.plot import save  # matplotlib is slow to import

        save(results, plot)


def _print_rows(results: Results) -> None:
    first, columns = results.methods[0], results.columns
    has_bandwidth = bool(results.memory_rate)  # which older files lack
    lines = [
        [
            row.group,
            row.problem,
            f"{row.times[first].ours_us:.1f}",
            f"{metrics.tflops(row.flops, row.times[first].ours_us):.1f}",
            *[f"{results.bandwidth_share(row, first) or 0:.0%}"] * has_bandwidth,
            *(f"{row.ratios[each]:.3f}" if each in row.ratios else "" for each in columns),
        ]
        for row in results.rows
        if first in row.times
    ]
    headers = ["class", "problem", "us", "TFLOPS", *["of bandwidth"] * has_bandwidth, *columns]
    print_table(f"By row (us and TFLOPS are ours, {first})", headers, lines, text_columns=2)


def _print_classes(results: Results) -> None:
    lines = [
        [
            group,
            max(len(summary.ratios) for summary in found.values()),
            *(found.get(column, "") for column in results.columns),
        ]
        for group, found in results.by_class().items()
    ]
    title = f"By class: geometric mean (worst row, share of rows below {LOSS})"
    if results.seed is not None:
        timed = sum(bool(row.times) for row in results.rows)
        lines.append(["together", timed, *map(results.overall, results.columns)])
        title += f". Populations have seed {results.seed}"
    print_table(title, ["class", "rows", *results.columns], lines)
