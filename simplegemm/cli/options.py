"""Options that several commands share."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import torch
import typer

from .. import configs
from ..benchmark.cases import Case
from ..benchmark.layer_cases import make_case
from ..benchmark.populations import ANY, POPULATIONS, draw
from ..benchmark.suite import Row, parse_dtype, parse_options
from ..core.dtypes import INPUTS

MAX_DRAWN = 100_000
EXAMPLE_N = 128  # which every kind of case takes

DTypeName = Annotated[
    str,
    typer.Option("--dtype", metavar="TYPE", help=f"Of A and B: {', '.join(map(str, INPUTS))}."),
]
BDTypeName = Annotated[
    str | None, typer.Option("--b-dtype", metavar="TYPE", help="Of B, if it is the other fp8 type.")
]
Precision = Annotated[
    str | None,
    typer.Option(help="For fp32 and c64: ieee, tf32 or fp16x3. For fp8: fast. For fp64: ozaki."),
]
Scales = Annotated[str | None, typer.Option(help="Scale A and B: by tensor, row or block.")]
MoreOptions = Annotated[
    str,
    typer.Option("--options", help="As in a suite's row: 'gate activation=silu', 'weights=int4'."),
]
ConfigText = Annotated[
    str | None, typer.Option("--config", help="Such as Sm80 or 'Sm90(tile=(128, 256, 64))'.")
]
OutDTypeName = Annotated[
    str | None, typer.Option("--out-dtype", metavar="TYPE", help="The type of C, if another.")
]
Layout = Annotated[
    str, typer.Option(help="The contiguous dimension of A, then of B: kk, kn, mk or mn.")
]
GpuName = Annotated[str, typer.Option("--device", help="cuda, or cuda:INDEX.")]
Classes = Annotated[
    list[str] | None,
    typer.Option("--class", metavar="NAMES", help="Only these classes, separated by commas."),
]
Populations = Annotated[
    list[str] | None,
    typer.Option(
        "--population",
        metavar="NAMES",
        help=f"Draw shapes from {', '.join(POPULATIONS)}, all of those, or {ANY}.",
    ),
]
Seed = Annotated[int, typer.Option(help="Of the drawn shapes.")]
Count = Annotated[int, typer.Option(min=1, max=MAX_DRAWN, help="Shapes from each population.")]
JsonPath = Annotated[
    Path | None, typer.Option("--json", metavar="FILE", help="Save every measurement as JSON.")
]
PlotPath = Annotated[
    Path | None, typer.Option("--plot", metavar="FILE", help="Save a chart: .png, .svg or .pdf.")
]


def example_case(
    dtype: str,
    b_dtype: str | None,
    out_dtype: str | None,
    precision: str | None,
    scales: str | None,
    config: str | None,
    options: str = "",
) -> Case:
    """What the options say about a problem, but for its sizes."""
    given = {
        "b_dtype": None if b_dtype is None else parse_dtype(b_dtype),
        "out_dtype": None if out_dtype is None else parse_dtype(out_dtype),
        "precision": precision and precision.lower(),
        "scales": scales and scales.lower(),
        "config": None if config is None else configs.parse(config),
    }
    more = parse_options(options)
    if twice := [name for name in more if given.get(name)]:
        raise ValueError(f"{twice[0]} is in --options, and has an option of its own too")
    return make_case(dtype=parse_dtype(dtype), m=1, n=EXAMPLE_N, k=1, **given | more)


def names_in(values: list[str] | None) -> list[str]:
    """Of an option that can be repeated, or hold several names with commas."""
    return [name.strip().lower() for value in values or () for name in value.split(",")]


def chosen(option: str, values: list[str] | None, known: Sequence[str]) -> list[str]:
    """Leaving the option out chooses all."""
    names = names_in(values) or known
    for name in names:
        if name not in known:
            raise ValueError(f"{option} is {name!r}; use one of {', '.join(known)}")
    return [name for name in known if name in names]


def drawn(populations: list[str] | None, seed: int, count: int, like: Case) -> list[Case]:
    """Leaving the option out draws nothing."""
    asked = chosen("--population", populations, [*POPULATIONS, ANY, "all"]) if populations else []
    names = [x for x in (*POPULATIONS, ANY) if x in asked or ("all" in asked and x != ANY)]
    return [case for name in names for case in draw(name, seed, count, like)]


def in_classes(rows: list[Row], classes: list[str] | None) -> list[Row]:
    groups = chosen("--class", classes, list(dict.fromkeys(row.group for row in rows)))
    return [row for row in rows if row.group in groups]


def use_gpu(name: str) -> int:
    """Make it the current device, and return its index."""
    match = re.fullmatch(r"cuda(?::([0-9]+))?", name.lower())
    if not match:
        raise ValueError(f"--device is {name!r}; a GPU is named cuda or cuda:INDEX")
    if not torch.cuda.is_available():
        raise ValueError(f"device {name} needs a GPU, and PyTorch {torch.__version__} finds none")
    index = int(match[1]) if match[1] else torch.cuda.current_device()
    if index >= (count := torch.cuda.device_count()):
        raise ValueError(f"--device is {name}, but the last GPU is cuda:{count - 1}")
    torch.cuda.set_device(index)
    return index
