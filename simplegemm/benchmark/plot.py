"""The chart of a benchmark: bars for a suite's classes, or a panel for each drawn population."""

import math
from pathlib import Path

from matplotlib import rc_context, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..core.documents import replacing
from .results import LOSS, Results, method_of

COLOURS = {"flushed": "#0072b2", "rotating": "#e69f00", "sustained": "#009e73"}
PALE = 0.45  # the opacity of a bar against cuBLASLt or another library
TICKS = (0.1, 0.25, 0.5, 0.67, 0.8, 1, 1.25, 1.5, 2, 3, 4, 6, 8, 12, 16)
MAX_HEIGHT_INCHES = 60
MAX_PANELS = 8
FIGURE_COLUMNS = {"mean": 1.08, "worst": 1.17, f"below\n{LOSS}": 1.26}  # in widths of the axes


@rc_context({"text.parse_math": False})  # a class named $x$ is not a formula
def save(results: Results, path: Path) -> None:
    if not (count := len(results.by_class())):
        raise ValueError("no row was timed, so there is nothing to plot")
    is_drawn = results.seed is not None
    figure = _panels(results) if is_drawn and count <= MAX_PANELS else _bars(results)
    seed = f" (seed {results.seed})" * is_drawn
    figure.suptitle(f"simplegemm against {results.peer} on {results.gpu}{seed}")
    save_figure(figure, path)


def _panels(results: Results) -> Figure:
    """Every shape is a dot, so that a reader sees at which sizes the losses gather."""
    groups = list(results.by_class())
    across = min(2, len(groups))
    down = math.ceil(len(groups) / across)
    figure = Figure(figsize=(11, 0.8 + 3.6 * down), layout="constrained")
    for place, group in enumerate(groups, start=1):
        _population(figure.add_subplot(down, across, place), results, group)
    figure.supxlabel(f"{results.peer}'s time for the shape (µs)", size="medium")
    figure.supylabel("The peer's time over ours: above 1, we are faster", size="medium")
    return figure


def _population(axes: Axes, results: Results, group: str) -> None:
    rows = [row for row in results.rows if row.group == group and row.times]
    for column, summary in results.by_class()[group].items():
        method = method_of(column)
        times = [row.times[method].peer_us for row in rows if column in row.ratios]
        label = f"{column}: mean {summary.mean:.2f}, worst {summary.worst:.2f}"
        marker = "o" if column == method else "+"
        axes.plot(times, summary.ratios, marker, markersize=4, color=COLOURS[method], label=label)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.axhspan(LOSS, 1, color="black", alpha=0.08, linewidth=0)
    axes.set(xscale="log", title=f"{group} ({len(rows)} shapes)")
    low, high = axes.get_ylim()
    axes.set_ylim(min(low, 0.85), max(high, 1.25))
    axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_locator(ticker.NullLocator())
    axes.grid(alpha=0.3)
    below: dict = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.08)}  # where it hides no loss
    axes.legend(
        fontsize="small", ncols=2, frameon=False, columnspacing=0.8, handletextpad=0, **below
    )


def _bars(results: Results) -> Figure:
    """A bar for each class and column, and a dot for each row."""
    classes, columns = results.by_class(), results.columns
    height = min(1.8 + 0.25 * len(classes) * len(columns), MAX_HEIGHT_INCHES)
    figure = Figure(figsize=(9, height), layout="constrained")
    axes = figure.subplots()
    thickness = 0.8 / len(columns)
    for index, column in enumerate(columns):
        offset = (index - (len(columns) - 1) / 2) * thickness
        summaries = {
            place + offset: by_column[column]
            for place, by_column in enumerate(classes.values())
            if column in by_column
        }
        widths = [summary.mean - 1 for summary in summaries.values()]
        colour = COLOURS[method_of(column)], 1 if column in COLOURS else PALE
        axes.barh(list(summaries), widths, thickness, left=1, color=colour, label=column)
        for y, summary in summaries.items():
            axes.plot(summary.ratios, [y] * len(summary.ratios), "k.", markersize=4)
            figures = f"{summary.mean:.2f}", f"{summary.worst:.2f}", f"{summary.losing_share:.0%}"
            for x, text in zip(FIGURE_COLUMNS.values(), figures, strict=True):
                axes.text(x, y, text, va="center", ha="right", transform=axes.get_yaxis_transform())
    for heading, x in FIGURE_COLUMNS.items():
        axes.text(x, 1, heading, va="bottom", ha="right", size="small", transform=axes.transAxes)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    axes.set_xticks(TICKS, [f"{tick:g}" for tick in TICKS])
    axes.set_xlim(min(low, 0.78), max(high, 1.28))
    axes.xaxis.set_minor_locator(ticker.NullLocator())
    axes.set_yticks(range(len(classes)), list(classes))
    axes.invert_yaxis()
    axes.grid(axis="x", alpha=0.3)
    axes.set_xlabel(f"{results.peer}'s time over ours (bars: geometric mean; dots: rows)")
    figure.legend(loc="outside lower center", ncols=len(columns), frameon=False)
    return figure


def save_figure(figure: Figure, path: Path) -> None:
    with replacing(path) as draft:
        figure.savefig(draft, format=path.suffix[1:], dpi=150)
