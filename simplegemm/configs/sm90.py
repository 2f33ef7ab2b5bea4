"""Hopper: TMA loads and wgmma."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

from ..core.block_scales import BLOCK
from ..core.device import KIB, Device
from ..core.dtypes import INT8, DType, Precision, promotes
from ..core.epilogue import Terms
from ..core.operand import Operand
from ..core.problem import Problem, ceil_div
from .base import Config, Partition
from .sm90_kernels import Kernel, kernels_for, variants

SCHEDULES = ("cooperative", "pingpong", "cluster_k")
SHARED_MEMORY = 227 * KIB
BARRIER_BYTES = KIB  # the barriers need less, but tiles start on 1 KiB boundaries
MAX_STAGES = 16
MAX_CLUSTER = 8
WGMMA_ROWS = (64, 128, 256)  # of a tile: one or two instructions for each of two warpgroups
PART_COLUMNS = 32  # each width takes its own copy of the main loop's instructions
MAX_SUM_REGISTERS = 208  # of a consumer thread's 240
# A program may spill a few registers, which costs less than a smaller tile or an exposed store.
LEAST_ROOM = TOLERATED_SPILL = 16


@dataclass(frozen=True, repr=False)
class Sm90(Config):
    """`schedule` says how warpgroups and blocks share the work:

    - "cooperative": persistent blocks; the consumer warpgroups each take rows of one tile.
    - "pingpong": persistent blocks; two consumers take turns with whole tiles, so that one's
      epilogue runs under the other's main loop.
    - "cluster_k": one tile for each cluster of `split_k` blocks, summed in shared memory.

    wgmma's M is always 64 but its N steps by 8, so a tile of any other height computes C.T.
    """

    # Blocks along M and N that share loads by multicast, and optionally blocks that split K.
    cluster: tuple[int, ...] | None = None
    schedule: str | None = None
    # Cut the last waves' tiles along K, so no block idles. With `split_k`, into equal parts.
    stream_k: bool | None = None
    unaligned_loads: bool | None = None  # read operands without TMA, in place of a repack

    RUN_TIME_FIELDS: ClassVar[tuple[str, ...]] = ("split_k", "stream_k", "cluster")

    def __post_init__(self) -> None:
        super().__post_init__()
        has_depth = isinstance(self.cluster, tuple | list) and len(self.cluster) == 3
        self._check_integers("cluster", 2 + has_depth)
        if self.schedule not in (None, *SCHEDULES):
            raise ValueError(f"schedule is {self.schedule!r}; use one of {SCHEDULES}")
        self._check_flags("stream_k", "unaligned_loads")

    @property
    def kernel_class(self) -> str:
        if self.is_persistent:
            return "wgmma.persistent.PersistentKernel"
        return "wgmma.cluster_k.ClusterKKernel"

    @property
    def is_persistent(self) -> bool:
        return self.schedule != "cluster_k"

    @property
    def splits_through_workspace(self) -> bool:
        return self.is_persistent and not self.stream_k and super().splits_through_workspace

    @cached_property
    def partition(self) -> Partition:
        if not self.is_persistent:
            return Partition(self.blk)
        rows, columns, splits = (*(self.cluster or (1, 1)), 1)[:3]
        multicast = (columns, rows) if self.is_swapped else (rows, columns)
        return Partition(
            self.mma_tile, multicast, splits, True, bool(self.stream_k), self.is_swapped
        )

    def can_read(self, operand: Operand) -> bool:
        return operand.is_aligned or bool(self.unaligned_loads)

    def required_layout(self, problem: Problem) -> str:
        """wgmma transposes only 16-bit operands."""
        return problem.layout_for_groups if problem.a.dtype.size == 2 else "kk"

    @cached_property
    def is_swapped(self) -> bool:
        return self.blk[0] not in WGMMA_ROWS if self.is_persistent else self.blk[0] < self.blk[1]

    @cached_property
    def mma_tile(self) -> tuple[int, int, int]:
        m, n, k = self.blk
        return (n, m, k) if self.is_swapped else (m, n, k)

    @cached_property
    def groups_per_tile(self) -> int:
        """Consumer warpgroups that share one tile."""
        return 1 if self.schedule == "pingpong" or self.mma_tile[0] < 128 else 2

    @property
    def consumers(self) -> int:
        return 2 if self.schedule == "pingpong" else self.groups_per_tile

    @cached_property
    def accumulators(self) -> int:
        """Registers that each consumer thread sums into."""
        return self.blk[0] * self.blk[1] // (128 * self.groups_per_tile)

    def registers(self, is_promoted: bool, terms: Terms, held: DType | None = None) -> int:
        """That a consumer thread needs for values, if it holds a rounded tile of type `held`.

        The main loop's short sum of one 64-row block is dead by the epilogue, and an old C loads
        into the held tile.
        """
        old_c, activation = (16, 16) if held else (32, 8)
        epilogue = old_c * terms.reads_c + activation * bool(terms.activation)
        epilogue += 8 * len(terms.vectors + terms.gate_vectors)
        if fusion := terms.fusion:
            epilogue += activation + 8 * len(fusion.outputs + fusion.arrays)
            epilogue += 8 * len(fusion.matrices[bool(held) :])
        waiting = held.bytes(self.accumulators >> terms.is_gated) // 4 if held else 0
        room = MAX_SUM_REGISTERS - self.accumulators - waiting
        if fusion and LEAST_ROOM <= room < epilogue <= room + TOLERATED_SPILL:
            epilogue = room
        return self.accumulators + waiting + max(is_promoted * self.mma_tile[1] // 2, epilogue)

    def stage_bytes(self, a: DType, b: DType) -> int:
        m, n, k = self.blk
        return a.bytes(m * k) + b.bytes(n * k)

    def as_stored(self, terms: Terms) -> Self:
        """With the tile of C. Half of a gated tile's columns are the gate's."""
        m, n, k = self.blk
        return replace(self, tile=(m, n // 2, k)) if terms.is_gated else self

    def chunk_shape(self, output_size: int) -> tuple[int, int]:
        """The part of wgmma's tile in one TMA store. Its rows of C have up to 128 bytes."""
        if self.is_swapped:
            return 64, math.gcd(self.mma_tile[1], 32)
        return 16, math.gcd(self.mma_tile[1], 128 // output_size)

    def part_size(self, dtype: DType, precision: Precision) -> int | None:
        """A persistent tile loads and multiplies a group's rows in parts of so many, if it can."""
        size = PART_COLUMNS if self.is_swapped else WGMMA_ROWS[0]
        has_parts = self.is_persistent and self.blk[0] > size and self.blk[0] % size == 0
        return size if has_parts and not promotes(dtype, precision) else None

    def chunk_count(self, output_size: int) -> int:
        """For each warp."""
        return 2 * self.accumulators // self.chunk_shape(output_size)[1]

    def store_buffer_bytes(self, output_size: int) -> int:
        """Shared memory for one chunk of every consumer warp."""
        return self.consumers * 64 * self.chunk_shape(output_size)[1] * output_size

    def scale_bytes(self, precision: Precision) -> int:
        """Of a stage's block scales: one for each row of A, and at most for each 8 of B."""
        m, n, k = self.blk
        return 4 * (k // BLOCK) * (m + n // 8 + 2) * (precision == Precision.BLOCKS)

    def room_for_stores(self, a: DType, b: DType, precision: Precision) -> int:
        stage = self.stage_bytes(a, b) + self.scale_bytes(precision)
        return SHARED_MEMORY - BARRIER_BYTES - (self.stages or 0) * stage

    def blocks_per_sm(self, a: DType, b: DType) -> int:
        used = (self.stages or 0) * self.stage_bytes(a, b) + BARRIER_BYTES
        return 2 if not self.is_persistent and used <= SHARED_MEMORY // 2 else 1

    def candidates(self, problem: Problem, device: Device) -> Iterator[Self]:
        """They depend on the problem's types and layout, but not on its sizes."""
        fixed, own = self.fixed, kernels_for(problem)
        launch = {name: fixed[name] for name in self.RUN_TIME_FIELDS if name in fixed}
        matching = [kernel for kernel in own if self._agrees_with(kernel)]
        is_long = (fusion := problem.fusion) and fusion.is_long
        if is_long and not promotes(problem.a.dtype, problem.precision):
            matching = list(filter(_suits_long_epilogue, matching)) or matching
        for kernel in matching or self._nearest_kernels(own):
            base = replace(self, **(kernel._asdict() | fixed))._with_stages(problem)
            for variant in dict.fromkeys(each._replace(**launch) for each in variants(kernel)):
                yield replace(base, **variant._asdict())

    def _agrees_with(self, kernel: Kernel) -> bool:
        names = ("tile", "schedule", "unaligned_loads")
        return all(getattr(self, name) in (None, getattr(kernel, name)) for name in names)

    def _nearest_kernels(self, own: list[Kernel]) -> list[Kernel]:
        """Starting points for a config that is not one of the library's own."""
        if self.tile is None:
            return [kernel._replace(stages=None) for kernel in own]
        return [Kernel(self.tile, schedule) for schedule in SCHEDULES]

    def _with_stages(self, problem: Problem) -> Self:
        if self.stages is not None:
            return self
        room = SHARED_MEMORY - BARRIER_BYTES
        if self.is_persistent:  # two chunks a warp, of any output type
            room -= 2 * self.consumers * 64 * (64 if self.is_swapped else 128)
        elif min(self.blk[:2]) <= 64:
            room = SHARED_MEMORY // 2 - BARRIER_BYTES  # the next launch starts beside this one
        # In the persistent kernel, block scales take the room of a second chunk.
        scales = 0 if self.is_persistent else self.scale_bytes(problem.precision)
        stages = room // (self.stage_bytes(problem.a.dtype, problem.b.dtype) + scales)
        return replace(self, stages=max(2, min(stages, MAX_STAGES)))

    def why_not(self, problem: Problem, device: Device) -> str | None:
        return self.why_not_at_any_size(problem, device) or self._why_not_split(problem)

    def why_not_at_this_size(self, problem: Problem, device: Device) -> str | None:
        return self._why_not_split(problem)

    def why_not_at_any_size(self, problem: Problem, device: Device) -> str | None:
        if device.capability != (9, 0):
            return f"wgmma exists only on Hopper (sm_90), and {device.name} is {device.target}"
        return (
            self._why_not_tile(problem)
            or self._why_not_schedule(problem)
            or self._why_not_fused(problem)
            or self._why_not_memory(problem)
        )

    def _why_not_tile(self, problem: Problem) -> str | None:
        m, n, k = self.mma_tile
        n_step = 16 if self.is_persistent or self.unaligned_loads or problem.a.dtype == INT8 else 8
        if m not in WGMMA_ROWS or n % n_step or n > 256:
            return (
                f"tile {self.tile} needs an M of 64, 128 or 256 "
                f"and an N up to 256 in steps of {n_step}, or the other way round"
            )
        if k * problem.a.dtype.size not in (64, 128, 256, 512):
            return f"tile {self.tile} needs a K of 64, 128, 256 or 512 bytes"
        is_plain = self.splits_through_workspace or not self.is_persistent
        terms = Terms() if is_plain else problem.terms
        needed = self.registers(promotes(problem.a.dtype, problem.precision), terms)
        if needed > (limit := MAX_SUM_REGISTERS if self.is_persistent else 128):
            return f"tile {self.tile} and this epilogue need {needed} registers; {limit} fit"
        if self.is_swapped and problem.batch_invariant and problem.precision == Precision.FP16X3:
            return f"tile {self.tile} computes C.T, which changes the order of fp16x3's products"
        if self.partition.transposes and (
            is_plain or terms.reads_c or terms.unaligned_c or problem.c.dtype.bits != 16
        ):
            return (
                f"tile {self.tile} computes C.T: it needs an aligned 16-bit C, no beta or split_k"
            )
        return None

    def _why_not_schedule(self, problem: Problem) -> str | None:
        splits, partition = self.split_k or 1, self.partition
        if self.stream_k and not self.is_persistent:
            return "stream_k needs a persistent schedule"
        if problem.batch_invariant and (self.stream_k or splits * partition.cluster_splits > 1):
            return "batch_invariant needs each block to sum the whole of K"
        if not self.is_persistent and self.cluster != (1, 1):
            return "the cluster_k schedule uses its cluster for split_k, so cluster must be (1, 1)"
        if partition.sharers * partition.cluster_splits > MAX_CLUSTER:
            return f"cluster {self.cluster} must have {MAX_CLUSTER} blocks at most"
        if partition.cluster_splits > 1 and (splits > 1 or self.stream_k):
            return f"cluster {self.cluster} splits K, so it takes no split_k or stream_k"
        if not self.is_persistent and splits > MAX_CLUSTER:
            return f"split_k={self.split_k} is more than the {MAX_CLUSTER} blocks of a cluster"
        if self.unaligned_loads:
            if self.is_persistent or self.blk[2] * problem.a.dtype.size < 128:
                return "unaligned_loads needs the cluster_k schedule and a tile K of 128 bytes up"
            if problem.a.dtype.size > 2 or problem.precision == Precision.FP16X3:
                return "unaligned_loads takes only 8- and 16-bit operands"
            if problem.layout != "kk" or not problem.a.strides[1] == problem.b.strides[1] == 1:
                return "unaligned_loads needs A and B contiguous along K"
        return None

    def _why_not_fused(self, problem: Problem) -> str | None:
        fusion, partition = problem.fusion, self.partition
        if problem.precision == Precision.BLOCKS and (
            self.unaligned_loads or partition.transposes or self.blk[2] < BLOCK
        ):
            return "block scales need a tile K of 128 or more, TMA, and no persistent tile of C.T"
        if (problem.gate or problem.groups) and self.unaligned_loads:
            return "unaligned_loads takes no gate or groups"
        if problem.gate and self.blk[1] % (step := 32 if self.is_persistent else 16):
            return f"a gated tile needs an N in steps of {step}, and {self.tile} has none"
        if fusion and self.is_persistent and not self.splits_through_workspace:
            if partition.transposes and (fusion.is_long or fusion.matrices):
                return (
                    f"tile {self.tile} computes C.T, which takes no gate, matrix or second result"
                )
            if partition.cluster_splits > 1 and fusion.is_long:
                return f"cluster {self.cluster} splits K, which takes no gate or second result"
        if groups := problem.groups:
            splits = partition.cluster_splits > 1 or (groups.axis == "k" and self.split_k != 1)
            if splits or self.stream_k:
                return "groups take no stream_k, and split_k only for rows on cluster_k"
            if groups.axis == "k" and problem.a.dtype.size != 2:
                return "wgmma takes groups along K only for 16-bit operands"
        return None

    def _why_not_memory(self, problem: Problem) -> str | None:
        if not 2 <= (self.stages or 0) <= MAX_STAGES:
            return f"stages is {self.stages}; it must be 2 to {MAX_STAGES}"
        stages = (self.stages or 0) * self.stage_bytes(problem.a.dtype, problem.b.dtype)
        widest = max(each.dtype.size for each in problem.results)
        output_size = 4 if self.splits_through_workspace else widest
        needed = stages + BARRIER_BYTES + self.is_persistent * self.store_buffer_bytes(output_size)
        needed += (self.stages or 0) * self.scale_bytes(problem.precision)
        if reason := self._why_not_shared_memory(needed, SHARED_MEMORY, "Hopper"):
            return reason
        splits, chunks = self.partition.cluster_splits, self.chunk_count(output_size)
        sent = (splits - 1) * ceil_div(chunks, splits) * 4 * self.blk[0] * self.blk[1] // chunks
        if splits > 1 and sent > stages:
            return f"the stages have no room for the sums that cluster {self.cluster} exchanges"
        return None


def _suits_long_epilogue(kernel: Kernel) -> bool:
    """A cooperative tile's epilogue idles the tensor cores, and odd widths make narrow stores."""
    return kernel.schedule != "cooperative" and (kernel.tile[1] < 64 or kernel.tile[1] % 64 == 0)
