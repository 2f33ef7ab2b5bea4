"""A complex product as one real product, by the 1m method of Van Zee.

A and C are read as real matrices with twice the columns. Each element of B becomes a 2 x 2 block
whose signs hold the conjugations, so the real kernel does the same arithmetic as a complex one.
"""

import math
import struct
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...configs import Config
from ...core.device import Device
from ...core.plans import Launcher
from ...core.problem import MAX_SIZE, Buffer, Matrix, Problem
from ...core.rewrite import Workspace, stored_batch, swap
from ...kernels import interface
from ...kernels.interface import Wide
from ..arguments import place_of, strides_of
from ..launch import Launch, Place
from .repack import tiled

# The imaginary parts of alpha and beta travel as their bits, after the call's addresses.
IMAGINARY_PLACES = (Place(len(Buffer)), Place(len(Buffer) + 1))  # type: ignore[arg-type]


class Expansion(NamedTuple):
    """Each x + iy becomes [[x, upper * y], [lower * y, corner * x]], or only the first row."""

    source: Matrix
    blocks: Matrix
    batch: tuple[int, ...]
    signs: interface.BlockSigns

    def launch(self, config: Config, device: Device) -> Launch:
        source, blocks, signs = self.source, self.blocks, self.signs
        if not blocks.is_row_major:
            source, blocks = source.transposed, blocks.transposed
            signs = signs._replace(upper=signs.lower, lower=signs.upper)
        height, pitch = blocks.shape[0] // source.shape[0], blocks.strides[0]
        corners = replace(blocks, strides=(height * pitch, 2))
        copy = tiled(_real_parts(source), corners, self.batch, 1, interface.COPY_ROWS_PER_THREAD)
        name = source.buffer.name
        return Launch(
            f"expand {name} into real 2x2 blocks" if height == 2 else f"copy {name} as real pairs",
            interface.ExpandSpec(blocks.dtype, config.turing),
            device.target,
            (place_of(source), place_of(blocks)),
            interface.ExpandArguments(copy, Wide(pitch * (height - 1)), signs),
        )


def with_smaller_b(problem: Problem) -> Problem:
    """B is the operand that doubles. The swap costs a pass over C, so it must save much more."""
    return swap(problem) if 4 * problem.m <= problem.n and problem.m <= problem.k else problem


def real_product(
    problem: Problem, workspace: Workspace, b_row_major: bool
) -> tuple[Problem, list[Expansion]]:
    """The plain real product, and the passes that write its operands."""
    if max(problem.n, problem.k) > MAX_SIZE // 2:
        raise ValueError(f"{problem} is too large; complex sizes end at {MAX_SIZE // 2:,}")
    a, b, c, expansions = problem.a, problem.b, problem.c, []

    def expanded(source: Matrix, height: int, row_major: bool, *signs: int) -> Matrix:
        shape = (height * source.shape[0], 2 * source.shape[1])
        batch = stored_batch(source, problem.batch)
        blocks = workspace.matrix(source.dtype.real, shape, batch, row_major)
        expansions.append(Expansion(source, blocks, batch, interface.BlockSigns(*signs)))
        return blocks

    real_a = _as_real(a)
    if real_a is None or not real_a.is_aligned_by_rows:
        real_a = expanded(a, 1, True, 1, 0, 0)
    real_b = expanded(b, 2, b_row_major, -_sign(a) * _sign(b), _sign(b), _sign(a))
    real_c = None if problem.reads_c or c.conjugated else _as_real(c)
    real_c = real_c or workspace.matrix(c.dtype.real, (problem.m, 2 * problem.n), problem.batch)
    return Problem(problem.batch, real_a, real_b, real_c, precision=problem.precision), expansions


@dataclass(frozen=True)
class RealLaunch(Launch):
    """A launch before the last pass, which has no use for the call's complex alpha and beta."""

    def bind(self) -> Launcher:
        launch = super().bind()
        return lambda addresses, alpha, beta, stream: launch(addresses, 1.0, 0.0, stream)


@dataclass(frozen=True)
class LastPass(Launch):
    only_scales: bool = False  # so an alpha of 1 leaves it nothing to do
    accumulates: bool = False  # C holds the result for the earlier part of K

    def bind(self) -> Launcher:
        launch = super().bind()

        def combine(addresses: list[int], alpha: complex, beta: complex, stream: int) -> None:
            if not (self.only_scales and alpha == 1):
                beta = 1.0 if self.accumulates else beta
                bits = struct.unpack("qq", struct.pack("dd", alpha.imag, beta.imag))
                launch([*addresses, *bits], alpha.real, beta.real, stream)

        return combine


def last_pass(
    problem: Problem, product: Matrix | None, accumulates: bool, config: Config, device: Device
) -> Launch:
    c, bias = _real_parts(problem.c), problem.bias and _real_parts(problem.bias)
    pairs = replace(product, shape=c.shape, strides=(product.strides[0], 2)) if product else c
    copy = tiled(pairs, c, problem.batch, 1, interface.COPY_ROWS_PER_THREAD)
    signs = interface.TermSigns(
        int(product is not None), _sign(c) * problem.reads_c, _sign(bias) if bias else 0, _sign(c)
    )
    copy = copy._replace(is_aligned=int(c.alignment >= problem.c.dtype.size))
    only_scales = product is not None and product.buffer == c.buffer and bias is None
    return LastPass(
        "multiply C by alpha, unless that is 1" if only_scales else "the complex epilogue",
        interface.CombineSpec(c.dtype, config.turing),
        device.target,
        (*map(place_of, (pairs, c, bias or c)), *IMAGINARY_PLACES),
        interface.CombineArguments(copy, strides_of(bias or c), signs),
        only_scales=only_scales,
        accumulates=accumulates,
    )


def halves(problem: Problem) -> tuple[Problem, Problem, bool]:
    """Cut the longest dimension in two. The flag says that the second half adds to the first."""
    sizes = (problem.m, problem.n, problem.k, *problem.batch)
    size = max(sizes)
    axis = sizes.index(size)
    middle = size // 2 if size < 1024 else size // 512 * 256  # whole tiles, and as well aligned
    first, second = _part(problem, axis, 0, middle), _part(problem, axis, middle, size - middle)
    return first, replace(second, reads_c=True, bias=None) if axis == 2 else second, axis == 2


def _part(problem: Problem, axis: int, start: int, length: int) -> Problem:
    """`axis` counts M, N, K and then the batch dimensions."""
    batch_axes = range(3, 3 + len(problem.batch))

    def cut(matrix: Matrix, *own_axes: int) -> Matrix:
        strides = (*matrix.strides, *matrix.batch_strides)
        step = dict(zip((*own_axes, *batch_axes), strides, strict=False)).get(axis, 0)
        skipped = start * step * matrix.dtype.size
        sizes = zip(own_axes, matrix.shape, strict=True)
        rows, columns = (length if own == axis else size for own, size in sizes)
        alignment = math.gcd(matrix.alignment, skipped)
        return replace(
            matrix, shape=(rows, columns), offset=matrix.offset + skipped, alignment=alignment
        )

    pairs = zip(batch_axes, problem.batch, strict=True)
    return replace(
        problem,
        batch=tuple(length if own == axis else size for own, size in pairs),
        a=cut(problem.a, 0, 2),
        b=cut(problem.b, 1, 2),
        c=cut(problem.c, 0, 1),
        bias=problem.bias and cut(problem.bias, 0, 1),
    )


def _sign(matrix: Matrix) -> int:
    return -1 if matrix.conjugated else 1


def _real_parts(matrix: Matrix) -> Matrix:
    """Each imaginary part follows its real part."""
    return replace(
        matrix,
        dtype=matrix.dtype.real,
        strides=(2 * matrix.strides[0], 2 * matrix.strides[1]),
        batch_strides=tuple(2 * stride for stride in matrix.batch_strides),
    )


def _as_real(matrix: Matrix) -> Matrix | None:
    """The same memory with twice the columns, if the rows are contiguous."""
    (rows, columns), parts = matrix.shape, _real_parts(matrix)
    if matrix.strides[1] != 1 and columns != 1:
        return None
    strides = (parts.strides[0], 1)
    return replace(parts, shape=(rows, 2 * columns), strides=strides, conjugated=False)
