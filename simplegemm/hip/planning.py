"""Picks an instance, and lists the launches that a problem needs on an AMD GPU."""

from collections.abc import Iterator
from dataclasses import replace

from ..configs import Config
from ..configs.gfx import Gfx, family_of, fewest_splits
from ..core.device import Device
from ..core.dtypes import FP64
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
    _check_types(problem, device)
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
        if config.splits_through_workspace or _needs_finish(inner):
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


def _check_types(problem: Problem, device: Device) -> None:
    device.check_encodings(problem.a.dtype, problem.b.dtype)
    if problem.a.dtype.is_complex:
        raise TypeError(f"A is {problem.a.dtype}; AMD GPUs take no complex types")
    if problem.precision not in (None, "fast"):  # "fast" changes nothing: MFMA sums fp8 in fp32
        raise ValueError(f"precision is {problem.precision!r}; on AMD GPUs, leave it out")


def _needs_finish(problem: Problem) -> bool:
    """Whether the epilogue is left to a second kernel, even if K is not split."""
    # erf and exp in fp64 are too long to repeat for each of a thread's sums.
    is_long = problem.c.dtype == FP64 and problem.activation not in (None, "relu")
    # The scale of a single row looks like a tensor's, so it would need a library of its own.
    has_scaled_vector = problem.is_scaled and min(problem.m, problem.n) == 1
    return is_long or has_scaled_vector or not pieces.can_store(problem.c)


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

    def aligned_scale(self, scale: Matrix | None, batch: tuple[int, ...]) -> Matrix | None:
        if scale is None or instances.scale_kind(scale) == "tensor":
            return scale
        if scale.transposed.is_aligned_by_rows:
            return scale
        return self.copy(scale.transposed, stored_batch(scale, batch)).transposed

    def finish(self, problem: Problem, partials: Matrix, slices: int) -> None:
        self.launches.append(
            Launch("finish", self.elementwise, replace(problem, a=partials), slices)
        )

    def multiply(self, problem: Problem, config: Gfx) -> None:
        problem = replace(
            problem,
            bias=problem.bias and self.aligned_bias(problem.bias),
            scale_a=self.aligned_scale(problem.scale_a, problem.batch),
            scale_b=self.aligned_scale(problem.scale_b, problem.batch),
        )
        build = instances.gemm(problem, config)
        for piece in pieces.cut_output(problem, pieces.direct_limits(problem)):
            self.launches.append(Launch("gemm", build, piece))

    def multiply_through_workspace(self, problem: Problem, config: Gfx) -> None:
        """Piece by piece: unrounded sums, then a kernel that adds them and writes any C."""
        length = pieces.slice_length(problem.k, config.split_k or 1, config.blk[2])
        slices = ceil_div(problem.k, length)
        parts = list(pieces.cut_output(problem, pieces.staged_limits(problem, slices)))
        sum_type = problem.a.dtype.sum_type
        sums = self.workspace.matrix(sum_type, parts[0].c.shape, (slices * parts[0].batch_count,))
        build = instances.gemm(Problem(problem.batch, problem.a, problem.b, sums), config)
        for part in parts:
            for product in _products(part, sums, length):
                self.launches.append(Launch("gemm", build, product, uses_alpha=False))
            self.finish(part, sums, slices)


def _products(part: Problem, sums: Matrix, length: int) -> Iterator[Problem]:
    if part.batch:
        yield Problem(part.batch, part.a, part.b, replace(sums, shape=part.c.shape))
    else:
        yield from pieces.cut_k(part.a, part.b, sums, length)
