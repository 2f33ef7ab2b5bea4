"""The launch of the kernel that widens a quantized weight in registers."""

from ..configs import WeightOnly
from ..core.groups import as_kernel_sees, typical
from ..core.operand import Operand
from ..core.packing import K_STEP, STRIP_ROWS, Packing
from ..core.problem import Problem, round_up
from ..core.rewrite import with_both_weights
from ..kernels.records import Strides, View, Wide, address
from ..kernels.weight_only.interface import Weight, WeightOnlyArguments, WeightOnlySpec
from ..selection.grouping import make_grouped_schedule
from ..selection.tiling import make_schedule
from .arguments import EVICT_FIRST, EVICT_NORMAL, epilogue_arguments, group_ends
from .launch import Context, Launch


def launch(problem: Problem, context: Context) -> Launch:
    config, device, _ = context
    assert isinstance(config, WeightOnly) and problem.b.packing
    packing, axis = compiled(problem.b.packing), problem.groups and problem.groups.axis
    ends = group_ends(problem)
    if problem.groups:
        schedule, rows = make_grouped_schedule(problem, config, device), typical(problem).m
        problem = as_kernel_sees(problem)
    else:
        schedule = make_schedule(with_both_weights(problem), config, device)
        rows = problem.m * problem.batch_count // count_experts(problem)
    epilogue = epilogue_arguments(problem)
    if config.splits_through_workspace:
        epilogue = epilogue._replace(shape=epilogue.shape._replace(batch1=schedule.splits.value))
    arguments = WeightOnlyArguments(
        k=problem.k,
        a=View.of(problem.a),
        weights=tuple(map(stored, problem.factors[1:])),
        experts=count_experts(problem),
        expert_steps=(*(int(step != 0) for step in problem.b.batch_strides), 0, 0)[:2],
        schedule=schedule,
        cluster_splits=schedule.splits.value if config.in_cluster else 1,
        epilogue=epilogue,
        policy=EVICT_FIRST if rows <= config.blk[0] else EVICT_NORMAL,  # if they are read once
        ends=ends,
        blocks=schedule.items,
    )
    types = (problem.a.dtype, problem.c.dtype)
    spec = WeightOnlySpec(config.compiled, packing, *types, problem.fusion, axis)
    return Launch(f"WeightOnlyKernel on {arguments.blocks} blocks", spec, device.target, arguments)


def count_experts(problem: Problem) -> int:
    """A weight has one batch dimension at most."""
    sizes = zip(problem.batch, problem.b.batch_strides, strict=True)
    return next((size for size, step in sizes if step), 1)


def compiled(packing: Packing) -> Packing:
    """A kernel reads a scale for a whole row as one for each step, with a stride of 0."""
    return packing._replace(group_size=packing.group_size or K_STEP, is_permuted=False)


def stored(weight: Operand, first_row: int = 0) -> Weight:
    """Where the arrays of this weight lie, from a row on that starts a strip."""
    packing, (n, k) = weight.packing, weight.shape
    assert packing
    rows, words = round_up(n, STRIP_ROWS), round_up(k, K_STEP) * packing.bits // 64  # of a row
    groups = round_up(k, K_STEP) // packing.group_size if packing.group_size else 1

    def view(buffer: str, offset: int, *strides: int) -> View:
        return View(address(buffer, offset), Strides(*map(Wide, (*strides, 0))))

    def of_groups(part: str, size: int) -> View:
        between = rows if packing.group_size else 0
        return view(f"{part} of {weight.buffer}", first_row * size, 1, between, groups * rows)

    codes = view(weight.buffer, 8 * first_row * words, STRIP_ROWS * words, 1, rows * words)
    return Weight(codes, of_groups("scales", packing.scales.size), of_groups("zeros", 1))
