import os
from contextlib import ExitStack

import pytest
from hypothesis import settings

# Parallel tests leave no core spare.
os.environ.setdefault("SIMPLEGEMM_COMPILE_AHEAD", "0")
# An earlier test's garbage, if collected during a capture, may make a CUDA call that ends it.
os.environ.setdefault("TORCH_CUDAGRAPH_GC", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--fuzz", type=int, default=360, help="random problems to run on the GPU")
    parser.addoption("--fuzz-seed", type=int, default=0, help="another value draws other problems")
    parser.addoption("--emulate", metavar="TARGET", help="run tests/gpu in the PTX emulator")
    parser.addoption("--emulate-sms", type=int, default=28, help="of the emulated GPU")
    parser.addoption(
        "--emulate-limit", type=float, default=4e8, help="of M x N x K x batch, in one product"
    )


@pytest.fixture
def emulated():
    """`emulated("sm_90a")` makes CPU tensors run that GPU's kernels, for the rest of the test."""
    from ptx.gpu import emulate

    with ExitStack() as stack:
        yield lambda target, **options: stack.enter_context(emulate(target, **options))
