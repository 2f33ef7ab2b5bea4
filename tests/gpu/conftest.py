import zlib
from pathlib import Path

import pytest
import torch

from simplegemm import configs

from . import emulation
from .harness import FAMILIES, runs_here


def pytest_configure(config):
    if config.option.emulate:
        emulation.start(config)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Neighbours share kernels, so parallel workers would all wait for one compile. Mix them."""
    if hasattr(config, "workerinput"):
        places = [at for at, item in enumerate(items) if item.path.parent == Path(__file__).parent]
        mixed = sorted((items[at] for at in places), key=lambda x: zlib.crc32(x.nodeid.encode()))
        for at, item in zip(places, mixed, strict=True):
            items[at] = item


@pytest.fixture(scope="session", autouse=True)
def needs_gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU, and PyTorch finds none")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    with emulation.skipping_what_it_cannot_run(item):
        return (yield)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session", params=FAMILIES, ids=lambda family: family.__name__)
def family(request):
    """Each family that this GPU can run, with no field fixed: pass it as `config`."""
    if not runs_here(request.param):
        pytest.skip(f"a GPU of family {configs.for_device()} cannot run {request.param.__name__}")
    return request.param()
