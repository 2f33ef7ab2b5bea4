"""What 0.1.0 offered still works, and what it stored still opens."""

import inspect
import json
import shutil
import warnings
from operator import attrgetter
from pathlib import Path

import pytest
import stress_on_cpu
import torch
import typer

import simplegemm
from simplegemm import cli, configs
from simplegemm.benchmark import suite, tuning
from simplegemm.benchmark.results import Results
from simplegemm.core.device import describe
from simplegemm.ladder import results as ladder
from simplegemm.selection import tables

RELEASED = Path(__file__).parents[1] / "data" / "0.1.0"
INTERFACE = json.loads((RELEASED / "interface.json").read_text())


def stored(name):
    return json.loads((RELEASED / name).read_text())


def leaves(value, path=()):
    """Every value in a JSON document, by where it lies."""
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {at: leaf for key, each in items for at, leaf in leaves(each, (*path, key)).items()}


def spelled(parameter):
    return parameter.name + f"={parameter.default!r}" * (parameter.default is not parameter.empty)


@pytest.mark.parametrize("name", INTERFACE["callables"])
def test_a_public_name_keeps_its_arguments_their_order_and_their_defaults(name):
    positional, keyword = (text.split() for text in INTERFACE["callables"][name].values())
    parameters = inspect.signature(attrgetter(name)(simplegemm)).parameters.values()
    in_order = [spelled(each) for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]
    assert in_order[: len(positional)] == positional
    assert set(keyword) <= set(map(spelled, parameters))
    required = {each.name for each in parameters if each.default is each.empty}
    assert required <= set(positional)


@pytest.mark.parametrize("schema", INTERFACE["ops"], ids=lambda text: text.partition("(")[0])
def test_an_operator_takes_what_it_took(schema):
    old = torch._C.parse_schema(schema)
    operator = getattr(torch.ops.simplegemm, old.name.partition("::")[2])
    assert operator.default._schema.is_backward_compatible_with(old)


@pytest.mark.parametrize("name", INTERFACE["flags"])
def test_a_command_keeps_its_flags(name):
    parameters = typer.main.get_command(cli.app).commands[name].params
    flags = {flag for each in parameters for flag in each.opts + each.secondary_opts}
    assert set(INTERFACE["flags"][name].split()) <= flags


def test_a_suite_reads_as_it_did():
    rows = [f"{row.group}: {row.name}" for row in suite.read(RELEASED / "suite.csv")]
    assert rows == (RELEASED / "suite.txt").read_text().splitlines()


def test_every_entry_of_a_table_is_used_and_survives_tuning(gpu, command):
    entries, used = stored("fake-h100.json")["entries"], set()
    tables.user_folder().mkdir()
    path = Path(shutil.copy(RELEASED / "fake-h100.json", tables.user_folder()))
    assert path == tables.path_in(tables.user_folder(), describe(0))
    assert command("tune", "128x256x512", "--candidates", 1).status == 0
    assert entries.items() < tables.read(path).items()
    for row in suite.read(RELEASED / "suite.csv"):
        with warnings.catch_warnings(action="error"):
            plan = row.case.plan()
        used.add(key := tables.key(tuning.normalized(row.case)))
        assert configs.parse(entries[key]).fixed.items() <= plan.config.fixed.items(), key
        assert str(path) in plan.reason
    assert used == set(entries)


def test_a_benchmark_opens_whole(command, tmp_path):
    Results.load(RELEASED / "bench.json").save(tmp_path / "again.json")
    old, new = (
        leaves(stored("bench.json")),
        leaves(json.loads((tmp_path / "again.json").read_text())),
    )
    assert old.pop(("version",)) == 1 and old.items() <= new.items()
    shown = command("report", RELEASED / "bench.json", "--plot", tmp_path / "chart.png")
    assert shown.status == 0 and "1.500" in shown.out and "cannot run" in shown.out


def assert_opens_and_keeps_its_fields(name, format_, written_today):
    """Users' scripts read these files, so what is written today must hold the same fields."""
    old = stored(name)
    assert format_.read(RELEASED / name) | {"format": format_.name, "version": 1} == old
    old.pop("versions", None)  # of whichever packages are installed
    assert leaves(old).keys() <= leaves(json.loads(written_today)).keys()


def test_the_output_of_run(command, gpu):
    out = command(64, 64, 64, 2, "--compare", "--json").out
    assert_opens_and_keeps_its_fields("run.json", cli.run.FORMAT, out)


def test_the_output_of_tune(command, gpu, tmp_path):
    command("tune", "128x256x512", "--candidates", 2, "--no-save", "--json", tmp_path / "new")
    assert_opens_and_keeps_its_fields("tune.json", cli.tune.FORMAT, (tmp_path / "new").read_text())


def test_the_output_of_ladder(command, gpu, tmp_path):
    command("ladder", 64, 64, 64, "--step", "ieee", "--json", tmp_path / "new")
    assert_opens_and_keeps_its_fields("ladder.json", ladder.FORMAT, (tmp_path / "new").read_text())


def test_the_output_of_stress(command, monkeypatch, tmp_path):
    def corrupt(worker):
        worker.c[0, 0, 0] += worker.iteration

    stress_on_cpu.install(monkeypatch.setattr, 1, corrupt)
    command("stress", *stored("stress.json")["line"].split(), "--json", log := tmp_path / "new")
    assert_opens_and_keeps_its_fields("stress.json", cli.stress.FORMAT, log.read_text())
