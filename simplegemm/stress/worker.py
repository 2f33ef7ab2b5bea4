"""One GPU's share of a stress run."""

import socket
import statistics
import time
from dataclasses import dataclass, replace
from functools import partial

import torch

from ..benchmark import nvml, peers
from ..benchmark.operands import Operands
from ..benchmark.timing import Work
from ..configs import family_of
from ..core.device import describe
from ..core.problem import Problem, ceil_div
from ..frontend import api, operands
from . import batched
from .job import Job
from .matrices import Batch, allocate
from .memory import Allowance, allowances
from .sensors import Sensors
from .verifier import Mismatch, Verifier

POLL_SECONDS = 1e-4
# An iteration has hung when it has taken this long, plus so many times the warm-up's.
HANG_SECONDS, HANG_FACTOR = 60.0, 20


@dataclass(frozen=True)
class Gpu:
    host: str
    index: int
    model: str
    uuid: str

    def __str__(self) -> str:
        return f"cuda:{self.index} on {self.host}"


class Worker:
    """`start` queues an iteration on the worker's own stream, and `finish` waits for it."""

    def __init__(self, job: Job, index: int, allowance: Allowance, first: "Worker | None") -> None:
        card, model = nvml.find(index), torch.cuda.get_device_properties(index).name
        self.gpu = Gpu(socket.gethostname(), index, model, card.uuid)
        self.sensors = Sensors(card.handle)
        self.job, self.allowance, self.first = job, allowance, first
        self.batches: list[Batch] = []

    def warm_up(self) -> None:
        """Fill the matrices, run once, and check that result."""
        job, device = self.job, torch.device("cuda", self.gpu.index)
        self.stream = torch.cuda.Stream(device)
        with torch.cuda.stream(self.stream):
            a, b, c = self.batches = [self._batch(which, device) for which in range(3)]
            self.stream.synchronize()  # other workers may share these
            self.verifier = Verifier(job, a, b, c, self.allowance)
            self.calls = calls_of(job, a, b, c)
            if job.vendor:
                peers.try_once(self.calls[0])
            self.calls[0]()  # compiles, which must not count as time on the GPU
            event = partial(torch.cuda.Event, enable_timing=True)
            self.events = [(event(), event()) for _ in self.calls]
            self.differs = torch.zeros((), dtype=torch.bool, pin_memory=True)
            self.done = torch.cuda.Event()
            self._multiply()
            self.verifier.accept_first_result()
            self.stream.synchronize()
        torch.cuda.empty_cache()  # what the check used
        self.patience = HANG_SECONDS + HANG_FACTOR * sum(self._microseconds()) / 1e6

    def start(self) -> None:
        with torch.cuda.stream(self.stream):
            self._multiply()
            self.differs.copy_(self.verifier.differs(), non_blocking=True)
            self.done.record()
        self.deadline = time.monotonic() + self.patience

    def finish(self) -> tuple[float, Mismatch | None]:
        """The median microseconds of a call, and the first wrong element if there is one."""
        while not self.done.query():
            if time.monotonic() > self.deadline:
                raise TimeoutError(f"an iteration did not finish in {self.patience:.0f} s")
            time.sleep(POLL_SECONDS)
        mismatch = None
        if self.differs.item():
            with torch.cuda.stream(self.stream):
                if (mismatch := self.verifier.locate()) is None:
                    raise RuntimeError("two comparisons of the same result disagree")
        return statistics.median(self._microseconds()), mismatch

    def _batch(self, which: int, device: torch.device) -> Batch:
        job, operand = self.job, self.job.operands[which]
        if self.first and job.has("shared", operand):
            if not self.first.batches:
                raise RuntimeError(f"the GPU that was to hold shared{operand.name} has failed")
            return self.first.batches[which].seen_from(device)
        return allocate(operand, job.batch_count, device, job, job.has("host", operand))

    def _multiply(self) -> None:
        self.verifier.reset()
        for call, (start, end) in zip(self.calls, self.events, strict=True):
            start.record(self.stream)
            call()
            end.record(self.stream)

    def _microseconds(self) -> list[float]:
        return [1000 * start.elapsed_time(end) for start, end in self.events]


def make_workers(job: Job, indices: list[int]) -> list[Worker]:
    """Refuses a job that cannot run, before any work."""
    torch.cuda.empty_cache()
    job, allowed = _fitted(job.on(describe(indices[0])), indices)
    first = Worker(job, indices[0], allowed[0], None)
    others = zip(indices[1:], allowed[1:], strict=True)
    return [first, *(Worker(job, index, allowance, first) for index, allowance in others)]


def _fitted(job: Job, indices: list[int]) -> tuple[Job, list[Allowance]]:
    """Halves the matrices that are multiplied at a time, until their workspace fits too."""
    allowed = allowances(job, indices, 0)
    if job.vendor:
        return job, allowed
    count = _matrices_at_a_time(job)
    try:
        return job, allowances(job, indices, max(_workspace(job, index) for index in indices))
    except MemoryError:
        if count == 1:
            raise
    return _fitted(replace(job, part=ceil_div(count, 2)), indices)


def _workspace(job: Job, index: int) -> int:
    try:
        config = family_of(describe(index)) if job.follows_pointers else None
        return api.make_plan(problem_of(job), index, config).workspace_bytes
    except (TypeError, ValueError) as error:
        asked = " ".join(job.line.split()[:3])
        raise ValueError(f"{asked} cannot run here ({error}); try --vendor") from None


def problem_of(job: Job) -> Problem:
    count, meta = _matrices_at_a_time(job), torch.device("meta")
    (call,) = _arguments(job, *(allocate(each, count, meta, job) for each in job.operands))
    return operands.describe(*call[:3], reads_c=job.coefficients[1] != 0)


def calls_of(job: Job, a: Batch, b: Batch, c: Batch) -> list[Work]:
    """What is timed separately."""
    works = [_work(job, each) for each in _arguments(job, a, b, c)]
    return [lambda: [work() for work in works]] if job.part else works


def _work(job: Job, data: Operands) -> Work:
    alpha, beta = job.coefficients
    if job.follows_pointers:
        pointers = [batched.pointers_to(each) for each in (data.a, data.b, data.c)]
        if job.vendor:
            return batched.vendors(job, pointers)
        return batched.ours(data, pointers, alpha, beta)
    if job.vendor:
        return peers.work(data, alpha, beta, None, None)
    return partial(api.gemm, *data[:3], alpha=alpha, beta=beta)


def _matrices_at_a_time(job: Job) -> int:
    return job.part or (job.batch_count if job.is_one_call else 1)


def _arguments(job: Job, a: Batch, b: Batch, c: Batch) -> list[Operands]:
    """Of each call. A column-major C is the row-major product of the operands in reverse order."""
    whole = b.matrices.mT, a.matrices, c.matrices.mT
    count = _matrices_at_a_time(job)
    parts = (each.split(count) if job.is_one_call else each.unbind() for each in whole)
    return [Operands(*each) for each in zip(*parts, strict=True)]
