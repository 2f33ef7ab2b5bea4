"""The launch of the kernel that widens a quantized weight in registers."""

from dataclasses import replace

from ..configs import WeightOnly
from ..core.groups import as_kernel_sees, typical
from ..core.operand import Operand
from ..core.packing import K_STEP, STRIP_ROWS, Packing
from ..core.problem import Problem, ceil_div, round_up
from ..core.rewrite import with_both_weights
from ..core.roles import WORKSPACE
from ..kernels.records import EVICT_FIRST, EVICT_NORMAL, Strides, View, Wide, address
from ..kernels.weight_only.interface import Weight, WeightOnlyArguments, WeightOnlySpec
from ..selection.grouping import make_grouped_schedule
from ..selection.tiling import make_schedule, scheduler_bytes
from .arguments import epilogue_arguments, group_ends
from .launch import Context, Launch


def launch(problem: Problem, context: Context) -> Launch:
    config, device, workspace = context
    assert isinstance(config, WeightOnly) and problem.b.packing
    packing, axis = compiled(problem.b.packing), problem.groups and problem.groups.axis
    ends = group_ends(problem)
    resident = device.sms * config.blocks_per_sm(packing, len(problem.factors) - 1, device)
    if problem.groups:
        schedule, rows = make_grouped_schedule(problem, config, device), typical(problem).m
        problem = as_kernel_sees(problem)
    else:
        schedule = make_schedule(with_both_weights(problem), config, replace(device, sms=resident))
        rows = problem.m * problem.batch_count // count_experts(problem)
    epilogue = epilogue_arguments(problem)
    if config.splits_through_workspace:
        epilogue = epilogue._replace(shape=epilogue.shape._replace(batch1=schedule.splits.value))
    is_direct = config.stores_registers(problem)
    blocks = schedule.items
    if schedule.shared_steps:
        blocks = min(blocks, resident)
    elif is_direct and config.tma and not axis:  # as few as need no extra wave
        blocks = ceil_div(blocks, ceil_div(blocks, resident))
    scratch = workspace.reserve(scheduler_bytes(config.partition, schedule))
    arguments = WeightOnlyArguments(
        k=problem.k,
        a=View.of(problem.a),
        weights=tuple(map(stored, problem.factors[1:])),
        experts=count_experts(problem),
        expert_steps=(*(int(step != 0) for step in problem.b.batch_strides), 0, 0)[:2],
        schedule=schedule,
        cluster_splits=schedule.splits.value if config.in_cluster else 1,
        stores_registers=is_direct,
        workspace=address(WORKSPACE, scratch),
        epilogue=epilogue,
        policy=EVICT_FIRST if rows <= config.blk[0] else EVICT_NORMAL,  # if they are read once
        ends=ends,
        blocks=blocks,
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
