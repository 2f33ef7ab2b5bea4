"""Times the kinds of product that the stored timings are thin on, and fits the costs again.

    python bench/sweep_gaps.py --dry-run     # no GPU: counts the cases and their kernels
    python bench/sweep_gaps.py fused long-k  # some of the gaps, into configs/

Shapes whose figures are published are left out, so that nothing is fitted to them.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Annotated

import torch
import typer

from simplegemm.benchmark import populations, suite, sweep
from simplegemm.benchmark.cases import Case
from simplegemm.benchmark.tuning import normalized
from simplegemm.cli.fit import fit_card, specs_for
from simplegemm.cli.output import print_table
from simplegemm.core.device import describe, for_target
from simplegemm.core.dtypes import BF16, E4M3, FP32, INT8

BENCH = Path(__file__).parent
PUBLISHED_SEED = 3012
MAX_BYTES, MAX_FLOPS = 2**32, 10**13
PLAIN = Case(BF16, 1, 1, 1)
FP8_KINDS = [replace(PLAIN, dtype=E4M3, scales="row", precision=x) for x in (None, "fast")]
FUSED_KINDS = [replace(PLAIN, bias=True, activation="gelu_tanh"), replace(PLAIN, beta=1.0)]
WIDE_C_KINDS = [replace(PLAIN, dtype=INT8), replace(PLAIN, dtype=FP32, precision="tf32")]


def _sizes(kinds: list[Case], **ranges: tuple[int, int, int]) -> Callable[[Random], Case]:
    """Each range is a log-uniform size's lowest, highest and step."""

    def size(dice: Random, low: int, high: int, step: int) -> int:
        return step * round(math.exp(dice.uniform(math.log(low), math.log(high))) / step)

    return lambda dice: replace(
        dice.choice(kinds), **{name: size(dice, *each) for name, each in ranges.items()}
    )


GAPS = {
    "fused": _sizes(FUSED_KINDS, m=(512, 16384, 64), n=(768, 16384, 256), k=(256, 4096, 256)),
    "long-k": _sizes([PLAIN], m=(32, 768, 32), n=(32, 768, 32), k=(8192, 262144, 256)),
    "huge": _sizes([PLAIN], m=(8192, 32768, 512), n=(8192, 32768, 512), k=(8192, 32768, 512)),
    "fp8-decode": _sizes(FP8_KINDS, m=(1, 128, 1), n=(1024, 32768, 128), k=(1024, 16384, 128)),
    "wide-c": _sizes(WIDE_C_KINDS, m=(256, 8192, 64), n=(1024, 8192, 256), k=(512, 8192, 256)),
    # Rows of whole cache lines, where multicast gains least.
    "short": _sizes([PLAIN], m=(256, 2048, 64), n=(512, 4096, 128), k=(256, 2048, 128)),
    "thin-k": _sizes([PLAIN], m=(256, 8192, 64), n=(1024, 16384, 256), k=(8, 256, 8)),
    "batched": _sizes(
        [PLAIN], batch=(8, 512, 1), m=(128, 1024, 64), n=(128, 1024, 64), k=(64, 1024, 64)
    ),
}


def published() -> set[tuple[int, ...]]:
    rows = [row.case for path in BENCH.glob("*.csv") for row in suite.read(path) if row.case]
    rows += [x for name in populations.POPULATIONS for x in populations.draw(name, PUBLISHED_SEED)]
    return {(case.batch, case.m, case.n, case.k) for case in rows}


def draw(name: str, seed: int, count: int, left_out: set[tuple[int, ...]]) -> list[Case]:
    dice, cases = Random(f"{name} {seed}"), []
    while len(cases) < count:
        case = GAPS[name](dice)
        is_new = (case.batch, case.m, case.n, case.k) not in left_out
        if is_new and case.bytes <= MAX_BYTES and case.flops <= MAX_FLOPS:
            cases.append(case)
    return cases


def main(
    gaps: Annotated[list[str] | None, typer.Argument(help=f"Of {', '.join(GAPS)}.")] = None,
    seed: int = 0,
    count: Annotated[int, typer.Option(min=1, help="Of each gap.")] = 40,
    folder: Path = BENCH.parent / "configs",
    dry_run: bool = False,
) -> None:
    """Add timings to the folder's, and fit its costs to them all."""
    if unknown := sorted(set(gaps or ()) - set(GAPS)):
        raise typer.BadParameter(f"there is no gap {unknown[0]!r}; use {', '.join(GAPS)}")
    left_out = published()
    drawn = {name: draw(name, seed, count, left_out) for name in gaps or GAPS}
    if not dry_run:
        cases = [case for each in drawn.values() for case in each]
        fit_card(cases, describe(torch.cuda.current_device()), folder)
        return
    gpu, lines = for_target("sm_90"), []
    for name, cases in drawn.items():
        entrants = {x: sweep.entrants(normalized(x), gpu, None, Random(0)) for x in cases}
        timed = sum(map(len, entrants.values()))
        lines.append((name, len(cases), timed, len(specs_for(entrants, gpu))))
    print_table("On a Hopper card", ["gap", "cases", "candidates timed", "kernels"], lines)


if __name__ == "__main__":
    typer.run(main)
