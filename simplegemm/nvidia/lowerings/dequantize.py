"""A quantized weight for a 16-bit kernel: it is dequantized into workspace, some rows at a time."""

from ...configs import Config, WeightOnly
from ...core.operand import Operand
from ...core.packing import K_STEP, STRIP_ROWS
from ...core.problem import Problem, ceil_div, round_up
from ...core.rewrite import cut
from ...core.workspace import stored_batch
from ...kernels.records import Divisor, Strides, View, Wide
from ...kernels.weight_only.interface import PASS_THREADS, DequantizeArguments, DequantizeSpec
from .. import weight_only
from ..launch import Context, Launch, Rest

MAX_DEQUANTIZED_BYTES = 2**28
WIDEST_TILE = 256


def applies(problem: Problem, config: Config) -> bool:
    return bool(problem.b.packing) and not isinstance(config, WeightOnly)


def lower(problem: Problem, context: Context, rest: Rest) -> list[Launch]:
    weights = {name: each for name in ("b", "gate") if (each := getattr(problem, name))}
    workspace, experts = context.workspace, weight_only.count_experts(problem)
    rows = _rows_at_a_time(problem.n, len(weights) * experts * 2 * round_up(problem.k, K_STEP))
    batch = stored_batch(problem.b, problem.batch)
    copies = {name: workspace.matrix(problem.a.dtype, (rows, problem.k), batch) for name in weights}
    steps, shared, most = [], workspace.size, 0
    for first in range(0, problem.n, rows):
        part, workspace.size = cut(problem, "n", first, min(rows, problem.n - first)), shared
        dense: dict = {
            name: each._replace(shape=part.b.shape, scale=getattr(part, name).scale)
            for name, each in copies.items()
        }
        steps += [_launch(weights[x], first, dense[x], experts, context) for x in weights]
        steps += rest(part._replace(**dense), context)
        most = max(most, workspace.size)
    workspace.size = most
    return steps


def _rows_at_a_time(n: int, row_bytes: int) -> int:
    """For parts of equal size, in whole tiles unless a tile is too much."""
    most = max(MAX_DEQUANTIZED_BYTES // row_bytes, STRIP_ROWS)
    unit = WIDEST_TILE if most >= WIDEST_TILE else STRIP_ROWS
    return min(n, round_up(ceil_div(n, ceil_div(n, most // unit * unit)), unit))


def _launch(weight: Operand, first: int, copy: Operand, experts: int, context: Context) -> Launch:
    (rows, k), packing = copy.shape, weight.packing
    assert packing
    steps, strips = ceil_div(k, K_STEP), ceil_div(rows, STRIP_ROWS)
    warps = experts * strips * steps
    strides = Strides(*map(Wide, (*copy.strides, max(copy.batch_strides, default=0), 0)))
    arguments = DequantizeArguments(
        weight=weight_only.stored(weight, first),
        destination=View.of(copy)._replace(strides=strides),
        rows=rows,
        columns=k,
        steps=Divisor.of(steps),
        strips=Divisor.of(strips),
        warps=warps,
        blocks=ceil_div(warps, PASS_THREADS // 32),
    )
    spec = DequantizeSpec(weight_only.compiled(packing), copy.dtype, context.config.turing)
    description = f"dequantize rows {first} to {first + rows - 1} of {weight.buffer}"
    return Launch(description, spec, context.device.target, arguments)
