"""What a cached kernel depends on, and what it must not."""

import ast
import importlib.util
import platform
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from simplegemm.core.dtypes import FP16, FP32
from simplegemm.jit import cache, kernels
from simplegemm.kernels.interface import FinishSpec

SPEC = FinishSpec(FP32, FP16)


def imported_files(path):
    package = ".".join(path.relative_to(kernels.PACKAGE.parent).parent.parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            name = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            module = kernels.PACKAGE.parent.joinpath(*name.split("."))
            files = [module.with_suffix(".py"), *(module / f"{x.name}.py" for x in node.names)]
            yield from filter(Path.is_file, files)


def test_the_key_covers_every_file_that_a_kernel_imports():
    covered = kernels.source_files()
    imported = {found for path in covered for found in imported_files(path)}
    assert kernels.PACKAGE / "core" / "dtypes.py" in imported and imported <= covered


def test_an_edit_or_another_dsl_changes_the_key(monkeypatch, tmp_path):
    copy = shutil.copytree(kernels.PACKAGE, tmp_path / "copy")
    key = kernels.toolchain.__wrapped__
    original = key()
    monkeypatch.setattr(kernels, "PACKAGE", copy)
    assert key() == original
    with (copy / "kernels/wgmma/mainloop.py").open("a") as source:
        source.write("\n")
    edited = key()
    monkeypatch.setattr(kernels, "version", lambda package: "99")
    assert len({original, edited, key()}) == 3


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("objdump"), reason="reads x86 with objdump"
)
def test_a_precompiled_kernel_needs_no_second_compile_and_runs_on_any_x86_cpu(monkeypatch):
    assert list(kernels.precompile([SPEC], "sm_90a", jobs=1)) == [SPEC]
    (path,) = cache.folder().rglob("*.o")
    listing = subprocess.check_output(["objdump", "-d", "--no-show-raw-insn", path], text=True)
    instructions = set(re.findall(r":\t(\w+)", listing))
    assert "call" in instructions or "callq" in instructions
    assert not {name for name in instructions if re.match("v|bzhi|s[ah][lr]x|mulx|andn$", name)}

    monkeypatch.setattr(kernels, "workers", None)
    assert list(kernels.precompile([SPEC], "sm_90a")) == [SPEC]
