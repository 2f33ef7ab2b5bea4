"""The launch of the kernel that widens a quantized weight in registers."""

from ..configs import WeightOnly
from ..core.operand import Operand
from ..core.packing import K_STEP, STRIP_ROWS, Packing
from ..core.problem import Problem, round_up
from ..kernels.records import Strides, View, Wide, address
from ..kernels.weight_only.interface import Weight, WeightOnlyArguments, WeightOnlySpec
from ..selection.tiling import make_schedule
from .arguments import EVICT_FIRST, EVICT_NORMAL, _epilogue
from .launch import Context, Launch


def launch(problem: Problem, context: Context) -> Launch:
    config, device, _ = context
    b, packing = problem.b, problem.b.packing
    assert isinstance(config, WeightOnly) and packing
    schedule, epilogue = make_schedule(problem, config, device), _epilogue(problem)
    if config.splits_through_workspace:
        epilogue = epilogue._replace(shape=epilogue.shape._replace(batch1=schedule.splits.value))
    expert_steps = (*(int(step != 0) for step in b.batch_strides), 0, 0)[:2]
    is_read_once = schedule.tiles_m == 1 and all(b.batch_strides)
    arguments = WeightOnlyArguments(
        k=problem.k,
        a=View.of(problem.a),
        weights=(stored(b),),
        experts=count_experts(problem),
        expert_steps=expert_steps,
        schedule=schedule,
        cluster_splits=schedule.splits.value if config.in_cluster else 1,
        epilogue=epilogue,
        policy=EVICT_FIRST if is_read_once else EVICT_NORMAL,
        blocks=schedule.items,
    )
    spec = WeightOnlySpec(config.compiled, compiled(packing), problem.a.dtype, problem.c.dtype)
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
