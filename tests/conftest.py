import os

from hypothesis import settings

# Parallel tests leave no core spare.
os.environ.setdefault("SIMPLEGEMM_COMPILE_AHEAD", "0")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--fuzz", type=int, default=360, help="random problems to run on the GPU")
    parser.addoption("--fuzz-seed", type=int, default=0, help="another value draws other problems")
