"""One chart of a benchmark: a bar for each class and method, and a dot for each row."""

from pathlib import Path

from matplotlib import rc_context, ticker
from matplotlib.figure import Figure

from ..core.documents import replacing
from .results import LOSS, Results

COLOURS = {"flushed": "#0072b2", "rotating": "#e69f00", "sustained": "#009e73"}
TICKS = (0.1, 0.25, 0.5, 0.67, 0.8, 1, 1.25, 1.5, 2, 3, 4, 6, 8, 12, 16)
MAX_HEIGHT_INCHES = 60
FIGURE_COLUMNS = {"mean": 1.08, "worst": 1.17, f"below\n{LOSS}": 1.26}  # in widths of the axes


@rc_context({"text.parse_math": False})  # a class named $x$ is not a formula
def save(results: Results, path: Path) -> None:
    classes, methods = results.by_class(), results.methods
    if not classes:
        raise ValueError("no row was timed, so there is nothing to plot")
    height = min(1.8 + 0.25 * len(classes) * len(methods), MAX_HEIGHT_INCHES)
    figure = Figure(figsize=(9, height), layout="constrained")
    axes = figure.subplots()
    thickness = 0.8 / len(methods)
    for index, method in enumerate(methods):
        offset = (index - (len(methods) - 1) / 2) * thickness
        summaries = {
            place + offset: by_method[method]
            for place, by_method in enumerate(classes.values())
            if method in by_method
        }
        widths = [summary.mean - 1 for summary in summaries.values()]
        axes.barh(list(summaries), widths, thickness, left=1, color=COLOURS[method], label=method)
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
    seed = "" if results.seed is None else f" (seed {results.seed})"
    axes.set_title(f"simplegemm against {results.peer} on {results.gpu}{seed}")
    figure.legend(loc="outside lower center", ncols=len(methods), frameon=False)
    save_figure(figure, path)


def save_figure(figure: Figure, path: Path) -> None:
    with replacing(path) as draft:
        figure.savefig(draft, format=path.suffix[1:], dpi=150)
