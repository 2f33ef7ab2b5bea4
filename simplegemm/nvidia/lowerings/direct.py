"""The direct kernel's launches. It reads any operand as it lies, so no other lowering follows."""

from ...configs import Config
from ...configs.direct import Direct, oriented
from ...core.complex import real_parts, sign
from ...core.epilogue import Scalar
from ...core.operand import Operand
from ...core.problem import Problem, round_up
from ...kernels import direct_interface as interface
from ...kernels.direct.arrangement import Arrangement, arrange
from ...kernels.interface import FINISH_COLUMNS
from ...kernels.records import ComplexTerm, Divisor, Imaginary, Shape, View
from .. import arguments
from ..launch import Context, Launch, Rest
from .complex import combine


def applies(problem: Problem, config: Config) -> bool:
    return isinstance(config, Direct)


def lower(problem: Problem, context: Context, rest: Rest) -> list[Launch]:
    problem, splits = oriented(problem), context.config.split_k or 1
    if splits == 1:
        return [_launch(problem, context)]
    dtype, batch = problem.a.dtype, (problem.batch_count, splits)
    padded = (problem.m, round_up(problem.n, FINISH_COLUMNS))  # the second pass reads whole runs
    partials = context.workspace.matrix(
        dtype if dtype.is_complex else dtype.sum_type, padded, batch
    )
    partials = partials._replace(shape=problem.c.shape)
    product = _launch(problem.plain_product(problem.a, problem.b, partials), context)
    if not dtype.is_complex:
        return [product, arguments.finish_launch(problem, partials, splits, context)]
    pairs = real_parts(partials)
    pairs = pairs._replace(shape=(problem.m, 2 * problem.n), strides=(pairs.strides[0], 1))
    sums = context.workspace.matrix(pairs.dtype, pairs.shape, problem.batch)
    return [
        product,
        arguments.finish_launch(problem.plain_product(pairs, pairs, sums), pairs, splits, context),
        combine(problem, sums, context),
    ]


def _launch(problem: Problem, context: Context) -> Launch:
    assert isinstance(context.config, Direct)
    laid, splits = arrange(problem, context.config), context.config.split_k or 1
    spec, blocks = laid.spec, laid.blocks * splits
    product = _product(problem, laid, splits)
    record: tuple
    if problem.a.dtype.is_complex:
        signs = sign(problem.a) * sign(problem.b)
        record = interface.ComplexArguments(product, _complex_epilogue(problem), signs, blocks)
    else:
        epilogue = arguments.epilogue_arguments(problem)._replace(
            c_is_aligned=laid.has_runs, is_plain=False
        )
        record = interface.DirectArguments(product, epilogue, blocks)
    loads = "single elements" if spec.layout == interface.ANY_STRIDES else "vectors"
    description = f"DirectKernel on {blocks} blocks, loading {loads}"
    return Launch(description, spec, context.device.target, record)


def _product(problem: Problem, laid: Arrangement, splits: int) -> interface.Product:
    shape, inner = Shape.of(problem.c, problem.batch), laid.lanes_are_neighbours
    down, across = (
        interface.Axis(Divisor.of(members), Divisor.of(groups))
        for members, groups in zip(laid.members, laid.groups, strict=True)
    )
    return interface.Product(
        shape=shape,
        k=problem.k,
        a=_view(problem.a),
        b=_view(problem.b),
        down=down,
        across=across,
        batch0=Divisor.of(shape.batch0),
        splits=Divisor.of(splits),
        lanes=laid.lanes,
        lane_shift=0 if inner else laid.patches.bit_length() - 1,
        patches=laid.patches,
        patch_shift=laid.lanes.bit_length() - 1 if inner else 0,
        is_plain=laid.is_plain,
    )


def _view(operand: Operand) -> View:
    return View.of(real_parts(operand) if operand.dtype.is_complex else operand)


def _complex_epilogue(problem: Problem) -> interface.ComplexEpilogue:
    c, epilogue = problem.c, problem.epilogue

    def term(operand: Operand | None, factor: Scalar) -> ComplexTerm:
        signed = sign(operand) if operand else 0
        return ComplexTerm(_view(operand or c), signed, factor, Imaginary(factor))

    # a * conj(b) is conj(conj(a) * b), so the sums are conjugated if B is.
    terms = (
        term(c._replace(conjugated=problem.b.conjugated), epilogue.alpha),
        term(c if problem.reads_c else None, epilogue.beta),
        term(epilogue.bias, Scalar.ONE),
    )
    return interface.ComplexEpilogue(_view(c), terms, sign(c))
