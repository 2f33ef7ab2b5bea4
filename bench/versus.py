"""Times the suite with this tree and with an earlier revision, taking turns in one process.

    python bench/versus.py a78524e --json bench/versus_0.1.0.json

Each side plans for itself, the revision with the tables that it shipped. This tree also runs the
revision's config, which tells a slower kernel from another pick. Where there is no git, give a
folder that holds the revision's files.
"""

import importlib
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

import torch
import typer

from simplegemm.benchmark import suite, timing
from simplegemm.benchmark.cases import Case, Operands
from simplegemm.cli.info import versions
from simplegemm.cli.options import Classes, in_classes
from simplegemm.cli.output import check_outputs, print_table, track
from simplegemm.cli.prepare import compile_plans, skip_if_refused
from simplegemm.configs import parse
from simplegemm.core import shipped
from simplegemm.core.device import describe
from simplegemm.core.documents import Format
from simplegemm.core.dtypes import BF16

FORMAT = Format("simplegemm-versus", 1)
OLD = "simplegemm_old"
HOST_CASES = (Case(BF16, 16, 4096, 4096), Case(BF16, 1024, 1024, 1024))
ROUNDS, HOST_TURNS = 6, 300
LOSS = 0.985


@contextmanager
def imported(revision: str) -> Iterator[ModuleType]:
    """Under another name, which gives it PyTorch ops and a kernel cache of its own."""
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        if Path(revision).is_dir():
            for part in ("simplegemm", "configs"):
                shutil.copytree(Path(revision, part), root / part)
        else:
            git = ["git", "-C", Path(__file__).parent.parent, "archive", "-o", root / "tree.tar"]
            if subprocess.run([*git, "--end-of-options", revision]).returncode:
                raise typer.BadParameter(f"{revision} is neither a folder nor a git revision")
            shutil.unpack_archive(root / "tree.tar", root)
        for source in (root / "simplegemm").rename(root / OLD).rglob("*.py"):
            # The names of file formats, such as simplegemm-table, must stay.
            source.write_text(re.sub(r"\bsimplegemm\b(?!-)", OLD, source.read_text()))
        sys.path.append(name)
        os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)  # for the processes that compile
        yield importlib.import_module(OLD)


def old_call(old: ModuleType, function: str, case: Case, data: Operands) -> partial:
    ours = case.ours(data)
    assert isinstance(ours, partial)
    config = case.config and old.configs.parse(repr(case.config))
    return partial(getattr(old, function), *ours.args, **ours.keywords | {"config": config})


def compile_old(old: ModuleType, cases: list[Case], target: str) -> None:
    plans = (old_call(old, "plan", case, case.operands())() for case in cases)
    specs = list({step.spec: None for plan in plans for step in plan.steps})
    precompile = importlib.import_module(f"{OLD}.jit.kernels").precompile
    list(track(precompile(specs, target, None), "Compiling the revision", len(specs)))


def with_old_config(old: ModuleType, case: Case) -> Case:
    return case.with_config(parse(repr(old_call(old, "plan", case, case.operands())().config)))


def measure(old: ModuleType, case: Case, pinned: Case) -> dict[str, Any]:
    data = case.operands()
    works = [case.ours(data), old_call(old, "gemm", case, data), pinned.ours(data)]
    for work in works:
        case.verify(data, work)
    new_us, old_us, pinned_us = timing.flushed(works, ROUNDS)
    return {
        "case": str(case),
        "group": case.group,
        "new_us": new_us,
        "released_us": old_us,
        "same_config_us": pinned_us,
        "config": repr(case.plan().config),
        "released_config": repr(pinned.config),
    }


def host_times(old: ModuleType, case: Case) -> list[float]:
    """Of a repeated call: this tree's, the revision's and PyTorch's."""
    data = case.operands()
    works = [case.ours(data), old_call(old, "gemm", case, data), case.peer(data)]
    samples: list[list[float]] = [[] for _ in works]
    for which in timing.turns(len(works), HOST_TURNS):  # short ones, as the host's speed drifts
        samples[which].append(timing.host_time(works[which], 50, 1))
    return list(map(statistics.median, samples))


def main(
    revision: Annotated[str, typer.Argument(help="A git revision, or a folder of its files.")],
    suite_file: Annotated[Path, typer.Option("--suite")] = shipped.SUITE,
    classes: Classes = None,
    json: Path | None = None,
) -> None:
    """Print the revision's flushed time over this tree's, for each class of the suite."""
    check_outputs(suite_file, json)
    gpu = describe(torch.cuda.current_device())
    chosen = map(skip_if_refused, in_classes(suite.read(suite_file), classes))
    cases = [row.case for row in chosen if row.case]
    with imported(revision) as old:
        pinned = {case: with_old_config(old, case) for case in cases}
        compile_plans((x.plan() for x in (*cases, *pinned.values(), *HOST_CASES)), gpu.target)
        compile_old(old, [*cases, *HOST_CASES], gpu.target)
        rows = [measure(old, case, pinned[case]) for case in track(cases, "Timing", len(cases))]
        host = {str(case): host_times(old, case) for case in HOST_CASES}
    if json:
        about = {"gpu": gpu.name, "versions": versions(), "revision": revision}
        FORMAT.write(json, about | {"rows": rows, "host": host})
    ratios: dict[str, list[float]] = {}
    same_config: dict[str, list[float]] = {}
    losses = []
    for row in rows:
        ratios.setdefault(row["group"], []).append(ratio := row["released_us"] / row["new_us"])
        same_config.setdefault(row["group"], []).append(row["released_us"] / row["same_config_us"])
        if ratio < LOSS:
            losses.append((row["case"], row["config"], row["released_config"], f"{ratio:.3f}"))
    print_table("Losses", ["problem", "new config", "old config", "old / new"], losses, 3)
    mean = statistics.geometric_mean
    means = (
        (group, *(f"{x:.3f}" for x in (mean(each), min(each), mean(same_config[group]))))
        for group, each in ratios.items()
    )
    print_table(gpu.name, ["class", "old / new", "worst", "with the old config"], means)
    lines = ((case, *(f"{each:.1f}" for each in times)) for case, times in host.items())
    print_table("Host time of a repeated call, in us", ["problem", "new", "old", "PyTorch"], lines)


if __name__ == "__main__":
    typer.run(main)
