"""Picks an instance, and lists the launches that a problem needs on an AMD GPU."""

from collections.abc import Iterator

from ..configs import Config
from ..configs.gfx import Gfx, family_of, fewest_splits
from ..core.device import Device
from ..core.dtypes import FP64, Precision
from ..core.operand import Operand
from ..core.plans import Plan
from ..core.problem import Problem, ceil_div
from ..core.rewrite import merge_batches, peel_batches, with_row_major_c
from ..core.workspace import Workspace, stored_batch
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
        inner = inner._replace(a=steps.loadable(inner.a, inner), b=steps.loadable(inner.b, inner))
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
    if problem.precision not in (Precision.NATIVE, Precision.FAST):  # MFMA sums fp8 in fp32 anyway
        raise ValueError(f"precision is {problem.precision.value!r}; on AMD GPUs, leave it out")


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

    def copy(self, matrix: Operand, batch: tuple[int, ...]) -> Operand:
        copy = self.workspace.matrix(matrix.dtype, matrix.shape, batch)
        self.launches.append(Launch("copy", self.elementwise, Problem(batch, matrix, matrix, copy)))
        return copy

    def loadable(self, matrix: Operand, problem: Problem) -> Operand:
        if pieces.can_load(matrix):
            return matrix
        return self.copy(matrix, stored_batch(matrix, problem.batch))._replace(scale=matrix.scale)

    def aligned_bias(self, bias: Operand) -> Operand:
        is_per_row = bias.strides[0] != 0
        matrix = bias.transposed if is_per_row else bias
        vector = matrix._replace(shape=(1, matrix.shape[1]), batch_strides=())
        if vector.is_aligned_by_rows:
            return bias
        matrix = self.copy(vector, ())._replace(shape=matrix.shape, strides=(0, 1))
        return matrix.transposed if is_per_row else matrix

    def with_aligned_scale(self, operand: Operand, batch: tuple[int, ...]) -> Operand:
        if operand.scale is None or instances.scale_kind(operand.scale) == "tensor":
            return operand
        rows = operand.scale._replace(shape=(operand.shape[0], 1)).transposed
        if rows.is_aligned_by_rows:
            return operand
        copy = self.copy(rows, stored_batch(rows, batch))
        return operand._replace(scale=copy._replace(strides=(0, 1)).transposed)

    def finish(self, problem: Problem, partials: Operand, slices: int) -> None:
        partials = partials._replace(scale=problem.a.scale)
        self.launches.append(
            Launch("finish", self.elementwise, problem._replace(a=partials), slices)
        )

    def multiply(self, problem: Problem, config: Gfx) -> None:
        bias = problem.bias and self.aligned_bias(problem.bias)
        problem = problem._replace(
            a=self.with_aligned_scale(problem.a, problem.batch),
            b=self.with_aligned_scale(problem.b, problem.batch),
            epilogue=problem.epilogue._replace(bias=bias),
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
        build = instances.gemm(problem.plain_product(problem.a, problem.b, sums), config)
        for part in parts:
            for product in _products(part, sums, length):
                self.launches.append(Launch("gemm", build, product))
            self.finish(part, sums, slices)


def _products(part: Problem, sums: Operand, length: int) -> Iterator[Problem]:
    if part.batch:
        yield part.plain_product(part.a, part.b, sums._replace(shape=part.c.shape))
    else:
        yield from pieces.cut_k(
            part.a._replace(scale=None), part.b._replace(scale=None), sums, length
        )
