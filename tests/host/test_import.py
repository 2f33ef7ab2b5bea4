import subprocess
import sys

SCRIPT = """
import os, sys, torch

# PyTorch itself imports pynvml where it is installed.
ONLY_FOR_COMMANDS = {"bs4", "matplotlib", "psutil", "pynvml", "rich", "typer"} - set(sys.modules)

def refuse():
    raise AssertionError("importing asked for a GPU")

asks = torch.cuda.is_available
torch.cuda.is_available = refuse  # even asking starts the driver, which a fork cannot survive
import simplegemm
torch.cuda.is_available = asks

assert not torch.cuda.is_initialized()
assert not {"cutlass", "tvm_ffi"} & set(sys.modules)

if os.fork() == 0:
    a = torch.ones(8, 8, dtype=torch.float16)
    print(simplegemm.gemm(a, a).sum().item(), *ONLY_FOR_COMMANDS & set(sys.modules), flush=True)
    os._exit(0)
os.wait()
"""


def test_importing_starts_no_cuda_and_loads_no_dsl_so_a_forked_child_works():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "512.0\n"), done.stderr
