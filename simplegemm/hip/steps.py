"""Collects a plan's launches: the GEMMs, and the passes before and after them."""

from collections.abc import Iterator

from ..configs.gfx import Gfx, has_vector_rows
from ..core.complex import Expansion, real_parts, sign
from ..core.dtypes import FP64
from ..core.operand import Operand
from ..core.problem import Problem, ceil_div
from ..core.workspace import Workspace, stored_batch
from . import instances, pieces
from .library import Launch


class Steps:
    def __init__(self, target: str, workspace: Workspace) -> None:
        self.elementwise = instances.elementwise(target)
        self.complex_passes = instances.complex_passes(target)
        self.workspace = workspace
        self.launches: list[Launch] = []

    def loadable(self, operand: Operand, problem: Problem) -> Operand:
        """A or B, or a K-major copy of it."""
        # The order of a sum follows the layout and the instance, so those must not follow strides.
        can_load = has_vector_rows if problem.batch_invariant else pieces.can_load
        if can_load(operand):
            return operand
        return self._copy(operand, problem.batch)._replace(scale=operand.scale)

    def multiply(self, problem: Problem, config: Gfx) -> None:
        if config.splits_through_workspace or _needs_finish(problem):
            self._multiply_through_workspace(problem, config)
        else:
            self._multiply_into_c(problem, config)

    def epilogue_alone(self, problem: Problem) -> None:
        if problem.c.dtype.is_complex:
            self.combine(problem, None)
        else:
            self._finish(problem, problem.c, slices=0)

    def expand(self, expansion: Expansion) -> None:
        source, blocks, batch, signs = expansion
        pairs, height = real_parts(source), blocks.shape[0] // source.shape[0]
        problem = Problem(batch, pairs, pairs, blocks._replace(shape=source.shape))
        self.launches.append(Launch("expand", self.complex_passes, problem, height, signs))

    def combine(self, problem: Problem, sums: Operand | None) -> None:
        """The complex epilogue. `sums` is the real product's C, or None if there is no product."""
        c, bias = real_parts(problem.c), problem.bias and real_parts(problem.bias)
        pairs = sums._replace(strides=(sums.strides[0], 2)) if sums else c
        signs = (
            int(sums is not None),
            sign(c) * problem.reads_c,
            sign(bias) if bias else 0,
            sign(c),
        )
        terms = Problem(problem.batch, pairs, pairs, c, problem.epilogue._replace(bias=bias))
        only_scales = sums is not None and sums.buffer == c.buffer and not problem.is_fused
        self.launches.append(Launch("combine", self.complex_passes, terms, 0, signs, only_scales))

    def _copy(self, operand: Operand, batch: tuple[int, ...]) -> Operand:
        batch = stored_batch(operand, batch)
        copy = self.workspace.matrix(operand.dtype, operand.shape, batch)
        problem = Problem(batch, operand, operand, copy)
        self.launches.append(Launch("copy", self.elementwise, problem))
        return copy

    def _aligned_row(self, repeated: Operand, batch: tuple[int, ...]) -> Operand:
        """For a matrix whose rows are all one vector, which CK must load 16 bytes at a time."""
        row = repeated._replace(shape=(1, repeated.shape[1]))
        if row.is_aligned_by_rows:
            return repeated
        return self._copy(row, batch)._replace(shape=repeated.shape, strides=(0, 1))

    def _aligned_column(self, repeated: Operand, batch: tuple[int, ...]) -> Operand:
        return self._aligned_row(repeated.transposed, batch).transposed

    def _with_aligned_scale(self, operand: Operand, batch: tuple[int, ...]) -> Operand:
        if operand.scale is None or instances.scale_kind(operand.scale) == "tensor":
            return operand
        return operand._replace(scale=self._aligned_column(operand.scale, batch))

    def _finish(self, problem: Problem, partials: Operand, slices: int) -> None:
        problem = problem._replace(a=partials._replace(scale=problem.a.scale))
        self.launches.append(Launch("finish", self.elementwise, problem, slices))

    def _multiply_into_c(self, problem: Problem, config: Gfx) -> None:
        a, b = (self._with_aligned_scale(each, problem.batch) for each in (problem.a, problem.b))
        if bias := problem.bias:
            aligned = self._aligned_column if bias.strides[0] else self._aligned_row
            bias = aligned(bias, problem.batch)
        problem = problem._replace(a=a, b=b, epilogue=problem.epilogue._replace(bias=bias))
        build = instances.gemm(problem, config)
        for piece in pieces.cut_output(problem, pieces.direct_limits(problem)):
            self.launches.append(Launch("gemm", build, piece))

    def _multiply_through_workspace(self, problem: Problem, config: Gfx) -> None:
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
            self._finish(part, sums, slices)


def _needs_finish(problem: Problem) -> bool:
    """Whether the epilogue is left to a second kernel, even if K is not split."""
    # erf and exp in fp64 are too long to repeat for each of a thread's sums.
    is_long = problem.c.dtype == FP64 and problem.activation not in (None, "relu")
    # The scale of a single row looks like a tensor's, so it would need a library of its own.
    has_scaled_vector = problem.is_scaled and min(problem.m, problem.n) == 1
    # A batch-invariant call must round in one way, whether or not CK could store its C.
    return (
        is_long or has_scaled_vector or problem.batch_invariant or not pieces.can_store(problem.c)
    )


def _products(part: Problem, sums: Operand, length: int) -> Iterator[Problem]:
    product = part.plain_product(part.a, part.b, sums._replace(shape=part.c.shape))
    return iter([product]) if part.batch else pieces.cut_k(product, length)
