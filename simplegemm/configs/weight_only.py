"""The kernel that widens a quantized weight in registers, on every GPU since Ampere."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

from ..core.device import KIB, SHARED_MEMORY, Device
from ..core.dtypes import BF16
from ..core.operand import Operand
from ..core.packing import K_STEP, STRIP_ROWS, Packing
from ..core.problem import VECTOR_BYTES, Problem, ceil_div
from .base import Config, Partition
from .mma import REGISTERS_PER_SM, RESERVED_BYTES
from .sm80 import Sm80
from .sm89 import Sm89
from .sm90 import MAX_CLUSTER, Sm90

# For each weight. Past this, the 16-bit kernel repays a dequantized copy: without wgmma, with it,
# and with it when both the widening and the stores are the quick ones.
MAX_ROWS, MAX_HOPPER_ROWS, MAX_QUICK_ROWS = 640, 2048, 8192
SUMS_PADDING = 4  # after each token's sums in shared memory, which spreads them over the banks
MIN_STAGES, MAX_STAGES = 2, 8
MAX_STREAM_K_SPLITS = 4
BARRIER_BYTES = KIB  # the barriers need less, but the activations start on a 1 KiB boundary
TMA_ALIGNMENT = 128  # in shared memory
SPLITS = (*range(1, 9), 10, 12, 16, 24, 32)
MAX_ACCUMULATORS = 128
OTHER_REGISTERS = {4: 96, 8: 80}  # of a thread, by the warps of a block
TOKENS, ROWS = (8, 16, 32, 64, 128, 192), (32, 64, 128, 256)
USUAL_PACKING = Packing("int4", K_STEP, BF16)


class Tiling(NamedTuple):
    tokens: int
    rows: int
    warps: int
    sliced_k: int = 1
    stages: int | None = None  # as measured for USUAL_PACKING. None: by the GPU's shared memory.


TILINGS = (
    *(Tiling(tokens, 32, 4, 4) for tokens in (8, 16)),
    *(Tiling(tokens, 128, 4) for tokens in (8, 16, 32, 64)),
    Tiling(64, 256, 8),
)
HOPPER_TILINGS = (
    # The fifth stage keeps a third block off an SM. Blocks that start while the kernel before still
    # runs fill up its few idle SMs, and those SMs then finish last.
    Tiling(8, 32, 8, 4, 5),
    Tiling(16, 32, 8, 4, 4),
    *(
        Tiling(tokens, *rest)
        for tokens in (8, 16)
        for rest in ((64, 8, 4, 3), (64, 4, 1, 6), (128, 8, 2, 4), (256, 8, 1, 5))
    ),
    Tiling(32, 64, 8, 2, 4),
    Tiling(32, 64, 4, 1, 5),
    Tiling(32, 128, 4, 1, 4),
    Tiling(64, 64, 4, 1, 5),
    Tiling(64, 128, 4, 1, 4),
    Tiling(64, 128, 8, 1, 4),
    Tiling(64, 256, 8, 1, 6),
    Tiling(128, 64, 8, 2, 3),
    Tiling(128, 128, 8, 1, 5),
    Tiling(128, 256, 8, 1, 4),
    Tiling(192, 128, 8, 1, 3),
)


@dataclass(frozen=True, repr=False)
class WeightOnly(Config):
    """`tile` is (tokens, rows of the weight, 128). With a gate, half of the rows are the gate's."""

    warps: int | None = None
    tma: bool | None = None  # Hopper's TMA and wgmma, in place of cp.async and mma.sync
    in_cluster: bool | None = None  # the splits of K add up in shared memory, with no second launch
    sliced_k: int | None = None  # teams of warps, which take the steps of K in turn
    stream_k: bool | None = None  # the last tiles are cut along K, so that no SM is left idle

    RUN_TIME_FIELDS: ClassVar[tuple[str, ...]] = ("split_k", "in_cluster", "stream_k")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_integers("warps")
        self._check_integers("sliced_k")
        self._check_flags("tma", "in_cluster", "stream_k")

    @property
    def kernel_class(self) -> str:
        return "weight_only.hopper.TmaKernel" if self.tma else "weight_only.ampere.AsyncCopyKernel"

    @property
    def uses_wgmma(self) -> bool:
        """With few tokens for each strip, mma.sync keeps up with memory and never waits."""
        has_tokens = self.blk[0] >= 16 * min(self.strips, 2)
        return bool(self.tma) and self.team_warps % 4 == 0 and has_tokens

    @property
    def slices(self) -> int:
        return self.sliced_k or 1

    @property
    def team_warps(self) -> int:
        return (self.warps or 1) // self.slices

    @property
    def strips(self) -> int:
        """Of a warp."""
        return self.blk[1] // STRIP_ROWS * self.slices // (self.warps or 1)

    @property
    def all_stages(self) -> int:
        return (self.stages or 0) * self.slices

    @property
    def moves_registers(self) -> bool:
        """From the producer, which is then a whole warpgroup, to the consumers."""
        return bool(self.tma) and self.warps == 8 and self.accumulators > 64

    @property
    def threads(self) -> int:
        return 32 * ((self.warps or 0) + (4 if self.moves_registers else bool(self.tma)))

    @property
    def splits_through_workspace(self) -> bool:
        return not (self.in_cluster or self.stream_k) and super().splits_through_workspace

    @property
    def can_stream_k(self) -> bool:
        return self.uses_wgmma and self.slices == 1

    @cached_property
    def partition(self) -> Partition:
        return Partition(self.blk, stream_k=bool(self.stream_k))

    def stores_registers(self, problem: Problem) -> bool:
        """Whether the sums go straight to C, and not through shared memory."""
        is_summed = self.slices == 1 and bool(self.stream_k or self.split_k == 1)
        return is_summed and _has_short_epilogue(problem)

    def can_read(self, operand: Operand) -> bool:
        return bool(operand.packing) or operand.is_aligned

    def required_layout(self, problem: Problem) -> str:
        return "kk"

    def stage_bytes(self, packing: Packing, weights: int) -> int:
        tokens, rows, _ = self.blk
        groups = max(rows * packing.groups_per_step, weights * TMA_ALIGNMENT)
        codes = rows * K_STEP * packing.bits // 8
        return 2 * tokens * K_STEP + codes + groups * (packing.scales.size + packing.has_zeros)

    @property
    def sums_bytes(self) -> int:
        return 4 * self.slices * self.blk[0] * (self.blk[1] + SUMS_PADDING)

    def shared_bytes(self, packing: Packing, weights: int) -> int:
        """The sums take the stages' place."""
        stages = self.all_stages * self.stage_bytes(packing, weights)
        return max(stages + VECTOR_BYTES, self.sums_bytes) + BARRIER_BYTES

    @property
    def accumulators(self) -> int:
        return self.blk[0] // 2 * self.strips

    @property
    def blocks_by_registers(self) -> int:
        registers = self.threads * (self.accumulators + OTHER_REGISTERS[self.warps or 4])
        return max(1, REGISTERS_PER_SM // registers)

    def blocks_per_sm(self, packing: Packing, weights: int, device: Device) -> int:
        used = self.shared_bytes(packing, weights) + RESERVED_BYTES
        by_memory = (device.shared_memory + RESERVED_BYTES) // used
        return max(1, min(by_memory, self.blocks_by_registers))

    def candidates(self, problem: Problem, device: Device) -> Iterator[Self]:
        packing, weights = problem.b.packing, count_weights(problem)
        if packing is None:
            yield self
            return
        # A row's bits must not depend on M, so one instruction serves every M.
        usual = device.capability == (9, 0) and not problem.batch_invariant
        tma = usual if self.tma is None else self.tma
        for tokens, rows, warps, slices, stages in self._tilings(tma):
            tile = self.tile or (tokens, rows, K_STEP)
            kernel = replace(self, tile=tile, tma=tma, warps=warps, sliced_k=slices)
            if not kernel._why_not_tile(weights):
                stages = self.stages or kernel._stages(stages, packing, weights, device)
            yield from self._launches(replace(kernel, stages=stages), problem, device)

    def _tilings(self, tma: bool) -> list[Tiling]:
        """The listed ones that keep this config's fields, or else one that is made of those."""
        listed = HOPPER_TILINGS if tma else TILINGS
        if self.tile:
            listed = tuple(each for each in listed if each[:2] == self.tile[:2])
        kept = [
            each
            for each in listed
            if self.warps in (None, each.warps) and self.sliced_k in (None, each.sliced_k)
        ]
        tokens, rows, _ = self.tile or (16, 128, K_STEP)
        warps = self.warps or (8 if tokens * rows > 64 * 128 else 4)
        return kept or [Tiling(tokens, rows, warps, self.slices)]

    def _launches(self, kernel: Self, problem: Problem, device: Device) -> Iterator[Self]:
        """The ways to share K among its blocks."""
        steps, tiles = ceil_div(problem.k, K_STEP), max(kernel.tile_count(problem), 1)
        most = min(ceil_div(steps, 2 * kernel.slices), 8 * device.sms // tiles)
        useful = [count for count in SPLITS if count <= max(most, 1)]
        for splits in [self.split_k] if self.split_k else useful:
            # The sums meet in a cluster, in workspace, or as those of stream-K do.
            ways = [(True, False)] * (bool(kernel.tma) and 1 < splits <= MAX_CLUSTER)
            ways += [(False, False)] * (not ways or bool(self.split_k))
            ways += [(False, True)] * (kernel.can_stream_k and splits <= MAX_STREAM_K_SPLITS)
            given = (self.in_cluster, self.stream_k)
            kept = [x for x in ways if given[0] in (None, x[0]) and given[1] in (None, x[1])]
            for in_cluster, stream_k in kept or [(bool(given[0]), bool(given[1]))]:
                yield replace(kernel, split_k=splits, in_cluster=in_cluster, stream_k=stream_k)

    def _stages(self, usual: int | None, packing: Packing, weights: int, device: Device) -> int:
        """In as many bytes as the usual ones, or else for as many blocks on an SM as leave each
        enough, so that one loads while one starts.
        """
        size = self.slices * self.stage_bytes(packing, weights)
        for blocks in range(1 if usual else min(self.blocks_by_registers, 3), 0, -1):
            room = (device.shared_memory + RESERVED_BYTES) // blocks - RESERVED_BYTES
            stages = (room - BARRIER_BYTES - VECTOR_BYTES) // size
            if stages > MIN_STAGES + 1:
                break
        if usual:
            usual_bytes = usual * self.slices * self.stage_bytes(USUAL_PACKING, weights)
            stages = min(stages, round(usual_bytes / size))
        return max(MIN_STAGES, min(stages, MAX_STAGES))

    def why_not(self, problem: Problem, device: Device) -> str | None:
        packing, weights = problem.b.packing, count_weights(problem)
        if packing is None:
            return "it multiplies only a Quantized weight"
        if device.capability < (8, 0) or device.capability not in SHARED_MEMORY:
            return f"it runs on sm_80 to sm_121, and {device.name} is {device.target}"
        if self.tma and device.capability != (9, 0):
            return f"tma needs Hopper (sm_90), and {device.name} is {device.target}"
        if self.in_cluster and not (self.tma and (self.split_k or 1) <= MAX_CLUSTER):
            return f"in_cluster needs tma, and a split_k of {MAX_CLUSTER} at most"
        if reason := self._why_not_tile(weights):
            return reason
        if not MIN_STAGES <= (self.stages or 0) <= MAX_STAGES:
            return f"stages is {self.stages}; it must be {MIN_STAGES} to {MAX_STAGES}"
        if self.stream_k and (self.in_cluster or problem.groups or not self.can_stream_k):
            return "stream_k needs tma and 32 tokens, and no groups, in_cluster or sliced_k"
        if self.stream_k and not self.stores_registers(problem):
            return "stream_k needs an aligned C, and no epilogue but alpha, a bias or B's scale"
        if problem.batch_invariant and (self.stream_k or self.slices > 1):
            return "batch_invariant needs each warp to sum the whole of K"
        needed, room = self.shared_bytes(packing, weights), device.shared_memory
        reason = self._why_not_shared_memory(needed, room, device.name)
        return reason or self._why_not_split(problem)

    def _why_not_tile(self, weights: int) -> str | None:
        tokens, rows, k = self.blk
        if tokens not in TOKENS or rows not in ROWS or k != K_STEP:
            return (
                f"tile {self.tile} needs an M from {TOKENS}, an N from {ROWS} and a K of {K_STEP}"
            )
        if self.warps not in (4, 8):
            return f"warps is {self.warps}; it must be 4 or 8"
        if self.slices not in (counts := (1, 2, 4) if self.tma else (1, self.warps)):
            return f"sliced_k is {self.sliced_k}; it must be one of {counts}"
        if not weights <= self.strips <= 4:
            return f"warps is {self.warps}; it must give each 16 to 64 rows of a weight"
        if (needed := self.accumulators) > MAX_ACCUMULATORS:
            return f"tile {self.tile} needs {needed} sums a thread; {MAX_ACCUMULATORS} fit"
        return None


def count_weights(problem: Problem) -> int:
    return 2 if problem.gate else 1


def _has_short_epilogue(problem: Problem) -> bool:
    """One that can be unrolled for all of a thread's sums, and store them in pairs."""
    own, has_pairs = problem.epilogue, problem.c.is_aligned_by_rows and problem.n % 2 == 0
    is_long = problem.reads_c or problem.a.scale or own.activation or own.arrays or own.outputs
    return has_pairs and not is_long


def in_place_of(family: Config, problem: Problem) -> Config:
    """A family with no field fixed gives way to this kernel, unless the rows are many."""
    if not (problem.b.packing and isinstance(family, Sm80 | Sm89 | Sm90)) or family.fixed:
        return family
    rows = problem.m * (1 if any(problem.b.batch_strides) else problem.batch_count)
    packing, most = problem.b.packing, MAX_ROWS
    if isinstance(family, Sm90):
        is_quick = packing.format == "int4" and packing.scales == problem.a.dtype
        is_quick &= _has_short_epilogue(problem) and not (problem.fusion or problem.groups)
        most = MAX_QUICK_ROWS if is_quick else MAX_HOPPER_ROWS
    if rows > most and not problem.batch_invariant:
        return family
    return WeightOnly(tma=None if isinstance(family, Sm90) else False)
