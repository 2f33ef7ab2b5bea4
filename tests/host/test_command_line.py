"""What every command shares: its options, signals, output files and sensors."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest
import torch
from matplotlib.figure import Figure

import simplegemm
from simplegemm.benchmark import nvml, plot
from simplegemm.benchmark.cases import Case
from simplegemm.benchmark.results import Results, RowResult, Times
from simplegemm.cli.prepare import host_bytes
from simplegemm.core import dtypes
from simplegemm.ladder.results import Ladder
from simplegemm.stress import plot as stress_plot

ROOT = Path(__file__).parents[2]


def test_version(command):
    result = command("--version")
    assert (result.status, result.out) == (0, f"simplegemm {simplegemm.__version__}\n")


@pytest.mark.parametrize("line", ["--dtpye bf16 8 8 8 1", "8 8 8 1 --dtpye bf16"])
def test_a_misspelt_option_is_named_with_the_right_one(refusal, line):
    reason = refusal(*line.split())
    assert "--dtpye" in reason and "--dtype" in reason and "'M'" not in reason
    assert "--step" in refusal("ladder", "--setp", 1)


@pytest.mark.parametrize(
    ("name", "ours"),
    [("bfloat16", "bf16"), ("torch.float32", "fp32"), ("float8_e4m3fn", "e4m3"), ("cfloat", "c64")],
)
def test_pytorchs_names_for_types(command, name, ours):
    assert f"8x8x8 {ours} kk" in command(8, 8, 8, 1, "--dtype", name).out


@pytest.mark.parametrize(
    ("start", "is_ours"),
    [("-m simplegemm", True), ("-X dev -msimplegemm", True), ("bin/simplegemm", True)]
    + [("bin/train.py", False), ("-m package", False)],
)
def test_ctrl_c_during_imports_is_quiet_only_in_our_command(tmp_path, start, is_ours):
    (tmp_path / "torch.py").write_text("import signal; signal.raise_signal(signal.SIGINT)")
    for name in ("bin/simplegemm", "bin/train.py", "package/__init__.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("from simplegemm.cli import main")
    done = subprocess.run(
        [sys.executable, *start.split(), "info"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # as in a terminal
        capture_output=True,
        text=True,
    )
    assert done.returncode == -signal.SIGINT
    assert done.stderr == "" if is_ours else "KeyboardInterrupt" in done.stderr


ROWS = [RowResult("a", "", 1, times={"flushed": Times(1, 2)})]
CHARTS = {
    "bench": lambda path: plot.save(Results("", "", {}, 1, rows=ROWS), path),
    "stress": lambda path: stress_plot.save([], "", path),
    "ladder": lambda path: Ladder("", "", {}, "", []).plot(path),
}


@pytest.mark.filterwarnings("ignore:No artists")
@pytest.mark.parametrize("chart", CHARTS)
def test_a_failed_write_keeps_the_old_chart(chart, monkeypatch, tmp_path):
    def fill_the_disk(figure, path, **options):
        path.write_text("half a chart")
        raise OSError("No space left on device")

    monkeypatch.setattr(Figure, "savefig", fill_the_disk)
    (old := tmp_path / "chart.png").write_text("the old chart")
    with pytest.raises(OSError, match="No space"):
        CHARTS[chart](old)
    assert old.read_text() == "the old chart" and list(tmp_path.iterdir()) == [old]


PEAK_MEMORY = """
import re, sys
from pathlib import Path
from simplegemm import cli

def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

assert cli.invoke("8 8 8 1 --device cpu".split()) == 0
before = peak()
assert cli.invoke([*sys.argv[1:], "1", "--device", "cpu"]) == 0
print(peak() - before)
"""


@pytest.mark.parametrize(("dtype", "sizes"), [("int8", (1, 1, 10**7)), ("fp16", (2500, 2500, 8))])
def test_the_guard_on_host_memory_covers_what_a_run_takes(dtype, sizes):
    line = [sys.executable, "-c", PEAK_MEMORY, "--dtype", dtype, *map(str, sizes)]
    used = int(subprocess.check_output(line, text=True).split()[-1])
    assert used <= host_bytes(Case(dtypes.BY_NAME[dtype], *sizes)) <= 3 * used


@pytest.mark.parametrize("prefix", ["GPU", "MIG"])
def test_sensors_are_the_whole_cards_under_mig_too(prefix, monkeypatch):
    def by_uuid(uuid):
        if uuid != f"{prefix}-1234":
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return {"GPU": "card", "MIG": "instance"}[prefix]

    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="1234"))
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", by_uuid)
    parent_of = {"instance": "card"}.get
    monkeypatch.setattr(pynvml, "nvmlDeviceGetDeviceHandleFromMigDeviceHandle", parent_of)
    assert nvml.find(0) == (f"{prefix}-1234", "card")
