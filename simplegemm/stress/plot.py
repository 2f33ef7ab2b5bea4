"""Each GPU's rate, temperature, power and clock over a run. A cross marks a wrong result."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from ..benchmark.plot import save_figure
from .record import Record

PANELS = {"celsius": "Temperature (°C)", "watts": "Power (W)", "megahertz": "Clock (MHz)"}
MAX_LEGEND_ENTRIES = 16


@rc_context({"text.parse_math": False})
def save(records: list[Record], title: str, path: Path) -> None:
    panels = [name for name in PANELS if any(record.readings(name) for record in records)]
    figure = Figure(figsize=(9, 3 + 1.8 * len(panels)), layout="constrained")
    rates, *others = figure.subplots(1 + len(panels), sharex=True, squeeze=False)[:, 0]
    for record in records:
        times = [period.start for period in record.periods]
        tflops = [(record.gflops(period) or 0) / 1000 for period in record.periods]
        (line,) = rates.plot(times, tflops, ".-", markersize=3, label=str(record))
        wrong = [timestamp for timestamp, _ in record.mismatches]
        rates.plot(wrong, [0] * len(wrong), "x", color=line.get_color())
        for axes, name in zip(others, panels, strict=True):
            values = [getattr(period.reading, name) for period in record.periods]
            axes.plot(times, values, ".-", markersize=3, color=line.get_color())
            axes.set_ylabel(PANELS[name])
    top = rates.get_ylim()[1]
    rates.set(ylabel="TFLOPS", ylim=(-0.05 * top, 1.1 * top))
    rates.set_title(title, fontsize="medium")
    figure.supxlabel("Seconds", fontsize="medium")
    if len(records) <= MAX_LEGEND_ENTRIES:
        rates.legend(fontsize="small", ncols=2, frameon=False)
    save_figure(figure, path)
