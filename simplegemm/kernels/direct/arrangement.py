"""Lays a problem over the direct kernel's threads: which variant reads it, and who sums what."""

import math
from functools import lru_cache
from typing import NamedTuple

from ...configs.direct import MMA_MEMBERS, WARP, Direct, has_vectors
from ...core.operand import Operand
from ...core.problem import Problem, ceil_div
from ..direct_interface import ANY_STRIDES, DirectSpec

LEAST_PATCHES_DOWN = 4  # in a group, so that a narrow M reads B once


class Arrangement(NamedTuple):
    spec: DirectSpec
    members: tuple[int, int]  # of a group of patches, down and across
    groups: tuple[int, int]  # in one matrix
    lanes: int
    lanes_are_neighbours: bool  # else threads with neighbouring patches are
    blocks: int  # of one split
    has_runs: bool  # C can be stored a run at a time
    is_plain: bool  # ... and alpha is the only term

    @property
    def patches(self) -> int:
        """In a block."""
        return self.spec.threads // self.lanes


def arrange(problem: Problem, config: Direct, spec: DirectSpec | None = None) -> Arrangement:
    """For an `oriented` problem and a complete config."""
    spec = spec or _spec_for(problem, config.compiled)
    lanes = config.k_lanes or 1
    patches, (down, across) = spec.threads // lanes, config.patch_counts(problem)
    most_across = max(patches // 2 ** (min(down, LEAST_PATCHES_DOWN) - 1).bit_length(), 1)
    columns = _evenly(across, min(most_across, WARP))
    members = _evenly(down, min(max(patches // columns, LEAST_PATCHES_DOWN), WARP)), columns
    members = MMA_MEMBERS if config.uses_mma else members
    groups = ceil_div(down, members[0]), ceil_div(across, members[1])
    larger = problem.a if problem.m > problem.n else problem.b
    blocks = ceil_div(problem.batch_count * math.prod((*members, *groups)), patches)
    are_neighbours = _runs_along_k(larger) and not config.uses_mma
    has_runs = all(has_vectors(each, (1, spec.sides[1].run)) for each in problem.results)
    is_plain = has_runs and not (problem.is_fused or problem.is_scaled or problem.c.conjugated)
    return Arrangement(spec, members, groups, lanes, are_neighbours, blocks, has_runs, is_plain)


def _runs_along_k(operand: Operand) -> bool:
    between_terms, *others = (
        stride or math.inf for stride in (*operand.strides[::-1], *operand.batch_strides)
    )
    return between_terms <= min(others)


def _evenly(count: int, most: int) -> int:
    return ceil_div(count, ceil_div(count, most))


@lru_cache(maxsize=64)
def _spec_for(problem: Problem, config: Direct) -> DirectSpec:
    """The first layout whose vectors fit both operands. A single row takes the other's major."""
    a, b, (rows, columns, _) = problem.a, problem.b, config.blk
    layouts = ("kk", "kn", "mk", "mn") if rows > 1 else ("kk", "mn") if columns > 1 else ("kk",)
    for layout in layouts:
        spec = DirectSpec(config, a.dtype, b.dtype, problem.c.dtype, layout, problem.fusion)
        if all(has_vectors(x, side.load) for x, side in zip((a, b), spec.sides, strict=True)):
            return spec
    return DirectSpec(config, a.dtype, b.dtype, problem.c.dtype, ANY_STRIDES, problem.fusion)
