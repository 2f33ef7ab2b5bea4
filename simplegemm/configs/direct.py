"""The direct kernel: for tiny, narrow and vector products, which wait on memory.

Each thread loads what its own patch of C needs, straight into registers. Nothing is padded to a
block's tile, so any shape, stride and type runs in place, on every family.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from ..core.device import SHARED_MEMORY, Device
from ..core.dtypes import BF16, FP8, DType
from ..core.operand import VECTOR_BYTES, Operand
from ..core.problem import Problem, ceil_div
from ..core.rewrite import swap, with_row_major_c
from .base import Config

MMA_TILE = (4, 8, 16)  # the one that runs on tensor cores
MMA_MEMBERS = (8, 4)  # the patches of its warp, down and across
MMA_LOAD = (1, 4)
# By the bytes of an element: a thread's rows and columns of C, and the terms that it loads at once.
TILES = {
    1: ((1, 1, 32), (1, 8, 8), (4, 4, 4), (4, 8, 4)),
    2: ((1, 1, 32), (1, 8, 8), (4, 4, 4), (4, 8, 4), MMA_TILE),
    4: ((1, 1, 16), (1, 4, 8), (4, 4, 4), (8, 4, 4)),
    8: ((1, 1, 8), (1, 4, 4), (4, 4, 2)),
    16: ((1, 1, 4), (1, 2, 4), (2, 2, 2), (4, 2, 2)),
}
POWERS_OF_TWO = (1, 2, 4, 8, 16, 32, 64, 128, 256)
THREADS_PER_SM = 2048  # more than hide the latency of memory
CACHE_LINE_LANES = 8
MAX_PATCHES = 2**29  # with the padding of their groups, they still fit an int32
LONG_K = 64  # from which C is too small a part of the bytes for the order of its stores to matter


@dataclass(frozen=True, repr=False)
class Direct(Config):
    """`tile` is one thread's. `split_k` blocks of `k_lanes` threads each share its K range."""

    k_lanes: int | None = None
    sm75: bool | None = None  # run from Turing's PTX, as `Sm75` does

    RUN_TIME_FIELDS: ClassVar[tuple[str, ...]] = ("split_k", "k_lanes")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_integers("k_lanes")
        if not isinstance(self.sm75, bool | None):
            raise TypeError(f"sm75 is {self.sm75!r}; it must be True or False")
        object.__setattr__(self, "sm75", self.sm75 or None)

    @property
    def kernel_class(self) -> str:
        return "direct.kernel.DirectKernel"

    @property
    def turing(self) -> bool:
        return bool(self.sm75)

    @property
    def uses_mma(self) -> bool:
        return self.tile == MMA_TILE

    def sum_registers(self, dtype: DType) -> int:
        return self.blk[0] * self.blk[1] * max(dtype.size // 4, 1)

    def threads(self, dtype: DType) -> int:
        """Fewer if each has many sums: they pass through shared memory, at the cost of L1."""
        return 256 if self.sum_registers(dtype) <= 16 else 128

    def most_lanes(self, dtype: DType) -> int:
        return self.threads(dtype) // (math.prod(MMA_MEMBERS) if self.uses_mma else 1)

    def candidates(self, problem: Problem, device: Device) -> Iterator[Self]:
        sm75 = self.sm75 or device.capability < (8, 0) or device.capability not in SHARED_MEMORY
        problem, dtype = oriented(problem), problem.a.dtype
        for tile in [self.tile] if self.tile else TILES[dtype.size]:
            kernel = replace(self, tile=tile, sm75=sm75)
            if self.tile or (tile[0] <= 2 * problem.m and (tile[1] == 1 or problem.n > 1)):
                for lanes, splits in kernel._shares_of_k(problem, device):
                    yield replace(kernel, k_lanes=lanes, split_k=splits)

    def _shares_of_k(self, problem: Problem, device: Device) -> list[tuple[int, int]]:
        """A few lanes make a warp's loads contiguous. More, and splits, only fill the GPU."""
        patches, steps = self.tile_count(problem), ceil_div(problem.k, self.blk[2])
        filling = min(max(device.sms * THREADS_PER_SM // patches, CACHE_LINE_LANES), steps)
        most = self.most_lanes(problem.a.dtype)
        found = [
            (lanes, splits)
            for lanes in ([self.k_lanes] if self.k_lanes else POWERS_OF_TWO[: most.bit_length()])
            for splits in ([self.split_k] if self.split_k else POWERS_OF_TWO)
        ]
        # A split costs a launch, so it is only for lanes that leave a block few patches.
        useful = [
            (lanes, splits)
            for lanes, splits in found
            if filling // 16 < lanes * splits <= max(filling, 2 * (problem.k > 1))
            and (splits == 1 or lanes >= most // 32 and splits <= filling // 16)
        ]
        return useful or [min(found, key=lambda pair: (abs(math.prod(pair) - filling), pair[1]))]

    def why_not(self, problem: Problem, device: Device) -> str | None:
        dtype = problem.a.dtype
        if device.capability < (7, 5):
            return f"it needs sm_75 or newer, and {device.name} is {device.target}"
        if dtype in FP8 and (self.turing or device.capability < (8, 9)):
            return "fp8 needs sm_89 or newer"
        if dtype == BF16 and self.turing:
            return "bf16 needs sm_80 or newer"
        if problem.gate or problem.groups:
            return "it takes no gate or groups"
        if problem.b.packing or problem.has_block_scales:
            return "it takes no quantized weights, and no scales for blocks"
        if problem.batch_invariant:
            return "the order of its sums depends on the shape, which batch_invariant forbids"
        if self.stages is not None:
            return f"stages is {self.stages}; it has none, as it loads straight into registers"
        if self.tile not in TILES[dtype.size]:
            return f"tile is {self.tile}; for {dtype} a thread's is one of {TILES[dtype.size]}"
        if self.k_lanes not in POWERS_OF_TWO[: (most := self.most_lanes(dtype)).bit_length()]:
            return f"k_lanes is {self.k_lanes}; this tile takes a power of two up to {most}"
        problem = oriented(problem)
        if self.uses_mma and not all(has_vectors(x, MMA_LOAD) for x in (problem.a, problem.b)):
            return f"tile {self.tile} needs A and B contiguous along K, in whole steps of 8 bytes"
        if self.tile_count(problem) >= (limit := MAX_PATCHES // (32 if self.uses_mma else 1)):
            return f"tile {self.tile} cuts the problem into {limit:,} pieces or more"
        if dtype.is_complex and self.split_k != 1:  # its partial sums are real pairs
            problem = problem._replace(c=problem.c._replace(shape=(problem.m, 2 * problem.n)))
        return self._why_not_split(problem)

    def patch_counts(self, problem: Problem) -> tuple[int, int]:
        """Down and across one matrix of an `oriented` problem."""
        return ceil_div(problem.m, self.blk[0]), ceil_div(problem.n, self.blk[1])


def oriented(problem: Problem) -> Problem:
    """C's rows are contiguous, unless a swap makes the narrow side M, as the tiles expect."""
    problem = with_row_major_c(problem)
    is_worth_it = problem.n == 1 or problem.k >= LONG_K
    return swap(problem) if problem.n < problem.m and is_worth_it else problem


def has_vectors(operand: Operand, shape: tuple[int, int]) -> bool:
    """Whether it divides into aligned, contiguous pieces of so many rows and columns."""
    axes = list(zip(shape, operand.shape, operand.strides, strict=True))
    is_whole = all(piece == 1 or (step == 1 and size % piece == 0) for piece, size, step in axes)
    steps = math.gcd(*(step for piece, _, step in axes if piece == 1), *operand.batch_strides)
    alignment = math.gcd(operand.alignment, operand.dtype.bytes(steps))
    return is_whole and alignment >= min(operand.dtype.bytes(math.prod(shape)), VECTOR_BYTES)
