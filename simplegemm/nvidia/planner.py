"""Decides which config a problem runs with, and so which launches it needs."""

from .. import selection
from ..configs import Config, Direct, family_of
from ..core.complex import with_smaller_b
from ..core.device import Device
from ..core.dtypes import Precision
from ..core.groups import typical
from ..core.plans import Plan
from ..core.problem import Problem
from ..core.rewrite import (
    HostLoop,
    merge_batches,
    peel_batches,
    with_both_weights,
    with_row_major_c,
)
from ..core.workspace import Workspace
from ..selection import direct, grouping
from .arguments import finish_launch, untouched
from .launch import Context, Launch
from .lowerings import lower, product_of
from .lowerings.complex import combine
from .lowerings.ozaki import why_not_emulated

KERNEL_BATCH_DIMENSIONS = 2


def normalize(problem: Problem) -> tuple[Problem, HostLoop]:
    """The real product that configs, the cost model and tuning tables see."""
    inner, host_loop = simplified(problem)
    return weighed(inner), host_loop


def weighed(problem: Problem) -> Problem:
    """A plain product that takes the main loop as long. It keeps the marks of gate and groups."""
    product = with_both_weights(product_of(problem))
    return typical(product) if product.groups else product


def simplified(problem: Problem) -> tuple[Problem, HostLoop]:
    problem, host_loop = peel_batches(merge_batches(problem), KERNEL_BATCH_DIMENSIONS)
    if not (problem.batch_invariant and problem.n == 1):  # where C's major depends on M
        problem = merge_batches(with_row_major_c(problem))
    return with_smaller_b(problem) if problem.a.dtype.is_complex else problem, host_loop


def make_plan(problem: Problem, device: Device, config: Config | None) -> Plan:
    device.check_encodings(problem.a.dtype, problem.b.dtype)
    if problem.is_empty:
        return Plan(problem, device.name, None, "C is empty")
    inner, host_loop = simplified(problem)
    if remark := why_not_emulated(inner, device, config):
        inner = inner._replace(precision=Precision.NATIVE)
    product = weighed(inner)
    if direct.is_chosen(inner, product, device, config):
        product, config = inner, config or Direct()
    if problem.k == 0:
        family = family_of(device) if config is None else type(config)()
        family = selection.candidates(product, device, family)[0]  # refuses as at any other K
        config, reason = None, "there is nothing to multiply"
        steps, size = [epilogue_alone(inner, family, device)], 0
    else:
        config, reason = (grouping if product.groups else selection).choose(product, device, config)
        reason = f"the native kernel runs, since {remark}; {reason}" if remark else reason
        steps, size = launches(inner, config, device)
    return Plan(problem, device.name, config, reason, tuple(steps), size, host_loop)


def epilogue_alone(problem: Problem, family: Config, device: Device) -> Launch:
    context = Context(family, device, Workspace())
    if problem.c.dtype.is_complex:
        return combine(problem, None, context)
    return finish_launch(problem, untouched(problem.c), 0, context)


def launches(problem: Problem, config: Config, device: Device) -> tuple[list[Launch], int]:
    """The steps, and their bytes of workspace."""
    context = Context(config, device, Workspace())
    return lower(problem, context), context.workspace.size
