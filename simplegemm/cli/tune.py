"""`simplegemm tune`: measure candidates and save the winners."""

import re
import statistics
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from .. import selection
from ..benchmark import fitting, suite, tuning
from ..benchmark.cases import Case
from ..benchmark.check import WrongResultError
from ..benchmark.layer_cases import LayerCase
from ..benchmark.peers import PEER
from ..benchmark.populations import DEFAULT_COUNT
from ..benchmark.random_cases import random_cases
from ..benchmark.suite import Row
from ..benchmark.tuning import Race
from ..configs import Config, Direct
from ..core.device import AmdDevice, Device, describe
from ..core.documents import Format
from ..core.problem import Problem
from ..frontend import api
from ..nvidia.planner import simplified
from ..selection import direct, tables
from ..torch_ops.routing import enabling
from .fit import fit_card
from .info import versions
from .options import (
    MAX_DRAWN,
    BDTypeName,
    Classes,
    Count,
    GpuName,
    JsonPath,
    Layout,
    MoreOptions,
    OutDTypeName,
    Populations,
    Precision,
    Scales,
    Seed,
    drawn,
    example_case,
    in_classes,
    use_gpu,
)
from .output import check_folder, check_outputs, one_line, print_table, track
from .prepare import compile_plans, skip_if_refused

FORMAT = Format("simplegemm-tune", 1)
DIRECT_ENTRANTS = 24
FITTED_COUNT = 100  # shapes of each population


def tune(
    shapes: Annotated[
        list[str] | None, typer.Argument(metavar="SHAPES", help="Each MxNxK, or BATCHxMxNxK.")
    ] = None,
    suite_file: Annotated[
        Path | None, typer.Option("--suite", metavar="FILE", help="Tune a suite file's rows.")
    ] = None,
    random: Annotated[
        int, typer.Option(min=0, max=MAX_DRAWN, metavar="N", help="Tune N random shapes.")
    ] = 0,
    populations: Populations = None,
    seed: Seed = 0,
    count: Count = DEFAULT_COUNT,
    classes: Classes = None,
    dtype: Annotated[
        str | None,
        typer.Option(metavar="TYPE", help="Of A and B. Default: fp16, or bf16 with --population."),
    ] = None,
    b_dtype: BDTypeName = None,
    out_dtype: OutDTypeName = None,
    precision: Precision = None,
    scales: Scales = None,
    options: MoreOptions = "",
    layout: Layout = "kk",
    candidates: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Time only the N best estimated.")
    ] = None,
    table_dir: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Save here, not in the user's table.")
    ] = None,
    save: Annotated[bool, typer.Option(help="Add the winners to the table.")] = True,
    json: JsonPath = None,
    device: GpuName = "cuda",
    fit: Annotated[
        bool, typer.Option("--fit", help="Fit the cost model to this card, for every shape.")
    ] = False,
    family: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Tune this family, such as Sm80, not the card's own."),
    ] = None,
) -> None:
    """Time each problem's candidate configs, and save the fastest for later calls."""
    dtype = dtype or ("bf16" if populations or fit else "fp16")
    like = example_case(dtype, b_dtype, out_dtype, precision, scales, family, options)
    rows = [
        Row.of(replace(like, m=m, n=n, k=k, batch=batch, layout=layout.lower(), group="given"))
        for batch, m, n, k in map(_parse_shape, shapes or ())
    ]
    rows += suite.read(suite_file) if suite_file else []
    rows += map(Row.of, random_cases(random, seed, like) + drawn(populations, seed, count, like))
    if fit and not rows:
        rows += map(Row.of, drawn(["all"], seed, FITTED_COUNT, like))
    if not rows:
        raise ValueError("nothing to tune; give MxNxK shapes, --suite, --population or --random")
    rows = in_classes(rows, classes)
    if fit and not all(map(_can_be_fitted, rows)):
        raise ValueError(
            "--fit takes no groups, quantized weights or Direct config; tune those by shape"
        )
    check_outputs(suite_file, json)
    gpu = describe(use_gpu(device))
    if isinstance(gpu, AmdDevice):
        raise ValueError(f"{gpu.name} is an AMD GPU; only NVIDIA GPUs have tuning tables")
    folder = (table_dir or tables.user_folder()) if save else None
    if folder:
        _check_table(folder, gpu, json)

    rows = [skip_if_refused(row) for row in rows]
    skipped = ((row.name, row.skipped) for row in rows if row.skipped)
    print_table("Skipped", ["problem", "reason"], skipped, text_columns=2)
    if fit:
        if folder is None:
            raise ValueError("--fit saves what it finds; leave out --no-save, or give --table-dir")
        fit_card([row.case for row in rows if row.case], gpu, folder)
        enabling.forget_routes()
        return
    entrants = {x.case: _entrants(x.case, gpu, candidates) for x in rows if x.case}
    if not entrants:
        raise ValueError(f"no problem can run on {gpu.name}: {rows[0].skipped}")
    plans = (case.with_config(each).plan() for case, found in entrants.items() for each in found)
    compile_plans(plans, gpu.target)

    races: list[Race] = []
    failures: list[tuple[Case, str]] = []
    try:
        for case in track(entrants, "Tuning", len(entrants)):
            try:
                races.append(tuning.race(case, entrants[case]))
            except (WrongResultError, torch.OutOfMemoryError) as error:
                failures.append((case, one_line(error)))
    finally:  # an interrupted run keeps what it has measured
        if races:
            _finish(races, gpu, folder, json)
        print_table("FAILED", ["problem", "reason"], failures, text_columns=2)
    if failures:
        raise RuntimeError(f"{len(failures)} of {len(entrants)} problems failed: {failures[0][1]}")


def _can_be_fitted(row: Row) -> bool:
    case = row.case
    return not case or (fitting.can_store(case) and not isinstance(case.config, Direct))


def _entrants(case: Case, gpu: Device, limit: int | None) -> dict[Config, float]:
    """The direct kernel sees a problem as it is, before any lowering."""
    problem = simplified(case.problem())[0]
    if isinstance(case.config, Direct):
        return selection.ranked(problem, gpu, case.config, limit or DIRECT_ENTRANTS)
    tiled = tuning.entrants(case, gpu, limit)
    if case.config is not None:
        return tiled
    others = direct.entrants(problem, gpu, limit or DIRECT_ENTRANTS)
    is_picked = direct.is_faster(problem, tuning.normalized(case), gpu)
    return others | tiled if is_picked else tiled | others


def _entries(race: Race) -> dict[Problem, Config]:
    """A tiled winner is also entered for the problem as it is, lest the direct kernel take that."""
    problems = [] if isinstance(race.winner, Direct) else [tuning.normalized(race.case)]
    if any(isinstance(each, Direct) for each in race.estimated):
        problems.append(simplified(race.case.problem())[0])
    return dict.fromkeys(problems, race.winner)


def _parse_shape(text: str) -> list[int]:
    if not re.fullmatch("[0-9]+(x[0-9]+){2,3}", text.lower()):
        raise ValueError(f"shape {text!r} is not MxNxK or BATCHxMxNxK; a file goes after --suite")
    return [1, *map(int, text.lower().split("x"))][-4:]


def _check_table(folder: Path, gpu: Device, json: Path | None) -> None:
    path = tables.path_in(folder, gpu)
    folder.mkdir(parents=True, exist_ok=True)
    check_folder(folder)
    check_outputs(path, json)
    try:
        tables.read(path)
    except ValueError as error:
        raise ValueError(f"{error}; move it away, or use --table-dir or --no-save") from None


def _finish(races: list[Race], gpu: Device, folder: Path | None, json: Path | None) -> None:
    losses = [race.model_loss for race in races]
    mean = statistics.mean(losses)
    if json:
        about = {"gpu": gpu.name, "sms": gpu.sms, "peer": PEER, "versions": versions()}
        FORMAT.write(json, about | {"mean_model_loss": mean, "rows": list(map(_record, races))})
    lines = (
        (
            race.case,
            race.winner,
            f"{race.final[race.winner]:.1f}",
            f"{race.rotating[race.winner]:.1f}",
            f"{race.ratio:.3f}" if race.ratio else "",
            f"{race.model_loss:.1%}",
        )
        for race in races
    )
    headers = ["problem", "winner", "flushed us", "rotating us", f"{PEER} / winner", "model's loss"]
    print_table(gpu.name, headers, lines, text_columns=2)
    print(f"The cost model's pick is {mean:.1%} slower on average, and {max(losses):.1%} at worst.")
    if folder:
        # A row that fixes a config raced only some candidates; its winner must not serve all calls.
        free = [race for race in races if race.case.config is None]
        winners = {key: winner for race in free for key, winner in _entries(race).items()}
        print(f"Saved {len(free)} winners in {tables.save(folder, gpu, winners)}")
        ratios = {tuning.normalized(race.case): race.ratio for race in free if race.ratio}
        tables.GAINS.save(folder, gpu, ratios)
        api.forget_plans()
        enabling.forget_routes()


def _record(race: Race) -> dict[str, Any]:
    case = race.case
    names = ("batch", "m", "n", "k", "layout", "bias", "activation", "scales", "precision")
    return {
        "class": case.group,
        "dtype": case.dtype.name,
        "b_dtype": (case.b_dtype or case.dtype).name,
        "out_dtype": case.output.name,
        "beta": str(case.beta) if case.beta.imag else case.beta,
        **{name: getattr(case, name) for name in names},
        **(case.options if isinstance(case, LayerCase) else {}),
        "winner": repr(race.winner),
        "model_loss": race.model_loss,
        "peer_us": race.peer,
        "peer_rotating_us": race.peer_rotating,
        "candidates": [
            {
                "config": repr(config),
                "estimated_us": estimate,
                "screened_us": race.screened[config],
                "final_us": race.final.get(config),
                "rotating_us": race.rotating.get(config),
            }
            for config, estimate in race.estimated.items()
        ],
    }
