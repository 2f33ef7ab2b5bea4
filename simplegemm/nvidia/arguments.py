"""The launches that apply an epilogue: the product itself, and the pass that finishes sums."""

from ..core.block_scales import BLOCK
from ..core.dtypes import BIASES
from ..core.epilogue import ACTIVATIONS
from ..core.groups import as_kernel_sees, right_aligned
from ..core.operand import Operand
from ..core.problem import Problem, ceil_div
from ..core.rewrite import swap, with_both_weights
from ..core.roles import BUFFERS, VECTORS, WORKSPACE
from ..kernels import interface, records
from ..kernels.records import EVICT_FIRST, EVICT_NORMAL, Shape, View, Wide
from ..selection.grouping import make_grouped_schedule
from ..selection.prefetching import prefetches
from ..selection.streaming import evicted_first
from ..selection.tiling import make_cluster, make_schedule, scheduler_bytes
from .launch import Context, Launch

FINISH_MAX_BLOCKS = 2**16


def gemm_launch(problem: Problem, aligned_c: Operand, context: Context) -> Launch:
    config, device, workspace = context
    partition, is_aligned = config.partition, all(x.has_whole_vectors for x in problem.results)
    if partition.transposes:
        problem, aligned_c = swap(problem), aligned_c.transposed
    layout = problem.layout
    ends = group_ends(problem)
    if groups := problem.groups:
        schedule, policies = make_grouped_schedule(problem, config, device), (False,) * 3
        problem, aligned_c = as_kernel_sees(problem), right_aligned(aligned_c, "mn", problem)
    else:
        schedule = make_schedule(whole := with_both_weights(problem), config, device)
        policies = evicted_first(whole, partition, schedule, device)
    a, b, c, epilogue = problem.a, problem.b, problem.c, epilogue_arguments(problem)
    if config.splits_through_workspace:
        epilogue = epilogue._replace(shape=epilogue.shape._replace(batch1=schedule.splits.value))
    terms = problem.terms._replace(unaligned_c=not is_aligned) if partition.is_persistent else None
    a_policy, b_policy, c_policy = (EVICT_FIRST if each else EVICT_NORMAL for each in policies)
    spec = interface.GemmSpec(
        config.compiled,
        a.dtype,
        b.dtype,
        c.dtype,
        layout,
        terms,
        problem.precision,
        problem.fusion,
        groups and groups.axis,
        tuple(bool(each.block_scale) for each in problem.factors),
    )
    arguments = records.GemmArguments(
        k=problem.k,
        a=View.of(a),
        b=View.of(b),
        aligned_c=View.of(aligned_c),
        workspace=records.address(
            WORKSPACE, workspace.reserve(scheduler_bytes(partition, schedule))
        ),
        schedule=schedule,
        cluster=make_cluster(problem, config, schedule),
        epilogue=epilogue._replace(vectors=epilogue.vectors[: spec.lengths["vectors"]]),
        a_policy=a_policy,
        b_policy=b_policy,
        c_policy=c_policy,
        blocks=schedule.workers * partition.sharers,
        gate=(View.of(problem.gate),) if problem.gate else (),
        ends=ends,
        block_scales=tuple(
            records.BlockScales(View.of(scale), each.shape[0], (problem.k - 1) // BLOCK)
            for each in problem.factors
            if (scale := each.block_scale)
        ),
        prefetches=prefetches(problem, partition, schedule) if spec.prefetches else (),
    )
    description = f"{config.kernel_class.rpartition('.')[2]} on {arguments.blocks} blocks"
    remark = "" if is_aligned else ", storing to an unaligned C"
    return Launch(description + remark, spec, device.target, arguments)


def finish_launch(problem: Problem, partials: Operand, splits: int, context: Context) -> Launch:
    runs = problem.batch_count * problem.m * ceil_div(problem.n, interface.FINISH_COLUMNS)
    blocks = min(ceil_div(runs, interface.FINISH_THREADS), FINISH_MAX_BLOCKS)
    return Launch(
        f"add {splits} partial sums in order" if splits else "the epilogue alone",
        interface.FinishSpec(
            problem.a.dtype.sum_type, problem.c.dtype, context.config.turing, problem.fusion
        ),
        context.device.target,
        records.FinishArguments(
            View.of(partials), splits, epilogue_arguments(problem), Wide(runs), blocks
        ),
    )


def group_ends(problem: Problem) -> tuple[records.GroupEnds, ...]:
    """None, or one."""
    if not (groups := problem.groups):
        return ()
    start, size = records.address("groups", 0), getattr(problem, groups.axis)
    return (records.GroupEnds(start, Wide(groups.stride), problem.batch[0], size),)


def untouched(beside: Operand) -> Operand:
    """A valid address for a matrix that the kernel is told not to touch."""
    return beside._replace(strides=(0, 1), batch_strides=())


def epilogue_arguments(problem: Problem) -> records.EpilogueArguments:
    c, own = problem.c, problem.epilogue
    numbers = range(len(BUFFERS), len(BUFFERS) + own.program.number_count) if own.program else ()
    return records.EpilogueArguments(
        shape=Shape.of(c, problem.batch),
        c=View.of(c),
        alpha=own.alpha,
        beta=own.beta,
        c_is_aligned=all(each.is_aligned_by_rows for each in problem.results),
        is_plain=c.is_aligned_by_rows and not (problem.is_fused or problem.is_scaled),
        reads_c=problem.reads_c,
        activation=1 + ACTIVATIONS.index(problem.activation) if problem.activation else 0,
        vectors=_vectors(problem),
        gate_vectors=_vectors(problem.gate_product) if problem.gate else (),
        arrays=tuple(map(View.of, own.arrays)),
        numbers=tuple(map(records.Number, numbers)),
        outputs=tuple(map(View.of, own.outputs)),
    )


def _vectors(problem: Problem) -> tuple[records.Vector, ...]:
    absent = records.Vector(View.of(problem.c), 0)
    given = {
        name: records.Vector(View.of(each), 1 + BIASES.index(each.dtype))
        for name, each in problem.vectors.items()
    }
    return tuple(given.get(name, absent) for name in VECTORS)
