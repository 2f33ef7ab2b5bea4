"""Stands in for the GPUs of a stress run. As a program, it is one rank of a torchrun job."""

import os
import sys
import time
import warnings
from types import SimpleNamespace

import torch

from simplegemm import cli
from simplegemm.frontend import api
from simplegemm.stress import batched, matrices, worker
from simplegemm.stress.memory import Allowance
from simplegemm.stress.sensors import Reading
from simplegemm.stress.verifier import Verifier


class CpuWorker:
    """The real matrices, calls and verifier, on the reference path."""

    allowance = Allowance(copies_c=True, block_elements=2**20)

    def __init__(self, job, index, disturb):
        self.job, self.disturb, self.iteration = job, disturb, 0
        self.gpu = worker.Gpu("node", index, "Fake H100", f"GPU-{index}")
        self.sensors = SimpleNamespace(read=lambda: Reading(61, 650.5, 1755, ("power cap",)))
        self.microseconds = 100.0

    def warm_up(self):
        job, cpu = self.job, torch.device("cpu")
        batches = [matrices.allocate(each, job.batch_count, cpu, job) for each in job.operands]
        self.c, self.verifier = batches[2].matrices, Verifier(job, *batches, self.allowance)
        self.calls = worker.calls_of(job, *batches)
        self.start()
        self.verifier.accept_first_result()

    def start(self):
        self.verifier.reset()
        with warnings.catch_warnings(action="ignore"):
            for call in self.calls:
                call()
        self.disturb(self)
        self.iteration += 1

    def finish(self):
        time.sleep(0.002)
        return self.microseconds, self.verifier.locate() if self.verifier.differs() else None


def install(setattr, gpus, disturb):
    """`disturb(worker)` runs after each product. Iteration 0 is the warm-up."""

    def make_workers(job, indices):
        return [CpuWorker(job, index, disturb) for index in indices]

    def strided(data, pointers, alpha, beta):
        return lambda: api.gemm(*data[:3], alpha=alpha, beta=beta)

    setattr(batched, "ours", strided)  # the reference path follows no pointers
    real_indices = cli.stress._indices

    def indices(devices):
        """Only here is there a GPU: `gemm` must still take the reference path."""
        setattr(torch.cuda, "is_available", lambda: True)
        try:
            return real_indices(devices)
        finally:
            setattr(torch.cuda, "is_available", lambda: False)

    setattr(torch.cuda, "device_count", lambda: gpus)
    setattr(torch.cuda, "set_device", lambda index: None)
    setattr(cli.stress, "_indices", indices)
    setattr(cli.stress, "make_workers", make_workers)


def _corrupt_then_die(own):
    if own.gpu.index == 1 and own.iteration == 2:
        own.c[0, 3, 4] = torch.nan
    if own.gpu.index == 1 and own.iteration == 6:
        os._exit(9)


if __name__ == "__main__":
    install(setattr, 2, _corrupt_then_die)
    sys.exit(cli.invoke(sys.argv[1:]))
