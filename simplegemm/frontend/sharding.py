"""Tells DTensor how a GEMM divides among ranks."""

from typing import Any

import torch
from torch.distributed.tensor import Partial, Placement, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

from ..core.roles import EPILOGUE_INPUTS, ROLES
from .schema import GEMM, NAMES

AXES = {name.lower(): role.axes for name, role in ROLES.items()}


@register_sharding(GEMM)
def strategies(a: Any, b: Any, *others: Any) -> list[tuple[list, list]]:
    """Each is the placement of C and those of the arguments, along one dimension of the mesh."""
    arguments = {"a": a, "b": b, **dict(zip(NAMES, others, strict=False))}
    shapes = {name: spec.shape for name, spec in arguments.items() if spec and name in AXES}
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shapes["c"] = (*batch, a.shape[-2], b.shape[-2])

    def strategy(axis: str | int | None) -> tuple[list, list]:
        placed = {name: _placement(name, shape, axis) for name, shape in shapes.items()}
        return [placed["c"]], [placed.get(name) for name in arguments]

    axes: list[str | int | None] = [None, "m", "n", *range(len(batch))]
    if a.shape[-1] > 1 and not arguments.get("activation"):  # which needs the whole sum
        axes.append("k")
    by_rows = ((), (1,), (1, 1), (b.shape[-2], 1))
    if shapes.get("scale_a", ())[-1:] > (1,) or shapes.get("scale_b", ())[-2:] not in by_rows:
        axes = [axis for axis in axes if axis not in ("n", "k")]  # a rank could get part of a block
    return [strategy(axis) for axis in axes]


def _placement(name: str, shape: tuple[int, ...], axis: str | int | None) -> Placement:
    """`axis` is the one divided: a letter, a batch dimension counted from the last, or none."""
    if axis == "k" and name in ("c", *EPILOGUE_INPUTS):
        return Partial()
    axes = [*range(len(shape) - 2)[::-1], *AXES[name]]
    for dimension, (size, each) in enumerate(zip(shape, axes, strict=False)):
        if each == axis and size > 1:
            return Shard(dimension)
    return Replicate()
