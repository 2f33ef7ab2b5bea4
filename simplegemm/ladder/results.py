"""What the `ladder` command measured, and its chart."""

from dataclasses import asdict, dataclass
from pathlib import Path

from ..core.documents import Format, replacing

FORMAT = Format("simplegemm-ladder", 1)
COLOURS = {"step": "#0072b2", "library": "#009e73", "peer": "#7f7f7f"}


@dataclass(frozen=True)
class Rung:
    kind: str  # one of COLOURS
    name: str
    config: str  # the fastest one
    microseconds: float
    tflops: float
    share: float  # the peer's time over this one's
    relative_error: float
    slower: dict[str, float]  # the microseconds of the other configs


@dataclass(frozen=True)
class Ladder:
    gpu: str
    peer: str
    versions: dict[str, str]
    problem: str
    rungs: list[Rung]

    def save(self, path: Path) -> None:
        FORMAT.write(path, asdict(self))

    def plot(self, path: Path) -> None:
        from matplotlib.figure import Figure  # slow to import

        figure = Figure(figsize=(8, 1.2 + 0.3 * len(self.rungs)), layout="constrained")
        axes = figure.subplots()
        bars = axes.barh(
            [rung.name for rung in self.rungs],
            [rung.tflops for rung in self.rungs],
            color=[COLOURS[rung.kind] for rung in self.rungs],
        )
        labels = [f"{rung.tflops:.1f} ({rung.share:.0%})" for rung in self.rungs]
        axes.bar_label(bars, labels, padding=3)
        axes.invert_yaxis()
        axes.margins(x=0.25, y=0.02)
        axes.set_xlabel(f"TFLOPS (share of {self.peer})")
        axes.set_title(f"{self.problem} on {self.gpu}")
        with replacing(path) as draft:
            figure.savefig(draft, format=path.suffix[1:], dpi=120)
