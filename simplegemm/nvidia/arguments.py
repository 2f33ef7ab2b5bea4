"""The launches that apply an epilogue: the product itself, and the pass that finishes sums."""

from ..core.dtypes import BIASES
from ..core.epilogue import ACTIVATIONS
from ..core.operand import Operand
from ..core.problem import Problem, ceil_div
from ..core.roles import VECTORS, WORKSPACE
from ..kernels import interface, records
from ..kernels.records import Shape, View, Wide
from ..selection.streaming import evicted_first, launch_schedules
from ..selection.tiling import make_schedule, stream_k_bytes
from .launch import Context, Launch

# L2 eviction policies, as the `createpolicy` instruction encodes them.
EVICT_NORMAL, EVICT_FIRST = Wide(0x1000000000000000), Wide(0x12F0000000000000)
FINISH_MAX_BLOCKS = 2**16


def gemm_launches(problem: Problem, aligned_c: Operand, context: Context) -> list[Launch]:
    (config, device, workspace), (a, b, c) = context, (problem.a, problem.b, problem.c)
    schedule = make_schedule(problem, config, device)
    epilogue = _epilogue(problem)
    if config.splits_through_workspace:
        epilogue = epilogue._replace(shape=epilogue.shape._replace(batch1=schedule.splits.value))
    terms = _terms(problem) if config.stores_with_tma else None
    spec = interface.GemmSpec(
        config.compiled, a.dtype, b.dtype, c.dtype, problem.layout, terms, problem.precision
    )
    evicted = evicted_first(problem, config, schedule, device)
    arguments = records.GemmArguments(
        problem.k,
        View.of(a),
        View.of(b),
        View.of(aligned_c),
        records.address(WORKSPACE, workspace.reserve(stream_k_bytes(config, schedule))),
        schedule,
        epilogue,
        *(EVICT_FIRST if each else EVICT_NORMAL for each in evicted),
        0,
    )
    launches = []
    for part in launch_schedules(problem, config, schedule, device):
        blocks = part.workers.value * config.blocks_per_worker
        description = (
            f"{config.kernel_class.rpartition('.')[2]} on {blocks} blocks"
            + f", from tile {part.first_tile} on" * (part.first_tile > 0)
            + ", storing to an unaligned C" * (not problem.c.has_whole_vectors)
        )
        own = arguments._replace(schedule=part, blocks=blocks)
        launches.append(Launch(description, spec, device.target, own))
    return launches


def finish_launch(problem: Problem, partials: Operand, splits: int, context: Context) -> Launch:
    runs = problem.batch_count * problem.m * ceil_div(problem.n, interface.FINISH_COLUMNS)
    blocks = min(ceil_div(runs, interface.FINISH_THREADS), FINISH_MAX_BLOCKS)
    return Launch(
        f"add {splits} partial sums in order" if splits else "the epilogue alone",
        interface.FinishSpec(problem.a.dtype.sum_type, problem.c.dtype, context.config.turing),
        context.device.target,
        records.FinishArguments(View.of(partials), splits, _epilogue(problem), Wide(runs), blocks),
    )


def untouched(beside: Operand) -> Operand:
    """A valid address for a matrix that the kernel is told not to touch."""
    return beside._replace(strides=(0, 1), batch_strides=())


def _terms(problem: Problem) -> interface.Terms:
    inputs = problem.epilogue.inputs.items()
    vectors = [(name, "row" if each.strides[0] else "column") for name, each in inputs]
    if problem.is_scaled:  # one kernel serves either scale alone, and both
        varies = problem.b.scale and problem.b.scale.strides[0]
        vectors += [("scale_a", "row"), ("scale_b", "column" if varies else "row")]
    unaligned_c = not problem.c.has_whole_vectors
    return interface.Terms(problem.reads_c, problem.activation, tuple(vectors), unaligned_c)


def _epilogue(problem: Problem) -> records.EpilogueArguments:
    c, absent = problem.c, records.Vector(View.of(problem.c), 0)
    given = {
        name: records.Vector(View.of(each), 1 + BIASES.index(each.dtype))
        for name, each in problem.vectors.items()
    }
    return records.EpilogueArguments(
        shape=Shape.of(c, problem.batch),
        c=View.of(c),
        alpha=problem.epilogue.alpha,
        beta=problem.epilogue.beta,
        c_is_aligned=c.is_aligned_by_rows,
        is_plain=c.is_aligned_by_rows and not (problem.is_fused or problem.is_scaled),
        reads_c=problem.reads_c,
        activation=1 + ACTIVATIONS.index(problem.activation) if problem.activation else 0,
        vectors=tuple(given.get(name, absent) for name in VECTORS),
    )
