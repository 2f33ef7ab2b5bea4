import warnings
from functools import partialmethod
from types import SimpleNamespace

import pytest
import torch

from simplegemm import cli
from simplegemm.benchmark import metrics, timing
from simplegemm.benchmark.cases import Case
from simplegemm.core import device, shipped
from simplegemm.frontend import api, operands, reference
from simplegemm.jit import kernels


@pytest.fixture(autouse=True)
def private_machine(monkeypatch, tmp_path):
    """No GPU, no tuning tables and an empty cache, whatever this machine has."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("SIMPLEGEMM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("SIMPLEGEMM_TABLE_DIR", str(tmp_path / "user"))
    monkeypatch.setattr(shipped, "TABLES", tmp_path / "shipped")


@pytest.fixture
def command(capsys):
    def invoke(*arguments):
        status = cli.invoke([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return invoke


@pytest.fixture
def refusal(command):
    """Runs a command that must fail, and gives its one line."""

    def invoke(*arguments):
        result = command(*arguments)
        assert result.status != 0
        assert result.err.startswith("error: ") and result.err.count("\n") == 1
        return result.err

    return invoke


class FakeGpu:
    """Plans as an H100 and multiplies on the CPU. A launch takes as long as the test says."""

    def __init__(self):
        self.our_time = lambda config: 100.0
        self.peer_time = 150.0
        self.corrupt = lambda c: None
        self.compiled = set()
        self.graphs = []
        self.last_config = None

    def gemm(self, a, b, c, *, config=None, **terms):
        alpha, beta = terms.pop("alpha", 1), terms.pop("beta", 0)
        activation, _ = terms.pop("activation", None), terms.pop("precision", None)
        tensors = {"A": a, "B": b, "C": c, **terms}
        problem = operands.describe(**tensors, reads_c=bool(beta), activation=activation)
        with warnings.catch_warnings(action="ignore"):
            c.copy_(reference.gemm(problem, tensors, alpha, beta))
        self.corrupt(c)
        self.last_config = config or "default"

    def time(self, work):
        self.last_config = None
        work()
        return self.our_time(self.last_config) if self.last_config else self.peer_time

    def time_graphs(self, graphs, *_):
        self.graphs = graphs
        return [self.time(launches[0]) for launches in graphs]

    def precompile(self, specs, target, jobs):
        self.compiled.update(specs)
        return specs


@pytest.fixture
def gpu(monkeypatch):
    fake = FakeGpu()
    properties = SimpleNamespace(
        name="Fake H100",
        uuid="1234",
        major=9,
        minor=0,
        multi_processor_count=132,
        shared_memory_per_block_optin=227 * 1024,
        L2_cache_size=2**16,
        memory_clock_rate=2_619_000,
        memory_bus_width=5120,
    )
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "set_device": None,
        "get_device_properties": properties,
        "mem_get_info": (80 * 2**30, 80 * 2**30),
        "reset_peak_memory_stats": None,
        "memory_allocated": 1000,
        "max_memory_allocated": 1512,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(Case, "operands", partialmethod(_on_the_host, Case.operands))
    monkeypatch.setattr(api, "gemm", fake.gemm)
    monkeypatch.setattr(kernels, "precompile", fake.precompile)
    monkeypatch.setattr(metrics, "max_megahertz", lambda index: 1980)
    monkeypatch.setattr(timing, "flushed_launches", lambda work, count: [fake.time(work)] * count)
    monkeypatch.setattr(timing, "flushed", lambda works, *_: list(map(fake.time, works)))
    monkeypatch.setattr(timing, "rotating", fake.time_graphs)
    monkeypatch.setattr(timing, "sustained", fake.time_graphs)
    monkeypatch.setattr(timing, "host_time", lambda work: fake.time(work) / 10)
    device.describe.cache_clear()
    yield fake
    device.describe.cache_clear()


def _on_the_host(case, operands, place="cpu"):
    return operands(case, place)
