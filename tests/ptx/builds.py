"""Compiles the machine and the kernels, once each, into the kernel cache."""

import ctypes
import os
import pickle
import re
import subprocess
import tempfile
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

from simplegemm.jit import cache as disk
from simplegemm.jit import kernels

FOLDER = disk.folder()  # read now, since many tests give themselves an empty one
MACHINE = Path(__file__).with_name("machine")
FLAGS = "-std=c++20 -O2 -march=native -ffp-contract=off -fno-strict-aliasing -fopenmp-simd"


class Compiled(NamedTuple):
    ptx: str
    cubin: bytes
    host_code: bytes  # an object file
    function: str  # in the host code, that launches the kernel


def fetch(key, suffix, build, load):
    with patch.dict(os.environ, SIMPLEGEMM_CACHE_DIR=str(FOLDER)):
        return disk.fetch(key, suffix, build, load)


@cache
def machine():
    features = re.search(r"^(flags|Features).*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    key = f"PTX machine {disk.digest_files(MACHINE.glob('*.?pp'))} {FLAGS} {features[0]}"
    # As one file, since the standard headers take longer to compile than most of these.
    whole = "".join(f'#include "{path}"\n' for path in sorted(MACHINE.glob("*.cpp")))
    build = partial(_shared_library, "machine.cpp", whole.encode(), *FLAGS.split())
    return fetch(key, ".so", build, ctypes.CDLL)


@cache
def compiled(spec, target):
    key = f"for tests {kernels.entry(spec, target)} {disk.digest_files([Path(__file__)])}"
    return fetch(key, ".pickle", partial(_compile, spec, target), _unpickle)


def host_library(host_code):
    """Its calls of the CUDA runtime go to machine/cuda_runtime.cpp."""
    build = partial(_shared_library, "host.o", host_code, machine()._name)
    # Ours come first, even where another test has made the real runtime's names global.
    load = partial(ctypes.CDLL, mode=os.RTLD_DEEPBIND)
    return fetch(disk.digest(host_code, str(machine()._name)), ".so", build, load)


def turing_file(spec):
    """What the product's own launcher loads."""
    build = partial(kernels.build, spec, "sm_75")
    return fetch(*kernels.entry(spec, "sm_75"), build, Path)


def _compile(spec, target):
    from simplegemm.jit import compiler

    with tempfile.TemporaryDirectory() as scratch:
        options = f"--keep-cubin --keep-ptx --dump-dir {scratch}"
        kernel = compiler.compile_kernel(spec, target, options)
        kernel.export_to_c(f"{scratch}/host.o", function_name=kernel.function_name)
        ptx, cubin, host_code = (
            next(Path(scratch).glob(name)).read_bytes() for name in ("*.ptx", "*.cubin", "*.o")
        )
    return pickle.dumps((ptx.decode().rstrip("\0"), cubin, host_code, kernel.function_name))


def _unpickle(path):
    return Compiled(*pickle.loads(path.read_bytes()))


def _shared_library(name, contents, *options):
    with tempfile.TemporaryDirectory() as scratch:
        source, library = Path(scratch, name), Path(scratch, "library.so")
        source.write_bytes(contents)
        subprocess.run(["g++", "-shared", "-fPIC", source, *options, "-o", library], check=True)
        return library.read_bytes()
