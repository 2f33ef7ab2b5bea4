"""The other DSL that the package allows. `.ci/run` installs it in SIMPLEGEMM_TEST_OTHER_DSL."""

import os
import subprocess
import sys
from importlib.metadata import version

import cutlass
import pytest

from simplegemm.jit import kernels, runtime

# It compiles in its own process, where a deprecation can be made an error.
PROGRAM = """
import sys, warnings
from pathlib import Path

import cutlass
from simplegemm import configs, nvidia
from simplegemm.benchmark.cases import Case
from simplegemm.core.device import for_target
from simplegemm.core.dtypes import FP16, FP32
from simplegemm.jit import kernels, runtime

warnings.filterwarnings("error", message=".*deprecated")
assert runtime.toolkit().name == f"cu{cutlass.CUDA_VERSION.major}"
for target, dtype, config in [
    ("sm_90", FP16, configs.Sm90(tile=(64, 64, 64), schedule="pingpong")),
    ("sm_90", FP16, configs.Sm90(tile=(16, 64, 128), schedule="cluster_k")),
    ("sm_89", FP16, configs.Sm89()),
    ("sm_80", FP16, configs.Sm80()),
    ("sm_75", FP16, configs.Sm75()),
    ("sm_80", FP32, configs.Simt()),
]:
    device = for_target(target)
    (step,) = nvidia.make_plan(Case(dtype, 64, 64, 16).problem(), device, config).steps
    (path := Path(sys.argv[1])).write_bytes(kernels.build(step.spec, device.target))
    if not step.spec.turing:
        try:
            runtime.load(path)()
        except TypeError as error:  # The kernel's own launch code counts its arguments.
            print(error.args[0].split()[0])
print(cutlass.__version__, kernels.toolchain())
"""


def test_the_key_names_the_dsl_and_the_cuda_that_compile():
    assert runtime.toolkit().name == f"cu{cutlass.CUDA_VERSION.major}"
    assert f"'{cutlass.__version__}', '{runtime.toolkit().name}'" in kernels.toolchain()


def test_the_other_dsl_compiles_and_loads_every_family_under_another_key(tmp_path):
    if not (other := os.environ.get("SIMPLEGEMM_TEST_OTHER_DSL")):
        pytest.skip("SIMPLEGEMM_TEST_OTHER_DSL is not set")
    path = [other, f"{other}/nvidia_cutlass_dsl/dsl_packages", *sys.path]
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, tmp_path / "kernel.o"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    *loaded, last = done.stdout.splitlines()
    other_version, key = last.split(maxsplit=1)
    assert loaded == ["Expects"] * 5
    assert other_version != version("nvidia-cutlass-dsl") and key != kernels.toolchain()
