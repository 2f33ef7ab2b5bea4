"""Counts what ran where, for `summary`."""

from collections import Counter
from dataclasses import dataclass

MAX_TALLIES = 2**14  # A server meets new shapes for as long as it runs.
PROBLEMS_SHOWN = 12  # under each heading


@dataclass(slots=True)
class Tally:
    operator: str
    problem: str
    reason: str | None  # why it was left with PyTorch
    calls: int = 0


class Ledger:
    def __init__(self) -> None:
        self.tallies: dict[tuple, Tally] = {}

    def tally(self, operator: str, problem: str, reason: str | None) -> Tally:
        key = (operator, problem, reason)
        if key not in self.tallies and len(self.tallies) >= MAX_TALLIES:
            key = (operator, "shapes met later", reason)
        return self.tallies.setdefault(key, Tally(*key))

    def reset(self) -> None:
        for tally in list(self.tallies.values()):
            tally.calls = 0

    def calls_by_reason(self) -> Counter[str | None]:
        """Under None are those that ran on our kernels."""
        counts: Counter[str | None] = Counter()
        for tally in list(self.tallies.values()):
            counts[tally.reason] += tally.calls
        return +counts

    def __str__(self) -> str:
        counts = self.calls_by_reason()
        lines = [f"simplegemm ran {counts[None]:,} of {counts.total():,} products."]
        by_calls = sorted(self.tallies.values(), key=lambda tally: -tally.calls)
        for reason in sorted(counts, key=lambda reason: (reason is not None, -counts[reason])):
            lines += ["", f"On PyTorch's kernels, as {reason}:" if reason else "On simplegemm's:"]
            rows = [tally for tally in by_calls if tally.reason == reason and tally.calls]
            shown, rest = rows[:PROBLEMS_SHOWN], rows[PROBLEMS_SHOWN:]
            lines += [f"{each.calls:>11,}  {each.operator:<12} {each.problem}" for each in shown]
            if rest:
                lines.append(f"{sum(each.calls for each in rest):>11,}  of {len(rest):,} others")
        return "\n".join(lines)


LEDGER = Ledger()
