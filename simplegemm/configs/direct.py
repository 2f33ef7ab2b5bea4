"""The direct kernel: for tiny, narrow and vector products, which wait on memory.

Each thread loads what its own patch of C needs, straight into registers. Nothing is padded to a
block's tile, so any shape, stride and type runs in place, on every family.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from ..core.device import SHARED_MEMORY, Device
from ..core.dtypes import BF16, C64, C128, FP8, FP16, FP32, FP64, DType, Precision
from ..core.operand import VECTOR_BYTES, Operand
from ..core.problem import Problem, ceil_div
from ..core.rewrite import swap, with_row_major_c
from .base import MAX_SPLIT_K, Config

MMA_TILE = (4, 8, 16)  # the one that runs on tensor cores
MMA_MEMBERS = (8, 4)  # the patches of its warp, down and across
MMA_LOAD = (1, 4)
# By the bytes of an element: a thread's rows and columns of C, and the terms that it loads at once.
TILES = {
    1: ((1, 1, 32), (1, 8, 8), (4, 4, 4)),
    2: ((1, 1, 32), (1, 8, 8), (4, 4, 4), MMA_TILE),
    4: ((1, 1, 16), (1, 4, 8), (1, 4, 16), (4, 4, 4)),
    8: ((1, 1, 8), (1, 4, 4), (4, 4, 2)),
    16: ((1, 1, 4), (1, 2, 4), (2, 2, 2)),
}
# Through shared memory: a thread's rows, columns and terms; or from 16 rows on, a warp's.
WARP_TILES = ((16, 16, 8), (16, 32, 8), (32, 32, 8))
STAGED_TILES = {
    FP16: WARP_TILES,
    BF16: WARP_TILES,
    FP32: ((4, 4, 4), (8, 8, 4), (4, 8, 4), *WARP_TILES[1:]),
    FP64: ((4, 4, 4), *WARP_TILES),
    C64: ((2, 2, 4), (4, 4, 4), (4, 8, 2)),
    C128: ((2, 2, 4), *WARP_TILES[:2]),
}
WARP, STAGED_THREADS = 32, 128
POWERS_OF_TWO = (1, 2, 4, 8, 16, 32, 64, 128, 256)
THREADS_PER_SM = 2048  # more than hide the latency of memory
CACHE_LINE_LANES = 8
BLOCKS_PER_SM = (1, 2, 4, 10)  # that a split aims at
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
        self._check_flags("sm75")
        object.__setattr__(self, "sm75", self.sm75 or None)

    @property
    def kernel_class(self) -> str:
        if self.is_staged:
            return "direct.staged.Staged" + "Mma" * self.uses_mma + "Kernel"
        return "direct.mma.MmaKernel" if self.uses_mma else "direct.kernel.DirectKernel"

    @property
    def is_staged(self) -> bool:
        return self.stages == 2

    @property
    def turing(self) -> bool:
        return bool(self.sm75)

    @property
    def uses_mma(self) -> bool:
        return self.tile in WARP_TILES if self.is_staged else self.tile == MMA_TILE

    def sum_registers(self, dtype: DType) -> int:
        sharers = WARP if self.tile in WARP_TILES else 1
        return self.blk[0] * self.blk[1] * max(dtype.size // 4, 1) // sharers

    def threads(self, dtype: DType) -> int:
        """Fewer if each has many sums: they pass through shared memory, at the cost of L1."""
        if self.is_staged:
            return STAGED_THREADS
        return 256 if self.sum_registers(dtype) <= 16 else 128

    def most_lanes(self, dtype: DType) -> int:
        return self.threads(dtype) // (WARP if self.uses_mma else 1)

    def candidates(self, problem: Problem, device: Device) -> Iterator[Self]:
        sm75 = self.sm75 or device.capability < (8, 0) or device.capability not in SHARED_MEMORY
        dtype = problem.a.dtype
        kinds = [each for each in variants_of(dtype) if self.stages in (None, each[0])]
        if self.tile or not kinds:  # `why_not` names a tile or a stage count that does not exist
            own = [each for each in kinds if each[1] == self.tile]
            kinds = own or [(self.stages or 1, self.tile or TILES[dtype.size][0])]
        for stages, tile in kinds:
            kernel = replace(self, tile=tile, stages=stages, sm75=sm75)
            turned = oriented(problem, kernel.is_staged)
            is_filled = tile[0] <= 2 * turned.m and (tile[1] == 1 or turned.n > 1)
            if self.tile or is_filled or kernel.is_staged:
                shares = kernel._staged_shares if kernel.is_staged else kernel._shares_of_k
                for lanes, splits in shares(turned, device):
                    yield replace(kernel, k_lanes=lanes, split_k=splits)

    def _shares_of_k(self, problem: Problem, device: Device) -> list[tuple[int, int]]:
        """A few lanes make a warp's loads contiguous. More, and splits, only fill the GPU."""
        patches = self.tile_count(problem) * (WARP if self.uses_mma else 1)
        steps = ceil_div(problem.k, self.blk[2] if self.uses_mma else 2)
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
            if min(filling // 16, most - 1) < lanes * splits <= max(filling, 2 * (problem.k > 1))
            and (
                splits == 1 or lanes >= most // 32 and filling // 16 < lanes * splits <= steps // 4
            )
        ]
        return useful or [min(found, key=lambda pair: (abs(math.prod(pair) - filling), pair[1]))]

    def _staged_shares(self, problem: Problem, device: Device) -> Iterator[tuple[int, int]]:
        """Lanes make a block's tile smaller and deeper. Splits give each SM a few blocks."""
        most, depth = self.most_lanes(problem.a.dtype), self.blk[2]
        in_matrix = math.prod(self.patch_counts(problem))
        counts = sorted({*POWERS_OF_TWO[:6], max(most // in_matrix, 1)})
        limit = min(most, WARP, max(problem.k // (2 * depth), 1))
        for lanes in [self.k_lanes] if self.k_lanes else (x for x in counts if x <= limit):
            patches = max(most // lanes, 1)
            blocks = ceil_div(problem.batch_count, max(patches // in_matrix, 1))
            blocks *= ceil_div(in_matrix, patches)
            limit_of_k = min(problem.k // max(2 * lanes * depth, LONG_K), MAX_SPLIT_K)
            wanted = (min(each * device.sms // blocks, limit_of_k) for each in BLOCKS_PER_SM)
            for splits in [self.split_k] if self.split_k else sorted({1, *wanted} - {0}):
                yield lanes, splits

    @staticmethod
    def why_never(problem: Problem) -> str | None:
        """Why no variant runs the problem, on any GPU."""
        if problem.gate or problem.groups:
            return "it takes no gate or groups"
        if problem.b.packing or problem.has_block_scales:
            return "it takes no quantized weights, and no scales for blocks"
        if problem.batch_invariant:
            return "the order of its sums depends on the shape, which batch_invariant forbids"
        return None

    def why_not(self, problem: Problem, device: Device) -> str | None:
        dtype = problem.a.dtype
        if device.capability < (7, 5):
            return f"it needs sm_75 or newer, and {device.name} is {device.target}"
        if dtype in FP8 and (self.turing or device.capability < (8, 9)):
            return "fp8 needs sm_89 or newer"
        if dtype == BF16 and self.turing:
            return "bf16 needs sm_80 or newer"
        if reason := self.why_never(problem):
            return reason
        if self.stages not in (1, 2):
            return f"stages is {self.stages}; use 1 for registers, or 2 for shared memory"
        tiles = STAGED_TILES.get(dtype, ()) if self.is_staged else TILES[dtype.size]
        if self.tile not in tiles:
            return f"tile is {self.tile}; with stages={self.stages}, {dtype} has the tiles {tiles}"
        problem = oriented(problem, self.is_staged)
        if reason := (self._why_not_staged if self.is_staged else self._why_not)(problem, device):
            return reason
        if self.tile_count(problem) >= (limit := MAX_PATCHES // (32 if self.uses_mma else 1)):
            return f"tile {self.tile} cuts the problem into {limit:,} pieces or more"
        if dtype.is_complex and self.split_k != 1:  # its partial sums are real pairs
            problem = problem._replace(c=problem.c._replace(shape=(problem.m, 2 * problem.n)))
        return self._why_not_split(problem)

    def _why_not(self, problem: Problem, device: Device) -> str | None:
        most = self.most_lanes(problem.a.dtype)
        if self.k_lanes not in POWERS_OF_TWO[: most.bit_length()]:
            return f"k_lanes is {self.k_lanes}; this tile takes a power of two up to {most}"
        if self.uses_mma and not all(has_vectors(x, MMA_LOAD) for x in problem.factors):
            return f"tile {self.tile} needs A and B contiguous along K, in whole steps of 8 bytes"
        return None

    def _why_not_staged(self, problem: Problem, device: Device) -> str | None:
        dtype, most = problem.a.dtype, self.most_lanes(problem.a.dtype)
        if self.turing:
            return "stages=2 needs sm_80 or newer"
        if (self.k_lanes or 1) > most:
            return f"k_lanes is {self.k_lanes}; this tile takes up to {most}"
        if self.uses_mma and dtype is FP32 and problem.precision != Precision.TF32:
            return f"tile {self.tile} rounds to TF32, which needs precision='tf32'"
        if self.uses_mma and dtype.sum_type is FP64 and device.capability < (9, 0):
            return f"tile {self.tile} needs sm_90 or newer for {dtype}"
        if min(each.alignment for each in problem.factors) < dtype.size:
            return f"stages=2 needs A and B aligned to {dtype.size} bytes"
        return None

    def patch_counts(self, problem: Problem) -> tuple[int, int]:
        """Down and across one matrix of an `oriented` problem."""
        return ceil_div(problem.m, self.blk[0]), ceil_div(problem.n, self.blk[1])


def variants_of(dtype: DType) -> list[tuple[int, tuple[int, int, int]]]:
    """The stages and the tile of each."""
    return [(1, x) for x in TILES[dtype.size]] + [(2, x) for x in STAGED_TILES.get(dtype, ())]


def oriented(problem: Problem, is_staged: bool = False) -> Problem:
    """C's rows are contiguous, unless a swap makes the narrow side M, as the tiles expect."""
    problem = with_row_major_c(problem)
    is_worth_it = is_staged or problem.n == 1 or problem.k >= LONG_K
    return swap(problem) if problem.n < problem.m and is_worth_it else problem


def has_vectors(operand: Operand, shape: tuple[int, int]) -> bool:
    """Whether it divides into aligned, contiguous pieces of so many rows and columns."""
    axes = list(zip(shape, operand.shape, operand.strides, strict=True))
    is_whole = all(piece == 1 or (step == 1 and size % piece == 0) for piece, size, step in axes)
    steps = math.gcd(*(step for piece, _, step in axes if piece == 1), *operand.batch_strides)
    alignment = math.gcd(operand.alignment, operand.dtype.bytes(steps))
    return is_whole and alignment >= min(operand.dtype.bytes(math.prod(shape)), VECTOR_BYTES)
