"""Picks an instance, and lists the launches that a problem needs on an AMD GPU."""

from collections.abc import Iterator
from dataclasses import replace

from ..configs import Config
from ..configs.gfx import Gfx, family_of, fewest_splits
from ..core.device import Device
from ..core.dtypes import BF16, BY_NAME, FP16, FP32, INT8, INT32
from ..core.plans import Plan
from ..core.problem import Matrix, Problem, ceil_div
from ..core.rewrite import Workspace, merge_batches, peel_batches, stored_batch, with_row_major_c
from . import instances, pieces
from .library import Launch


def make_plan(problem: Problem, device: Device, config: Config | None) -> Plan:
    family = family_of(device)
    if not isinstance(config, Gfx | None):
        raise ValueError(
            f"config is {config}, but {device.name} is an AMD GPU; use None or {family}"
        )
    _check_types(problem)
    if problem.is_empty:
        return Plan(problem, device.name, None, "C is empty")

    # A K that has to be split takes the launch's one batch dimension for its slices.
    inner, host_loop = peel_batches(merge_batches(problem), keep=int(fewest_splits(problem) <= 1))
    steps = _Steps(device.target)
    if problem.k == 0:
        config, reason = None, "there is nothing to multiply"
        steps.finish(with_row_major_c(inner), inner.c, slices=0)
    else:
        inner = replace(inner, a=steps.loadable(inner.a, inner), b=steps.loadable(inner.b, inner))
        config, reason = choose(inner, device, config or family)
        inner = config.orient(inner)
        if config.splits_through_workspace or not pieces.can_store(inner.c):
            steps.multiply_through_workspace(inner, config)
        else:
            steps.multiply(inner, config)
    launches = tuple(steps.launches)
    return Plan(problem, device.name, config, reason, launches, steps.workspace.size, host_loop)


def choose(problem: Problem, device: Device, wanted: Gfx) -> tuple[Gfx, str]:
    """The first candidate that can run, and why it is the one."""
    refusals: list[str] = []
    for candidate in wanted.candidates(problem, device):
        refusal = candidate.why_not(problem, device)
        if refusal is None:
            first = "it was asked for" if wanted.instance else "it suits this shape (not measured)"
            return candidate, "; ".join(refusals) or first
        refusals += [refusal] * (refusal not in refusals)
    reason = "; ".join(refusals) or f"no instance has that tile for {problem.a.dtype}"
    raise ValueError(f"config {wanted} cannot run {problem}: {reason}")


def _check_types(problem: Problem) -> None:
    inputs, output = problem.a.dtype, problem.c.dtype
    if inputs not in (FP16, BF16, FP32, INT8) or problem.b.dtype != inputs:
        raise TypeError(f"A is {inputs}; on AMD GPUs A and B must both be fp16, bf16, fp32 or int8")
    if (inputs == INT8) != (output == INT32):
        raise TypeError(f"C is {output}; on AMD GPUs int8 operands give int32")
    if problem.is_scaled or problem.precision:
        raise ValueError("on AMD GPUs, leave out scale_a, scale_b and precision")


class _Steps:
    def __init__(self, target: str) -> None:
        self.elementwise = instances.elementwise(target)
        self.workspace = Workspace()
        self.launches: list[Launch] = []

    def copy(self, matrix: Matrix, batch: tuple[int, ...]) -> Matrix:
        copy = self.workspace.matrix(matrix.dtype, matrix.shape, batch)
        self.launches.append(Launch("copy", self.elementwise, Problem(batch, matrix, matrix, copy)))
        return copy

    def loadable(self, matrix: Matrix, problem: Problem) -> Matrix:
        if pieces.can_load(matrix):
            return matrix
        return self.copy(matrix, stored_batch(matrix, problem.batch))

    def aligned_bias(self, bias: Matrix) -> Matrix:
        is_per_row = bias.strides[0] != 0
        matrix = bias.transposed if is_per_row else bias
        vector = replace(matrix, shape=(1, matrix.shape[1]))
        if vector.is_aligned_by_rows:
            return bias
        matrix = replace(self.copy(vector, ()), shape=matrix.shape, strides=(0, 1))
        return matrix.transposed if is_per_row else matrix

    def finish(self, problem: Problem, partials: Matrix, slices: int) -> None:
        self.launches.append(
            Launch("finish", self.elementwise, replace(problem, a=partials), slices)
        )

    def multiply(self, problem: Problem, config: Gfx) -> None:
        problem = replace(problem, bias=problem.bias and self.aligned_bias(problem.bias))
        build = instances.gemm(problem, config)
        for piece in pieces.cut_output(problem, pieces.direct_limits(problem)):
            self.launches.append(Launch("gemm", build, piece))

    def multiply_through_workspace(self, problem: Problem, config: Gfx) -> None:
        """Piece by piece: unrounded sums, then a kernel that adds them and writes any C."""
        length = pieces.slice_length(problem.k, config.split_k or 1, config.blk[2])
        slices = ceil_div(problem.k, length)
        parts = list(pieces.cut_output(problem, pieces.staged_limits(problem, slices)))
        sum_type = BY_NAME[problem.a.dtype.accumulator]
        sums = self.workspace.matrix(sum_type, parts[0].c.shape, (slices * parts[0].batch_count,))
        build = instances.gemm(Problem(problem.batch, problem.a, problem.b, sums), config)
        for part in parts:
            for product in _products(part, sums, length):
                self.launches.append(Launch("gemm", build, product, scales=False))
            self.finish(part, sums, slices)


def _products(part: Problem, sums: Matrix, length: int) -> Iterator[Problem]:
    if part.batch:
        yield Problem(part.batch, part.a, part.b, replace(sums, shape=part.c.shape))
    else:
        yield from pieces.cut_k(part.a, part.b, sums, length)
