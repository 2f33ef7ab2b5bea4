"""One GPU's share of a stress run."""

import socket
import statistics
import time
from dataclasses import dataclass
from functools import partial

import torch

from ..benchmark import nvml, peers
from ..benchmark.peers import Tensors
from ..benchmark.timing import Work
from ..frontend import api, operands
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
    allowed = allowances(job, indices, 0)
    if not job.vendor:
        count = job.batch_count if job.is_one_call else 1
        shapes = (allocate(each, count, torch.device("meta"), job) for each in job.operands)
        (call,) = _arguments(job, *shapes)
        problem = operands.describe(*call, reads_c=job.coefficients[1] != 0)
        plans = [api.make_plan(problem, index, None) for index in indices]
        allowed = allowances(job, indices, max(plan.workspace_bytes for plan in plans))
    first = Worker(job, indices[0], allowed[0], None)
    others = zip(indices[1:], allowed[1:], strict=True)
    return [first, *(Worker(job, index, allowance, first) for index, allowance in others)]


def _arguments(job: Job, a: Batch, b: Batch, c: Batch) -> list[Tensors]:
    """Of each call. A column-major C is the row-major product of the operands in reverse order."""
    whole = b.matrices.mT, a.matrices, c.matrices.mT
    if job.is_one_call:
        return [Tensors(*whole)]
    return [Tensors(*each) for each in zip(*whole, strict=True)]


def calls_of(job: Job, a: Batch, b: Batch, c: Batch) -> list[Work]:
    (alpha, beta), calls = job.coefficients, _arguments(job, a, b, c)
    if job.vendor:
        return [peers.work(tensors, alpha, beta, None, None) for tensors in calls]
    return [partial(api.gemm, *tensors[:3], alpha=alpha, beta=beta) for tensors in calls]
