"""What `bench` measured, its summary by class, and its JSON file."""

import math
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ..core.documents import Format

FORMAT = Format("simplegemm-bench", 2)
METHODS = ("flushed", "rotating", "sustained")
OF_CUBLASLT = " (Lt)"  # after a method's name, for the ratio to the stronger peer
LOSS = 0.98  # a ratio below this is more than noise: cuBLAS against itself reads 0.99 to 1.01


@dataclass(frozen=True)
class Times:
    ours_us: float
    peer_us: float
    cublaslt_us: float | None = None  # the fastest of its first picks
    rivals_us: dict[str, float] = field(default_factory=dict, kw_only=True)  # other libraries'

    def __post_init__(self) -> None:
        given = [self.ours_us, self.peer_us] + [self.cublaslt_us] * (self.cublaslt_us is not None)
        if not all(each and 0 < each < math.inf for each in (*given, *self.rivals_us.values())):
            raise ValueError("times must be positive")

    @property
    def ratio(self) -> float:
        """Above 1, we are faster."""
        return self.peer_us / self.ours_us


@dataclass(frozen=True)
class RowResult:
    group: str
    problem: str
    flops: int = 0
    config: str | None = None
    relative_error: float | None = None
    extra_bytes: int | None = None
    times: dict[str, Times] = field(default_factory=dict)  # by method
    skipped: str | None = None
    failed: str | None = None
    no_cublaslt: str | None = None  # the reason, if it was asked for
    no_rivals: dict[str, str] = field(default_factory=dict)  # why each that failed did
    bytes: int = 0  # that must cross the memory bus

    @property
    def ratios(self) -> dict[str, float]:
        """By column: a method, against one of the peers."""
        found = {method: times.ratio for method, times in self.times.items()}
        for method, times in self.times.items():
            others = {OF_CUBLASLT: times.cublaslt_us}
            others |= {f" ({name})": each for name, each in times.rivals_us.items()}
            found |= {method + mark: us / times.ours_us for mark, us in others.items() if us}
        return found


class Summary(NamedTuple):
    mean: float
    worst: float
    losing_share: float  # of rows below LOSS
    ratios: list[float]

    @classmethod
    def of(cls, ratios: list[float]) -> "Summary":
        losses = sum(ratio < LOSS for ratio in ratios)
        return cls(statistics.geometric_mean(ratios), min(ratios), losses / len(ratios), ratios)

    def __str__(self) -> str:
        return f"{self.mean:.3f} ({self.worst:.3f}, {self.losing_share:.0%})"


@dataclass
class Results:
    gpu: str
    peer: str
    versions: dict[str, str]
    sustained_seconds: float
    overheads: dict[str, float] = field(default_factory=dict)
    rows: list[RowResult] = field(default_factory=list)
    seed: int | None = None  # of the populations, if any were drawn
    memory_rate: float | None = None  # the card's peak, in bytes a microsecond

    @property
    def methods(self) -> list[str]:
        return [method for method in METHODS if any(method in row.times for row in self.rows)]

    @property
    def columns(self) -> list[str]:
        found = {column for row in self.rows for column in row.ratios}
        return sorted(found, key=lambda x: (x.partition(" ")[2], METHODS.index(method_of(x))))

    def bandwidth_share(self, row: RowResult, method: str) -> float | None:
        if not (self.memory_rate and row.bytes):
            return None
        return row.bytes / row.times[method].ours_us / self.memory_rate

    def by_class(self) -> dict[str, dict[str, Summary]]:
        ratios: dict[str, dict[str, list[float]]] = {}
        for row in self.rows:
            for column, ratio in row.ratios.items():
                ratios.setdefault(row.group, {}).setdefault(column, []).append(ratio)
        return {
            group: {column: Summary.of(values) for column, values in columns.items()}
            for group, columns in ratios.items()
        }

    def overall(self, column: str) -> Summary:
        return Summary.of([row.ratios[column] for row in self.rows if column in row.ratios])

    def save(self, path: Path) -> None:
        body = asdict(self)
        rows = [{"class": row.pop("group"), **row} for row in body.pop("rows")]
        summary = {
            group: {column: _figures(each) for column, each in columns.items()}
            for group, columns in self.by_class().items()
        }
        FORMAT.write(path, body | {"summary": summary, "rows": rows})

    @classmethod
    def load(cls, path: Path) -> "Results":
        body = FORMAT.read(path)
        body.pop("summary", None)  # it follows from the rows
        try:
            rows = [_row(**row) for row in body.pop("rows")]
            overheads = {name: float(value) for name, value in body.pop("overheads").items()}
            rate = float(body.pop("memory_rate", None) or 0) or None
            return cls(rows=rows, overheads=overheads, memory_rate=rate, **body)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is damaged ({type(error).__name__}: {error})") from None


def method_of(column: str) -> str:
    return column.partition(" ")[0]


def _figures(summary: Summary) -> dict[str, float]:
    return {
        "rows": len(summary.ratios),
        "mean": summary.mean,
        "worst": summary.worst,
        f"share_below_{LOSS}": summary.losing_share,
    }


def _row(times: dict[str, dict], flops: int, **others: Any) -> RowResult:
    measured = {method: Times(**times[method]) for method in METHODS if method in times}
    others |= {"bytes": int(others.get("bytes", 0)), "no_rivals": dict(others.get("no_rivals", {}))}
    return RowResult(str(others.pop("class")), flops=int(flops), times=measured, **others)
