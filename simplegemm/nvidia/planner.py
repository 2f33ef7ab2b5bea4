"""Decides which launches a problem needs: copies, the product, and the sum of its splits."""

from dataclasses import replace

from .. import selection
from ..configs import Config, family_of
from ..core.device import Device
from ..core.plans import Plan
from ..core.problem import VECTOR_BYTES, Matrix, Problem
from ..core.rewrite import (
    HostLoop,
    Workspace,
    merge_batches,
    peel_batches,
    stored_batch,
    with_row_major_c,
)
from ..selection.tiling import make_schedule
from .arguments import finish_launch, gemm_launches
from .launch import Launch
from .lowerings import complex as complex_
from .lowerings.fp16x3 import split_operands
from .lowerings.repack import Repack, repack_launches

KERNEL_BATCH_DIMENSIONS = 2
SPARE_WORKSPACE_BYTES = 64 * 2**20  # beyond padded copies of A, B and C


def normalize(problem: Problem) -> tuple[Problem, HostLoop]:
    """The real product that configs, the cost model and tuning tables see."""
    inner, host_loop = simplified(problem)
    return product_of(inner), host_loop


def product_of(problem: Problem) -> Problem:
    if problem.a.dtype.is_complex:
        problem, _ = complex_.real_product(problem, Workspace(), problem.b.is_row_major)
    return split_operands(problem, Workspace())[0]


def simplified(problem: Problem) -> tuple[Problem, HostLoop]:
    problem, host_loop = peel_batches(merge_batches(problem), KERNEL_BATCH_DIMENSIONS)
    problem = merge_batches(with_row_major_c(problem))
    return complex_.with_smaller_b(problem) if problem.a.dtype.is_complex else problem, host_loop


def make_plan(problem: Problem, device: Device, config: Config | None) -> Plan:
    device.check_encodings(problem.a.dtype, problem.b.dtype)
    if problem.is_empty:
        return Plan(problem, device.name, None, "C is empty")
    inner, host_loop = simplified(problem)
    product = product_of(inner)
    if problem.k == 0:
        family = family_of(device) if config is None else type(config)()
        family = selection.candidates(product, device, family)[0]  # refuses as at any other K
        config, reason = None, "there is nothing to multiply"
        steps, size = [epilogue_alone(inner, family, device)], 0
    else:
        config, reason = selection.choose(product, device, config)
        steps, size = launches(inner, config, device)
    return Plan(problem, device.name, config, reason, tuple(steps), size, host_loop)


def epilogue_alone(problem: Problem, family: Config, device: Device) -> Launch:
    if problem.c.dtype.is_complex:
        return complex_.last_pass(problem, None, False, family, device)
    return finish_launch(problem, _nothing(problem.c), 0, family, device)


def launches(problem: Problem, config: Config, device: Device) -> tuple[list[Launch], int]:
    """The steps, and their bytes of workspace."""
    if problem.a.dtype.is_complex:
        allowance = Workspace()
        for matrix in (problem.a, problem.b, problem.c):
            batch = stored_batch(matrix, problem.batch)
            allowance.matrix(matrix.dtype, matrix.shape, batch, matrix.is_row_major)
        return _complex_launches(problem, config, device, allowance.size + SPARE_WORKSPACE_BYTES)
    workspace = Workspace()
    return _real_launches(problem, config, device, workspace), workspace.size


def _complex_launches(
    problem: Problem, config: Config, device: Device, limit: int, accumulates: bool = False
) -> tuple[list[Launch], int]:
    """In as many parts as the limit on workspace demands. They use the same memory in turn."""
    workspace = Workspace()
    b_row_major = config.required_layout(product_of(problem))[1] == "k"
    product, expansions = complex_.real_product(problem, workspace, b_row_major)
    steps = [expansion.launch(config, device) for expansion in expansions]
    steps += _real_launches(product, config, device, workspace)
    if workspace.size <= limit:
        last = complex_.last_pass(problem, product.c, accumulates, config, device)
        return [*(complex_.RealLaunch(**vars(step)) for step in steps), last], workspace.size
    first, second, adds = complex_.halves(problem)
    early, early_size = _complex_launches(first, config, device, limit, accumulates)
    late, late_size = _complex_launches(second, config, device, limit, accumulates or adds)
    return early + late, max(early_size, late_size)


def _real_launches(
    problem: Problem, config: Config, device: Device, workspace: Workspace
) -> list[Launch]:
    problem, splits_of_operands = split_operands(problem, workspace)
    steps = [split.launch(config, device) for split in splits_of_operands]
    copies: list[Repack] = []

    def prepared(operand: Matrix, major: str) -> Matrix:
        is_loadable = config.loads_unaligned or (
            operand.is_aligned and not (config.reads_between_rows and _lacks_padding(operand))
        )
        if is_loadable and operand.is_row_major == (major == "k"):
            return operand
        copies.append(Repack.of(operand, major == "k", problem.batch, workspace))
        return copies[-1].copy

    a, b = map(prepared, (problem.a, problem.b), config.required_layout(problem))
    problem = replace(problem, a=a, b=b)
    steps += repack_launches(copies, config, device)
    if config.splits_through_workspace:
        splits = make_schedule(problem, config, device).splits.value
        partials = workspace.matrix(
            problem.a.dtype.sum_type, problem.c.shape, (problem.batch_count, splits)
        )
        product = Problem(
            problem.batch, problem.a, problem.b, partials, precision=problem.precision
        )
        unscaled = gemm_launches(product, partials, config, device, workspace)
        steps += [replace(launch, uses_alpha=False) for launch in unscaled]
        return [*steps, finish_launch(problem, partials, splits, config, device)]
    aligned_c = problem.c
    if config.stores_with_tma and not problem.c.has_whole_vectors:
        aligned_c = _nothing(problem.a)
        if problem.reads_c:
            old_c = Repack.of(problem.c, True, problem.batch, workspace)
            aligned_c = old_c.copy
            steps += repack_launches([old_c], config, device)
    return steps + gemm_launches(problem, aligned_c, config, device, workspace)


def _lacks_padding(operand: Matrix) -> bool:
    """Whether columns overlap, as in a broadcast along K, so a whole vector could pass the end."""
    (rows, k), step = operand.shape, operand.strides[1]
    is_ragged = rows * operand.dtype.size % VECTOR_BYTES != 0
    return not operand.is_row_major and is_ragged and k > 1 and step < rows


def _nothing(beside: Matrix) -> Matrix:
    """A valid address for a matrix that the kernel is told not to touch."""
    return replace(beside, strides=(0, 1), batch_strides=())
