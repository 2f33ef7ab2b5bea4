"""The passes around the real products that `core.complex` makes of a complex one."""

from ...configs import Config
from ...core.complex import Expansion, in_parts, real_parts, real_product, sign
from ...core.epilogue import Scalar
from ...core.operand import Operand
from ...core.problem import Problem
from ...core.workspace import Workspace
from ...kernels import interface, records
from ...kernels.records import ComplexTerm, Imaginary, View, Wide
from ...selection.ozaki import workspace_limit
from ..launch import Context, Launch, Rest
from . import fp16x3, ozaki
from .repack import tiled


def applies(problem: Problem, config: Config | None) -> bool:
    return problem.a.dtype.is_complex


def product(problem: Problem) -> Problem:
    return real_product(problem, Workspace(), problem.b.is_row_major)[0]


def lower(problem: Problem, context: Context, rest: Rest) -> list[Launch]:
    real = product(problem)
    multiplied = fp16x3.product(real) if fp16x3.applies(real, None) else real
    b_row_major = context.config.required_layout(multiplied)[1] == "k"

    def multiply(part: Problem, workspace: Workspace) -> list[Launch]:
        real, expansions = real_product(part, workspace, b_row_major)
        steps = [_expand(each, context) for each in expansions]
        steps += rest(real, context._replace(workspace=workspace))
        return [*steps, combine(part, real.c, context)]

    parts = in_parts(problem, multiply, workspace_limit(real) if ozaki.applies(real, None) else 0)
    context.workspace.reserve(max(size for _, size in parts))
    return [step for steps, _ in parts for step in steps]


def _expand(expansion: Expansion, context: Context) -> Launch:
    source, blocks, batch, signs = expansion
    if not blocks.is_row_major:
        source, blocks = source.transposed, blocks.transposed
        signs = signs._replace(upper=signs.lower, lower=signs.upper)
    height, pitch = blocks.shape[0] // source.shape[0], blocks.strides[0]
    corners = blocks._replace(strides=(height * pitch, 2))
    copy = tiled(real_parts(source), corners, batch, 1, interface.COPY_ROWS_PER_THREAD)
    name = source.buffer
    return Launch(
        f"expand {name} into real 2x2 blocks" if height == 2 else f"copy {name} as real pairs",
        interface.ExpandSpec(blocks.dtype, context.config.turing),
        context.device.target,
        records.ExpandArguments(copy, Wide(pitch * (height - 1)), signs, copy.blocks),
    )


def combine(problem: Problem, sums: Operand | None, context: Context) -> Launch:
    """The complex epilogue. `sums` is the real product's C, or None if there is no product."""
    c = real_parts(problem.c)
    pairs = sums and sums._replace(shape=c.shape, strides=(sums.strides[0], 2))
    copy = tiled(c, c, problem.batch, 1, interface.COPY_ROWS_PER_THREAD)
    copy = copy._replace(is_aligned=c.alignment >= problem.c.dtype.size)
    only_scales = sums is not None and sums.buffer == c.buffer and not problem.is_fused
    return Launch(
        "multiply C by alpha, unless that is 1" if only_scales else "the complex epilogue",
        interface.CombineSpec(c.dtype, context.config.turing),
        context.device.target,
        records.CombineArguments(copy, terms_of(problem, pairs), sign(c), copy.blocks),
        only_scales,
    )


def terms_of(problem: Problem, product: Operand | None) -> tuple[ComplexTerm, ...]:
    """The product, given as real pairs, and then the old C and the bias."""
    c, own = real_parts(problem.c), problem.epilogue
    operands = (product, c if problem.reads_c else None, own.bias and real_parts(own.bias))
    return tuple(
        ComplexTerm(View.of(each or c), sign(each) if each else 0, factor, Imaginary(factor))
        for each, factor in zip(operands, (own.alpha, own.beta, Scalar.ONE), strict=True)
    )
