"""Times the kinds of product that the populations lack, and fits the costs again.

    python bench/sweep_gaps.py --dry-run     # no GPU: counts the cases and their kernels
    python bench/sweep_gaps.py fused long-k  # some of the gaps, into configs/

It draws no shape whose figure is published, but fits any already stored. fit_costs.py does not.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Annotated

import torch
import typer
from published import is_published

from simplegemm.benchmark import populations, sweep
from simplegemm.benchmark.cases import LAYOUTS, Case
from simplegemm.benchmark.layer_cases import LayerCase
from simplegemm.benchmark.tuning import normalized
from simplegemm.cli.fit import fit_card, specs_for
from simplegemm.cli.output import print_table
from simplegemm.core.device import describe, for_target
from simplegemm.core.dtypes import BF16, E4M3, FP32, INT8

BENCH = Path(__file__).parent
MAX_BYTES, MAX_FLOPS = 2**32, 10**13
PLAIN = Case(BF16, 1, 1, 1)
ANY_LAYOUT = [replace(PLAIN, layout=each) for each in LAYOUTS]
FP8_KINDS = [replace(PLAIN, dtype=E4M3, scales="row", precision=x) for x in (None, "fast")]
BIASED = replace(PLAIN, bias=True)
FUSED_KINDS = [BIASED, replace(BIASED, activation="gelu_tanh"), replace(PLAIN, beta=1.0)]
PROGRAM_KINDS = [
    LayerCase(BF16, 1, 1, 1, gate=True, activation="silu"),
    LayerCase(BF16, 1, 1, 1, epilogue="residual"),
]
WIDE_C_KINDS = [replace(PLAIN, dtype=FP32, precision=x) for x in ("tf32", "fp16x3")]
WIDE_C_KINDS += [replace(PLAIN, dtype=INT8)]


def _sizes(kinds: list, **ranges: tuple[int, ...]) -> Callable[[Random], Case]:
    """Each range is a log-uniform size's lowest and highest, and then the steps to choose from."""

    def size(dice: Random, low: int, high: int, *steps: int) -> int:
        step = dice.choice(steps)
        return max(step, populations.log_uniform(dice, low, high, step))

    return lambda dice: replace(
        dice.choice(kinds), **{name: size(dice, *each) for name, each in ranges.items()}
    )


def _layers(kinds: list) -> Callable[[Random], Case]:
    """Of no model in particular."""
    steps = (64, 128, 256, 512, 1024)
    return _sizes(kinds, m=(1, 16384, 1), n=(256, 32768, *steps), k=(256, 20480, *steps))


GAPS = {
    "layers": _layers(ANY_LAYOUT[:2]),
    "fused": _layers(FUSED_KINDS),
    "programs": _layers(PROGRAM_KINDS),
    "fp8": _layers([*FP8_KINDS, LayerCase(E4M3, 256, 256, 256, scales="block")]),
    "round": _sizes(ANY_LAYOUT, **dict.fromkeys("mnk", (256, 12288, 64, 128, 256, 512))),
    "wide-c": _sizes(WIDE_C_KINDS, **dict.fromkeys("mnk", (256, 12288, 64, 128, 256, 512))),
    "large": _sizes(ANY_LAYOUT, **dict.fromkeys("mnk", (3072, 12288, 512))),
    "huge": _sizes([PLAIN], **dict.fromkeys("mnk", (8192, 32768, 512))),
    "odd": _sizes([PLAIN], m=(1, 8192, 1), n=(512, 16384, 1), k=(256, 8192, 1, 64)),
    "long-k": _sizes([PLAIN], m=(32, 768, 32), n=(32, 768, 32), k=(8192, 262144, 256)),
    "thin-k": _sizes([PLAIN], m=(256, 8192, 64), n=(1024, 16384, 256), k=(8, 256, 8)),
    "batched": _sizes(
        ANY_LAYOUT, batch=(4, 4096, 1), **dict.fromkeys("mnk", (64, 2048, 32, 64, 128))
    ),
}


def draw(name: str, seed: int, count: int) -> list[Case]:
    dice, cases = Random(f"{name} {seed}"), []
    while len(cases) < count:
        case = GAPS[name](dice)
        if not is_published(case) and case.bytes <= MAX_BYTES and case.flops <= MAX_FLOPS:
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
    drawn = {name: draw(name, seed, count) for name in gaps or GAPS}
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
