"""The direct kernel's launches. It reads any operand as it lies, so no other lowering follows."""

from ...configs import Config
from ...configs.direct import Direct, has_vectors, oriented
from ...core.complex import real_parts, sign
from ...core.device import Device
from ...core.operand import Operand
from ...core.problem import Problem, ceil_div
from ...kernels import direct_interface as interface
from ...kernels.direct.arrangement import Arrangement, arrange
from ...kernels.direct.staging import Tiling, is_plain, staging_of, tile_up
from ...kernels.direct_interface import DirectSpec
from ...kernels.records import EVICT_FIRST, EVICT_NORMAL, Divisor, Shape, View
from ...selection import streaming_direct
from .. import arguments
from ..launch import Context, Launch, Rest
from .complex import terms_of

SUMS_PER_LANE = 8


def applies(problem: Problem, config: Config) -> bool:
    return isinstance(config, Direct)


def lower(problem: Problem, context: Context, rest: Rest) -> list[Launch]:
    config, device = context.config, context.device
    assert isinstance(config, Direct)
    multiply = _staged if config.is_staged else _unstaged
    problem, splits = oriented(problem, config.is_staged), config.split_k or 1
    if splits == 1:
        return [multiply(problem, config, device)]
    dtype, batch = problem.a.dtype, (problem.batch_count, splits)
    dtype = dtype if dtype.is_complex else dtype.sum_type
    partials = context.workspace.matrix(dtype, problem.c.shape, batch)
    product = multiply(problem.plain_product(problem.a, problem.b, partials), config, device)
    return [product, _sum(problem, partials, config, device)]


def _unstaged(problem: Problem, config: Direct, device: Device) -> Launch:
    laid, splits = arrange(problem, config), config.split_k or 1
    blocks = laid.blocks * splits
    loads = "single elements" if laid.spec.layout == interface.ANY_STRIDES else "vectors"
    ahead = streaming_direct.read_ahead(problem, laid.groups, laid.blocks, splits, device)
    product = _of_patches(problem, laid, splits, device)._replace(ahead=ahead)
    record = _record(problem, product, blocks, laid.has_runs)
    return Launch(
        f"DirectKernel on {blocks} blocks, loading {loads}", laid.spec, device.target, record
    )


def _staged(problem: Problem, config: Direct, device: Device) -> Launch:
    tiling, splits = tile_up(problem, config), config.split_k or 1
    product = _product(problem, tiling, splits, device)
    has_runs = all(has_vectors(each, (1, 1)) for each in problem.results)
    product = product._replace(
        batch0=Divisor.of(ceil_div(product.shape.batch0, tiling.matrices)),
        is_plain=is_plain(problem),
        staging=(staging_of(problem, tiling, splits),),
    )
    blocks, tile = tiling.blocks * splits, (tiling.matrices, *tiling.shape, tiling.depth)
    description = f"DirectKernel on {blocks} blocks, staging {'x'.join(map(str, tile))}"
    return Launch(
        description, tiling.spec, device.target, _record(problem, product, blocks, has_runs)
    )


def _sum(problem: Problem, partials: Operand, config: Direct, device: Device) -> Launch:
    splits, dtype = config.split_k or 1, partials.dtype
    lanes = 2 ** (ceil_div(splits, SUMS_PER_LANE) - 1).bit_length()
    config = Direct(tile=(1, 1, SUMS_PER_LANE), k_lanes=lanes, sm75=config.sm75)
    spec = DirectSpec(
        config.compiled, dtype, dtype, problem.c.dtype, interface.PARTIAL_SUMS, problem.fusion
    )
    # The first launch has applied the operands' conjugations.
    problem = problem._replace(b=problem.b._replace(conjugated=False))
    laid = arrange(problem, config, spec)._replace(lanes_are_neighbours=False)
    product = _of_patches(problem, laid, 1, device)
    product = product._replace(k=splits, b=_view(partials), lets_next_start=True)
    record = _record(problem, product, laid.blocks, laid.has_runs)
    return Launch(f"add {splits} partial sums in order", spec, device.target, record)


def _record(problem: Problem, product: interface.Product, blocks: int, has_runs: bool) -> tuple:
    if problem.a.dtype.is_complex:
        signs = sign(problem.a) * sign(problem.b)
        return interface.ComplexArguments(product, _complex_epilogue(problem), signs, blocks)
    epilogue = arguments.epilogue_arguments(problem)._replace(c_is_aligned=has_runs, is_plain=False)
    return interface.DirectArguments(product, epilogue, blocks)


def _product(
    problem: Problem, laid: Arrangement | Tiling, splits: int, device: Device
) -> interface.Product:
    shape = Shape.of(problem.c, problem.batch)
    down, across = map(interface.Axis, map(Divisor.of, laid.members), map(Divisor.of, laid.groups))
    streams = streaming_direct.evicted_first(problem, laid.groups, device)
    return interface.Product(
        shape=shape,
        k=problem.k,
        a=_view(problem.a),
        b=_view(problem.b),
        down=down,
        across=across,
        batch0=Divisor.of(shape.batch0),
        splits=Divisor.of(splits),
        policies=tuple(EVICT_FIRST if each else EVICT_NORMAL for each in streams),
        lets_next_start=splits > 1 or not streaming_direct.has_long_blocks(problem, laid.blocks),
        lanes=laid.lanes,
        is_plain=False,
    )


def _of_patches(
    problem: Problem, laid: Arrangement, splits: int, device: Device
) -> interface.Product:
    inner = laid.lanes_are_neighbours
    return _product(problem, laid, splits, device)._replace(
        is_plain=laid.is_plain,
        lane_shift=0 if inner else laid.patches.bit_length() - 1,
        patches=laid.patches,
        patch_shift=laid.lanes.bit_length() - 1 if inner else 0,
    )


def _view(operand: Operand) -> View:
    return View.of(real_parts(operand) if operand.dtype.is_complex else operand)


def _complex_epilogue(problem: Problem) -> interface.ComplexEpilogue:
    c = real_parts(problem.c)
    # a * conj(b) is conj(conj(a) * b), so the sums are conjugated if B is.
    terms = terms_of(problem, c._replace(conjugated=problem.b.conjugated))
    return interface.ComplexEpilogue(View.of(c), terms, sign(c))
