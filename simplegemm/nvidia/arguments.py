"""Fills in each kernel's launch from a problem."""

from ..configs import Config
from ..core.device import Device
from ..core.dtypes import BIASES
from ..core.problem import ACTIVATIONS, Buffer, Matrix, Problem, ceil_div
from ..core.rewrite import Workspace
from ..kernels import interface
from ..kernels.interface import EVICT_FIRST, EVICT_NORMAL, Shape, Strides, Wide
from ..selection.streaming import evicted_first, launch_schedules
from ..selection.tiling import make_schedule, stream_k_bytes
from .launch import Launch, Place


def gemm_launches(
    problem: Problem, aligned_c: Matrix, config: Config, device: Device, workspace: Workspace
) -> list[Launch]:
    a, b, c = problem.a, problem.b, problem.c
    schedule = make_schedule(problem, config, device)
    scratch = workspace.reserve(stream_k_bytes(config, schedule))
    shape = shape_of(c, problem.batch)
    if config.splits_through_workspace:
        shape = shape._replace(batch1=schedule.splits.value)
    terms = _terms(problem) if config.stores_with_tma else None
    spec = interface.GemmSpec(
        config.compiled, a.dtype, b.dtype, c.dtype, problem.layout, terms, problem.precision
    )
    places = (*map(place_of, (a, b, aligned_c)), Place(Buffer.WORKSPACE, scratch))
    evicted = evicted_first(problem, config, schedule, device)
    arguments = interface.GemmArguments(
        shape,
        problem.k,
        strides_of(a),
        strides_of(b),
        strides_of(aligned_c),
        schedule,
        _epilogue(problem),
        *(EVICT_FIRST if each else EVICT_NORMAL for each in evicted),
    )
    return [
        Launch(
            _description(problem, config, part),
            spec,
            device.target,
            (*places, *_outputs(problem)),
            arguments._replace(schedule=part),
        )
        for part in launch_schedules(problem, config, schedule, device)
    ]


def _description(problem: Problem, config: Config, schedule: interface.Schedule) -> str:
    blocks = schedule.workers.value * config.blocks_per_worker
    return (
        f"{config.kernel_class.rpartition('.')[2]} on {blocks} blocks"
        + f", from tile {schedule.first_tile} on" * (schedule.first_tile > 0)
        + ", storing to an unaligned C" * (not problem.c.has_whole_vectors)
    )


def finish_launch(
    problem: Problem, partials: Matrix, splits: int, config: Config, device: Device
) -> Launch:
    runs = problem.batch_count * problem.m * ceil_div(problem.n, interface.FINISH_COLUMNS)
    blocks = min(ceil_div(runs, interface.FINISH_THREADS), interface.FINISH_MAX_BLOCKS)
    shape = shape_of(problem.c, problem.batch)
    arguments = interface.FinishArguments(
        shape, strides_of(partials), splits, _epilogue(problem), Wide(runs), blocks
    )
    return Launch(
        f"add {splits} partial sums in order" if splits else "the epilogue alone",
        interface.FinishSpec(problem.a.dtype.sum_type, problem.c.dtype, config.turing),
        device.target,
        (place_of(partials), *_outputs(problem)),
        arguments,
    )


def _terms(problem: Problem) -> interface.Terms:
    bias = ("row" if problem.bias.strides[0] else "column") if problem.bias else None
    unaligned = not problem.c.has_whole_vectors
    scale_b = "column" if problem.scale_b and problem.scale_b.strides[0] else "all"
    scales = scale_b if problem.is_scaled else None
    return interface.Terms(problem.reads_c, bias, problem.activation, scales, unaligned)


def _epilogue(problem: Problem) -> interface.EpilogueArguments:
    bias = problem.bias
    row_stride, column_stride = bias.strides if bias else (0, 0)
    return interface.EpilogueArguments(
        c=strides_of(problem.c),
        c_is_aligned=int(problem.c.is_aligned_by_rows),
        is_plain=int(problem.c.is_aligned_by_rows and not (problem.is_fused or problem.is_scaled)),
        reads_c=int(problem.reads_c),
        bias_type=1 + BIASES.index(bias.dtype) if bias else 0,
        bias_row_stride=Wide(row_stride),
        bias_column_stride=Wide(column_stride),
        activation=1 + ACTIVATIONS.index(problem.activation) if problem.activation else 0,
        scale_a=_scale(problem.scale_a),
        scale_b=_scale(problem.scale_b),
    )


def _scale(scale: Matrix | None) -> interface.Scale:
    row, _, *batch = strides_of(scale) if scale else [Wide(0)] * 4
    return interface.Scale(int(scale is not None), row, *batch)


def _outputs(problem: Problem) -> list[Place]:
    """The epilogue's addresses. C stands in for those that it will not read."""
    matrices = (problem.c, problem.bias, problem.scale_a, problem.scale_b)
    return [place_of(matrix or problem.c) for matrix in matrices]


def place_of(matrix: Matrix) -> Place:
    return Place(matrix.buffer, matrix.offset)


def shape_of(matrix: Matrix, batch: tuple[int, ...]) -> Shape:
    return Shape(*(*matrix.shape, *batch, 1, 1)[:4])


def strides_of(matrix: Matrix) -> Strides:
    return Strides(*map(Wide, (*matrix.strides, *matrix.batch_strides, 0, 0)[:4]))
