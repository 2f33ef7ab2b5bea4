"""Compiles a kernel for any GPU, with none present, and reads what the compiler made of it."""

import json
import os
import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.metadata import files
from pathlib import Path

from simplegemm.jit import compiler, driver
from simplegemm.kernels import records

# The emulator's builds, so that one compile serves both. A script knows them as `tests.ptx`.
builds = import_module(__package__.removesuffix("compile") + "ptx.builds")

# Without it, the tests take a sample of the kernels that differ only in tile or target.
EVERY_INSTANCE = bool(os.environ.get("SIMPLEGEMM_TEST_EVERY_INSTANCE"))
PACKAGES = {
    "ptxas": "nvidia-cuda-nvcc",
    "cuobjdump": "nvidia-cuda-cuobjdump",
    "nvdisasm": "nvidia-cuda-nvdisasm",
}


@dataclass(frozen=True, repr=False)
class MachineCode:
    ptx: str
    sass: str
    registers: int
    spilled_bytes: int  # a thread's whole stack, so arrays that left the registers count too
    kernel: object

    @property
    def shared_bytes(self):
        """What the PTX declares, and what the launch asks for: the kernel's `shared_bytes`."""
        arrays = re.findall(r"\.shared .*\.b8 \S+\[(\d+)\]", self.ptx)
        return sum(map(int, arrays)) + self.kernel.shared_bytes

    @property
    def opcodes(self):
        """How often each instruction occurs, by its full name, such as `HMMA.16816.F32`."""
        return Counter(re.findall(r"\*/\s+(?:@!?U?P\d+ )?([A-Z][\w.]*)", self.sass))

    def takes(self, record, spec):
        """Whether the PTX's parameters are the record's numbers, as the driver will pass them."""
        kinds = records.kinds_of(type(record), spec)
        widths = {int: "u32", records.Wide: "u64", records.Address: "u64"}
        declared = re.findall(r"\.param \.(\w+) \w+_param_\d+", self.ptx)
        assert len(kinds) == len(records.flatten(record, []))
        return declared == [widths.get(kind, "f64") for kind in kinds]

    def count(self, prefix):
        return sum(count for name, count in self.opcodes.items() if name.startswith(prefix))


@cache
def machine_code(spec, target):
    """`target` is `Device.target`. A Turing spec's PTX goes through ptxas, as in the driver."""
    with tempfile.TemporaryDirectory() as scratch:
        source, cubin = Path(scratch, "kernel.ptx"), Path(scratch, "kernel.cubin")
        if spec.turing:
            source.write_text(driver.Ptx(*json.loads(builds.turing_file(spec).read_bytes())).text)
            run("ptxas", f"-arch={target.removesuffix('a')}", source, "-o", cubin)
        else:
            source.write_text(builds.compiled(spec, target).ptx)
            cubin.write_bytes(builds.compiled(spec, target).cubin)
        usage = dict(re.findall(r"([A-Z]+):(\d+)", run("cuobjdump", "-res-usage", cubin)))
        sass, ptx = run("nvdisasm", "-c", cubin), source.read_text()
    kernel = compiler.make_kernel(spec, target)
    return MachineCode(ptx, sass, int(usage["REG"]), int(usage["STACK"]), kernel)


def run(tool, *arguments):
    (program,) = (path.locate() for path in files(PACKAGES[tool]) if path.name == tool)
    result = subprocess.run([program, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, f"{tool} failed:\n{result.stderr}"
    return result.stdout
