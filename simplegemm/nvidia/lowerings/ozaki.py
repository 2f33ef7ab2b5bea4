"""An fp64 product as int8 products of residues. `core.ozaki` explains the scheme.

A panel of B's residues is made once, and meets each panel of A's in turn. Each such block of C
takes one batched int8 launch, a pass that rebuilds it, and a native launch for what that left out.
"""

from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from typing import NamedTuple

from ...configs import Config, Direct, kernel_family
from ...core.complex import real_product
from ...core.device import Device
from ...core.dtypes import INT8, INT32, Precision
from ...core.operand import Operand
from ...core.ozaki import MAX_K, MAX_SPREAD, MODULI
from ...core.problem import Problem, ceil_div, round_up
from ...core.workspace import Workspace, stored_batch
from ...kernels.ozaki import interface
from ...kernels.ozaki.interface import COLUMN_GROUP, GUARD_TILE, K_GROUP, THREADS, Guard, RowFacts
from ...kernels.records import Divisor, Shape, View
from ...selection.ozaki import blocks_of, why_no_gain
from ..arguments import gemm_launch
from ..launch import Context, Launch, Rest
from . import repack

ELEMENTS_PER_THREAD = 16  # of a row, so that the rows in flight stay in L2 for their second read
BLOCKS_PER_SM = 2  # that keep the memory busy


class Panel(NamedTuple):
    """Rows of A or B, as the kernels after the first pass read them."""

    residues: Operand
    facts: RowFacts
    aligned: Operand  # for the native kernel


def applies(problem: Problem, config: Config | None) -> bool:
    return problem.precision == Precision.OZAKI


def why_not_emulated(problem: Problem, device: Device, config: Config | None) -> str | None:
    """Why a call that asks for "ozaki" runs on the native kernel. A config overrules the timing."""
    if not applies(problem, config):
        return None
    if problem.k == 0:
        return "there is nothing to multiply"
    if problem.batch_invariant:
        return "whether a row is emulated would depend on the rows beside it"
    if problem.gate or problem.groups or isinstance(config, Direct):
        return "a gate, groups and the direct kernel are not emulated"
    if (problem.activation or problem.fusion) and problem.k > MAX_K:
        return f"K would be cut into parts of {MAX_K:,}, and the epilogue needs the whole sum"
    if problem.a.dtype.is_complex:
        problem = real_product(problem, Workspace(), b_row_major=True)[0]
    return why_no_gain(problem, device) if config is None else None


def product(problem: Problem) -> Problem:
    """That of the first block, which is the largest."""
    block, workspace = next(blocks_of(problem))[0], Workspace()
    a, b = (_room_for_residues(each, block.batch, workspace) for each in (block.a, block.b))
    return _modular(block, a, b, workspace)


def lower(problem: Problem, context: Context, rest: Rest) -> list[Launch]:
    steps, size = [], 0
    for blocks in blocks_of(problem):
        native = _native_config(blocks[0], context)
        beside_b = context._replace(workspace=copy(context.workspace))
        b, of_b = _panel(blocks[0].b, blocks[0].batch, native, beside_b)
        steps += of_b
        for block in blocks:
            own = context._replace(workspace=copy(beside_b.workspace))
            a, of_a = _panel(block.a, block.batch, native, own)
            steps += [*of_a, *_multiply(block, a, b, native, own)]
            size = max(size, own.workspace.size)
    context.workspace.reserve(size - context.workspace.size)
    return steps


def _native_config(problem: Problem, context: Context) -> Config:
    """The family's largest tile, since most launches only have to start their blocks."""
    problem = problem._replace(precision=Precision.NATIVE)
    family = kernel_family(type(context.config)(split_k=1), problem)
    configs = family.candidates(problem, context.device)
    return next(each for each in configs if each.why_not(problem, context.device) is None)


def _room_for_residues(source: Operand, batch: tuple[int, ...], workspace: Workspace) -> Operand:
    """The rows that fill the last group are never written, and their products never used."""
    shape = round_up(source.shape[0], COLUMN_GROUP), round_up(source.shape[1], K_GROUP)
    return workspace.matrix(INT8, shape, (len(MODULI), *stored_batch(source, batch)))


def _modular(block: Problem, a: Operand, b: Operand, workspace: Workspace) -> Problem:
    batch = (len(MODULI), *block.batch)
    plain = block.plain_product(a, b, workspace.matrix(INT8, (a.shape[0], b.shape[0]), batch))
    return plain._replace(batch=batch)


def _panel(
    source: Operand, batch: tuple[int, ...], native: Config, context: Context
) -> tuple[Panel, list[Launch]]:
    workspace, stored, rows = context.workspace, stored_batch(source, batch), source.shape[0]
    vectors = (workspace.matrix(INT32, (rows, 1), stored, row_major=False) for _ in range(2))
    facts = RowFacts(*map(View.of, vectors))
    panel = Panel(_room_for_residues(source, batch, workspace), facts, source)
    steps = [_residues_launch(source, stored, panel, context)]
    if not native.can_read(source):
        copied = repack.Repack.of(source, source.is_row_major, batch, workspace)
        panel = panel._replace(aligned=copied.copy._replace(scale=source.scale))
        steps += repack.launches([copied], context)
    return panel, steps


def _residues_launch(
    source: Operand, batch: tuple[int, ...], panel: Panel, context: Context
) -> Launch:
    shape = Shape.of(source, batch)
    if source.is_row_major:  # neighbouring threads read along K
        lanes = max(shape.columns // ELEMENTS_PER_THREAD, K_GROUP // interface.RESIDUES_PER_THREAD)
        lanes_log2 = min(lanes, THREADS).bit_length() - 1
        lane_shift = 0
    else:  # ... or across 8 rows, or 4 if that would leave SMs idle
        is_tall = shape.batch0 * shape.rows >= 7 * BLOCKS_PER_SM * context.device.sms
        rows_log2 = 3 if is_tall else 2
        lanes_log2 = THREADS.bit_length() - 1 - rows_log2
        lane_shift = 1  # a warp has two of the rows, and writes whole lines
    down = ceil_div(shape.rows, THREADS >> lanes_log2)
    arguments = interface.ResiduesArguments(
        shape,
        View.of(source),
        View.of(panel.residues),
        panel.facts,
        lanes_log2,
        lane_shift,
        down=Divisor.of(down),
        blocks=down * shape.batch0,
    )
    description = f"scale {shape.rows} rows of {source.buffer} and take {len(MODULI)} residues"
    spec = interface.ResiduesSpec(context.config.turing, streams=source.is_row_major)
    return Launch(description, spec, context.device.target, arguments)


def _multiply(
    block: Problem, a: Panel, b: Panel, native: Config, context: Context
) -> Iterator[Launch]:
    modular = _modular(block, a.residues, b.residues, context.workspace)
    launch = gemm_launch(modular, modular.c, context)
    yield replace(
        launch,
        description=f"{launch}: {len(MODULI)} int8 products, each sum reduced to a byte",
        spec=interface.ModularSpec(**vars(launch.spec)),
    )

    aligned = block._replace(a=a.aligned, b=b.aligned, precision=Precision.NATIVE)
    launch = gemm_launch(aligned, aligned.c, context._replace(config=native))
    guard = Guard(a.facts, b.facts, MAX_SPREAD * block.k << interface.SPREAD_FRACTION_BITS)
    across, down = ceil_div(block.n, GUARD_TILE), ceil_div(block.m, interface.REBUILT_ROWS)
    arguments = interface.RebuildArguments(
        View.of(modular.c),
        guard,
        launch.arguments.epilogue,
        Divisor.of(across),
        Divisor.of(down),
        blocks=across * down * block.batch_count,
    )
    has_terms = bool(block.vectors or block.activation or block.fusion)
    spec = interface.RebuildSpec(
        block.a.dtype, block.c.dtype, context.config.turing, block.fusion, has_terms
    )
    yield Launch("rebuild C from its residues", spec, context.device.target, arguments)

    yield replace(
        launch,
        description=f"{launch}: native fp64, only for tiles whose rows span too wide a range",
        spec=interface.GuardedSpec(**vars(launch.spec)),
        arguments=interface.GuardedArguments(launch.arguments, guard, launch.arguments.blocks),
    )
