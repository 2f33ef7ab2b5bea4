"""The kernel that widens a quantized weight in registers, on every GPU since Ampere."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from ..core.device import KIB, SHARED_MEMORY, Device
from ..core.operand import Operand
from ..core.packing import K_STEP, STRIP_ROWS, Packing
from ..core.problem import VECTOR_BYTES, Problem, ceil_div
from .base import Config
from .mma import REGISTERS_PER_SM, RESERVED_BYTES
from .sm80 import Sm80
from .sm89 import Sm89
from .sm90 import MAX_CLUSTER, Sm90

# For each weight, with and without wgmma. Past this, the 16-bit kernel repays a dequantized copy.
MAX_ROWS = {True: 2048, False: 640}
SUMS_PADDING = 4  # after each token's sums in shared memory, which spreads them over the banks
MAX_STAGES = 8
WGMMA_TOKENS = 32  # from here on. With fewer, mma.sync keeps up with memory and never waits.
BARRIER_BYTES = KIB  # the barriers need less, but the activations start on a 1 KiB boundary
TMA_ALIGNMENT = 128  # in shared memory
SPLITS = (*range(1, 9), 10, 12, 16, 24, 32)
MAX_ACCUMULATORS, OTHER_REGISTERS = 128, 96
TOKENS, ROWS = (8, 16, 32, 64, 128), (64, 128, 256)
# Tokens, rows and warps.
TILINGS = ((8, 128, 4), (16, 128, 4), (32, 128, 4), (64, 128, 4), (64, 256, 8))
HOPPER_TILINGS = (*TILINGS, (128, 128, 8), (128, 256, 8))


@dataclass(frozen=True, repr=False)
class WeightOnly(Config):
    """`tile` is (tokens, rows of the weight, 128). With a gate, half of the rows are the gate's."""

    warps: int | None = None
    tma: bool | None = None  # Hopper's TMA and wgmma, in place of cp.async and mma.sync
    in_cluster: bool | None = None  # the splits of K add up in shared memory, with no second launch

    RUN_TIME_FIELDS: ClassVar[tuple[str, ...]] = ("split_k", "in_cluster")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_integers("warps")
        for name in ("tma", "in_cluster"):
            if not isinstance(getattr(self, name), bool | None):
                raise TypeError(f"{name} is {getattr(self, name)!r}; it must be True or False")

    @property
    def kernel_class(self) -> str:
        return "weight_only.kernel.WeightOnlyKernel"

    @property
    def uses_wgmma(self) -> bool:
        return bool(self.tma) and self.blk[0] >= WGMMA_TOKENS

    @property
    def splits_through_workspace(self) -> bool:
        return not self.in_cluster and super().splits_through_workspace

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
    def steps_ahead(self) -> int:
        """That are being loaded. With TMA a refill skips a stage, so it seldom waits for a warp."""
        return (self.stages or 0) - (2 if self.tma else 1)

    @property
    def sums_bytes(self) -> int:
        return 4 * self.blk[0] * (self.blk[1] + SUMS_PADDING)

    def shared_bytes(self, packing: Packing, weights: int) -> int:
        """The sums take the stages' place."""
        stages = (self.stages or 0) * self.stage_bytes(packing, weights)
        return max(stages + VECTOR_BYTES, self.sums_bytes) + BARRIER_BYTES

    @property
    def accumulators(self) -> int:
        return self.blk[0] * self.blk[1] // (32 * (self.warps or 1))

    @property
    def blocks_by_registers(self) -> int:
        registers = 32 * (self.warps or 1) * (self.accumulators + OTHER_REGISTERS)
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
        tilings = HOPPER_TILINGS if tma else TILINGS
        own = {(tokens, rows, K_STEP): warps for tokens, rows, warps in tilings}
        for tile in [self.tile] if self.tile else own:
            kernel = replace(self, tile=tile, tma=tma, warps=self.warps or own.get(tile, 4))
            kernel = replace(kernel, stages=self.stages or kernel._stages(packing, weights, device))
            most = min(
                ceil_div(problem.k, 2 * K_STEP), 8 * device.sms // kernel.tile_count(problem)
            )
            useful = [count for count in SPLITS if count <= max(most, 1)]
            for splits in [self.split_k] if self.split_k else useful:
                ways = (True, False) if tma and splits > 1 else (False,)
                for in_cluster in ways if self.in_cluster is None else [self.in_cluster]:
                    yield replace(kernel, split_k=splits, in_cluster=in_cluster)

    def _stages(self, packing: Packing, weights: int, device: Device) -> int:
        """For as many blocks on an SM as leave each enough, so that one loads while one starts."""
        for blocks in range(min(self.blocks_by_registers, 3), 0, -1):
            room = (device.shared_memory + RESERVED_BYTES) // blocks - RESERVED_BYTES
            stages = (room - BARRIER_BYTES - VECTOR_BYTES) // self.stage_bytes(packing, weights)
            if stages > self._fewest_stages + 1:
                break
        return max(self._fewest_stages, min(stages, MAX_STAGES))

    @property
    def _fewest_stages(self) -> int:
        return 3 if self.tma else 2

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
        if not self._fewest_stages <= (self.stages or 0) <= MAX_STAGES:
            return f"stages is {self.stages}; it must be {self._fewest_stages} to {MAX_STAGES}"
        if reason := self._why_not_tile(weights):
            return reason
        if (needed := self.shared_bytes(packing, weights)) > device.shared_memory:
            return (
                f"{self.stages} stages of tile {self.tile} need {ceil_div(needed, KIB)} KiB of "
                f"shared memory; {device.name} has {device.shared_memory // KIB} KiB"
            )
        return self._why_not_split(problem)

    def _why_not_tile(self, weights: int) -> str | None:
        tokens, rows, k = self.blk
        if tokens not in TOKENS or rows not in ROWS or k != K_STEP:
            return (
                f"tile {self.tile} needs an M from {TOKENS}, an N from {ROWS} and a K of {K_STEP}"
            )
        if self.warps not in (4, 8) or not weights <= rows / STRIP_ROWS / self.warps <= 4:
            return (
                f"warps is {self.warps}; it must be 4 or 8, and give each 16 to 64 rows of a weight"
            )
        if (needed := self.accumulators) > MAX_ACCUMULATORS:
            return f"tile {self.tile} needs {needed} sums a thread; {MAX_ACCUMULATORS} fit"
        return None


def count_weights(problem: Problem) -> int:
    return 2 if problem.gate else 1


def in_place_of(family: Config, problem: Problem) -> Config:
    """A family with no field fixed gives way to this kernel, unless the rows are many."""
    if not (problem.b.packing and isinstance(family, Sm80 | Sm89 | Sm90)) or family.fixed:
        return family
    rows = problem.m * (1 if any(problem.b.batch_strides) else problem.batch_count)
    if rows > MAX_ROWS[isinstance(family, Sm90)] and not problem.batch_invariant:
        return family
    return WeightOnly(tma=None if isinstance(family, Sm90) else False)
