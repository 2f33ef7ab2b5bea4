"""The Hopper kernels that selection picks among, and the ways in which each can be launched."""

from functools import cache
from itertools import product
from typing import NamedTuple

from ..core.dtypes import promotes
from ..core.problem import Problem
from .base import SPLIT_COUNTS


class Kernel(NamedTuple):
    """The fields of `Sm90` that need a compile."""

    tile: tuple[int, int, int]
    schedule: str
    stages: int | None = None  # as many as fit
    unaligned_loads: bool = False


class Variant(NamedTuple):
    """The fields that are arguments of the launch."""

    cluster: tuple[int, ...] = (1, 1)
    split_k: int = 1
    stream_k: bool = False


def _each(schedule: str, ms: tuple, ns: tuple, k: int = 64, stages: int | None = None) -> list:
    return [Kernel((m, n, k), schedule, stages) for m in ms for n in ns]


# These win most often on the populations of `benchmark.populations`.
# Tiles are those of 16-bit inputs; other types keep the same bytes of K.
FEW_TILES = (
    *_each("cluster_k", (8, 16, 32, 48), (64,), 128),
    *_each("cluster_k", (64,), (8, 32), 128),
    Kernel((64, 64, 64), "cluster_k"),
    Kernel((16, 64, 128), "cluster_k", stages=3, unaligned_loads=True),
)
KERNELS = (
    *_each("cooperative", (128,), (128, 192, 224, 256)),
    *_each("cooperative", (80, 112, 144, 176, 208, 224, 240, 256), (128,)),
    *_each("cooperative", (144, 160), (256,)),
    *_each("pingpong", (128,), (64, 80, 96, 112, 128, 160)),
    *_each("pingpong", (128,), (192,), stages=5),
    *_each("pingpong", (64,), (64, 80, 96, 112, 128, 192)),
    *_each("pingpong", (64,), (32, 48, 64), 128),
    *_each("pingpong", (16, 32, 48), (64,), 128),
    *_each("pingpong", (80, 96, 112, 144), (64,)),
    *_each("pingpong", (96, 160, 192), (128,)),
    *FEW_TILES,
)
# Promotion leaves the tensor cores idle unless two warpgroups work at once.
PROMOTING_KERNELS = (
    *_each("cooperative", (128, 256), (128,)),
    *_each("cooperative", (128,), (64, 192)),
    *_each("pingpong", (64,), (64,), 128),
    Kernel((64, 64, 128), "cluster_k", stages=7),
    Kernel((128, 64, 64), "cluster_k", stages=8),
    *FEW_TILES,
)
MULTICASTS = ((1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (1, 4), (3, 1), (1, 3))
SPLIT_CLUSTERS = ((1, 1, 2), (2, 1, 2), (1, 2, 2), (2, 2, 2), (1, 1, 3), (2, 1, 3), (1, 1, 4))
SPLITS_THROUGH_MEMORY = tuple(count for count in SPLIT_COUNTS if count >= 4)


def kernels_for(problem: Problem) -> list[Kernel]:
    dtype = problem.a.dtype
    kernels = PROMOTING_KERNELS if promotes(dtype, problem.precision) else KERNELS
    return [
        Kernel((m, n, 16 * k // dtype.bits), schedule, stages, unaligned)
        for (m, n, k), schedule, stages, unaligned in kernels
    ]


@cache
def variants(kernel: Kernel) -> list[Variant]:
    if kernel.schedule == "cluster_k":
        return [Variant(split_k=count) for count in range(1, 9)]
    is_square = kernel.tile[0] == kernel.tile[1]  # each of these takes another compile
    through_memory = product(((1, 1), (2, 2)), SPLITS_THROUGH_MEMORY) if is_square else ()
    return [
        *(Variant(cluster) for cluster in (*MULTICASTS, *SPLIT_CLUSTERS)),
        *(Variant(cluster, count, True) for cluster in MULTICASTS[:3] for count in (1, 2)),
        *(Variant(cluster, count) for cluster, count in through_memory),
    ]
