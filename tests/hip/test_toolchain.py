"""Finding ROCm, caching what it builds, and loading it beside the real HIP runtime."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from simplegemm.hip import instances, library, toolchain
from simplegemm.hip.toolchain import CK_GEMM_HEADER, ToolchainError

from .variants import LARGE

BUILD = instances.elementwise("gfx942")


@pytest.mark.parametrize(
    ("missing", "advice"),
    [
        ("llvm/bin/clang++", "no compiler at .* rocm-llvm"),
        ("include/hip/hip_runtime.h", "HIP headers are not in .* hip-dev"),
        (f"include/{CK_GEMM_HEADER}", "composablekernel-dev"),
        ("include/ck/config.h", "ck/config.h is not in"),
    ],
)
def test_a_missing_piece_says_what_to_install(install, missing, advice):
    (install / missing).unlink()
    with pytest.raises(ToolchainError, match=advice):
        library.fetch(BUILD, Path)


def test_rocm_is_found_through_the_path(install, monkeypatch):
    monkeypatch.delenv("ROCM_PATH")
    monkeypatch.setenv("PATH", str(install / "bin"))
    assert toolchain.find().compiler == install / "llvm/bin/clang++"


def test_overrides_reach_the_compiler_as_text(install, monkeypatch):
    headers = install / "my ck"
    headers.mkdir()
    (install / "include/ck").rename(headers / "ck")
    (install / "llvm/bin/clang++").rename(install / "my compiler")
    monkeypatch.setenv("SIMPLEGEMM_CK_INCLUDE", str(headers))
    monkeypatch.setenv("SIMPLEGEMM_HIP_COMPILER", str(install / "my compiler"))
    arguments = library.fetch(BUILD, Path.read_text).splitlines()
    assert {f"-I{headers}", f"--rocm-path={install}", "--offload-arch=gfx942"} <= set(arguments)


def test_a_failed_build_quotes_the_first_error(install):
    failure = 'echo "In file a:\na:1: error: no member\nnote: here" >&2; exit 3'
    compiler = install / "llvm/bin/clang++"
    compiler.write_text(compiler.read_text().replace('echo built >> "$0.log"', failure))
    with pytest.raises(ToolchainError, match=r"status 3: a:1: error: no member$"):
        library.fetch(BUILD, Path)


def test_the_cache_rebuilds_only_after_a_change(install, monkeypatch):
    def builds_so_far(build=BUILD):
        toolchain.fingerprint.cache_clear()  # as in a new process
        library.fetch(build, Path)
        return (install / "llvm/bin/clang++.log").read_text().count("built")

    assert (builds_so_far(), builds_so_far()) == (1, 1)
    (install / "include/ck/config.h").write_text("changed")
    assert builds_so_far() == 2
    monkeypatch.setenv("VERSION", "2")
    assert builds_so_far() == 3
    sources = shutil.copytree(library.SOURCES, install / "sources")
    monkeypatch.setattr(library, "SOURCES", sources)
    (sources / "gemm.cpp").write_text("another library's source")
    assert builds_so_far() == 3
    for count, name in enumerate([BUILD.source, "passes.hpp"], start=4):
        (sources / name).write_text("changed")
        assert builds_so_far() == count
    assert builds_so_far(instances.elementwise("gfx950")) == 6


CALL = """
import ctypes, sys
from simplegemm import hip
from tests.hip.harness import describe, device
from tests.hip.variants import LARGE

def attempt(alpha):
    problem = describe(**LARGE.operands(16, 16, 72), alpha=alpha)
    try:
        hip.make_plan(problem, device(LARGE.target), LARGE.config()).bind()([0] * 5, alpha, 0, 0)
    except RuntimeError as error:
        print(error)

attempt(1)
ctypes.CDLL(sys.argv[1])
attempt(1)
attempt(0)
"""


@LARGE.group
def test_the_real_runtime_with_no_device_gives_a_clean_error(rocm):
    libraries = rocm / "runtime/lib"
    settings = {"LD_PRELOAD": str(libraries / "libstdc++.so.6"), "HIP_VISIBLE_DEVICES": "-1"}
    output = subprocess.check_output(
        [sys.executable, "-c", CALL, libraries / "libamdhip64.so.6"],
        env=os.environ | settings,
        cwd=Path(__file__).parents[2],
        text=True,
    )
    no_runtime, gemm, finish = output.splitlines()
    assert "need a ROCm build of PyTorch" in no_runtime
    assert gemm.startswith("composable_kernel GEMM") and finish.startswith("sum of 0 slices")
    for message in (gemm, finish):
        assert message.endswith("failed on gfx942: no ROCm-capable device is detected")
