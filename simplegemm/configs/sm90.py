"""Hopper: TMA loads and wgmma."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from ..core.device import KIB, Device
from ..core.dtypes import INT8, promotes
from ..core.problem import Problem, ceil_div
from .base import Config

SCHEDULES = ("cooperative", "pingpong", "cluster_k")
SHARED_MEMORY = 227 * KIB
BARRIER_BYTES = KIB  # the barriers need less, but tiles start on 1 KiB boundaries
MAX_STAGES = 16
MAX_CLUSTER = 8
LEVELLING_SPLITS = 4  # worth trying even past one wave: shorter blocks end more nearly together
MAX_STREAM_K_WAVES = 8  # past this the last wave matters less than the power that stream-K draws
MAX_SUM_REGISTERS = 208  # of a consumer thread's 240


@dataclass(frozen=True, repr=False)
class Sm90(Config):
    """`schedule` says how warpgroups and blocks share the work:

    - "cooperative": persistent blocks; the consumer warpgroups each take rows of one tile.
    - "pingpong": persistent blocks; two consumers take turns with whole tiles, so that one's
      epilogue runs under the other's main loop.
    - "cluster_k": one tile for each cluster of `split_k` blocks, summed in shared memory.
    """

    cluster: tuple[int, int] | None = None  # blocks along M and N that share loads by multicast
    schedule: str | None = None
    stream_k: bool | None = None  # cut the last waves' tiles along K, so no block idles
    unaligned_loads: bool | None = None  # read operands without TMA, in place of a repack

    RUN_TIME_FIELDS: ClassVar[tuple[str, ...]] = ("split_k", "stream_k")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_integers("cluster", 2)
        if self.schedule not in (None, *SCHEDULES):
            raise ValueError(f"schedule is {self.schedule!r}; use one of {SCHEDULES}")
        for name in ("stream_k", "unaligned_loads"):
            if not isinstance(getattr(self, name), bool | None):
                raise TypeError(f"{name} is {getattr(self, name)!r}; it must be True or False")

    @classmethod
    def kernels(cls, device: Device) -> tuple[Config, ...]:
        return KERNELS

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
        return self.is_persistent and super().splits_through_workspace

    @property
    def loads_unaligned(self) -> bool:
        return bool(self.unaligned_loads)

    def required_layout(self, problem: Problem) -> str:
        return problem.layout if problem.a.dtype.size == 2 else "kk"  # wgmma transposes no others

    @property
    def stores_with_tma(self) -> bool:
        return self.is_persistent

    @property
    def multicast(self) -> tuple[int, int]:
        return self.cluster or (1, 1)

    @property
    def uses_stream_k(self) -> bool:
        return bool(self.stream_k)

    @property
    def is_swapped(self) -> bool:
        """wgmma's M is always 64 but its N can be 8, so a short, wide tile computes C.T."""
        return not self.is_persistent and self.blk[0] < self.blk[1]

    @property
    def mma_tile(self) -> tuple[int, int, int]:
        m, n, k = self.blk
        return (n, m, k) if self.is_swapped else (m, n, k)

    @property
    def groups_per_tile(self) -> int:
        """Consumer warpgroups that share one tile."""
        return 1 if self.schedule == "pingpong" or self.mma_tile[0] < 128 else 2

    @property
    def consumers(self) -> int:
        return 2 if self.schedule == "pingpong" else self.groups_per_tile

    @property
    def accumulators(self) -> int:
        """Registers that each consumer thread sums into."""
        return self.blk[0] * self.blk[1] // (128 * self.groups_per_tile)

    def sum_registers(self, is_promoted: bool) -> int:
        """Promotion also holds the short sum of one 64-row block."""
        return self.accumulators + is_promoted * self.mma_tile[1] // 2

    def stage_bytes(self, input_size: int) -> int:
        return (self.blk[0] + self.blk[1]) * self.blk[2] * input_size

    def chunk_columns(self, output_size: int) -> int:
        """A warp stores 16 rows at a time, each up to 128 bytes: the widest swizzle."""
        return math.gcd(self.blk[1], 128 // output_size)

    def store_buffer_bytes(self, output_size: int) -> int:
        """Shared memory for one chunk of every consumer warp."""
        return self.consumers * 64 * self.chunk_columns(output_size) * output_size

    def store_buffers(self, input_size: int, output_size: int) -> int:
        left = SHARED_MEMORY - BARRIER_BYTES - (self.stages or 0) * self.stage_bytes(input_size)
        return left // self.store_buffer_bytes(output_size)

    def blocks_per_sm(self, input_size: int) -> int:
        used = (self.stages or 0) * self.stage_bytes(input_size) + BARRIER_BYTES
        return 2 if not self.is_persistent and used <= SHARED_MEMORY // 2 else 1

    def candidates(self, problem: Problem, device: Device) -> Iterator[Self]:
        fixed = self.fixed
        own = _kernels_for(problem)
        matching = [kernel for kernel in own if self._agrees_with(kernel)]
        for kernel in dict.fromkeys(matching or self._nearest_kernels(own)):
            base = replace(self, **(kernel.fixed | fixed))
            base = base._with_stages(problem)
            for variant in base._run_time_variants(problem, device):
                yield replace(base, **(variant | fixed))

    def _agrees_with(self, kernel: "Sm90") -> bool:
        names = ("tile", "cluster", "schedule", "unaligned_loads")
        return all(getattr(self, name) in (None, getattr(kernel, name)) for name in names)

    def _nearest_kernels(self, own: list["Sm90"]) -> list["Sm90"]:
        """Starting points for a config that is not one of the library's own."""
        if self.tile is None:
            return [replace(kernel, stages=None) for kernel in own]
        return [_kernel(self.tile, schedule) for schedule in SCHEDULES]

    def _with_stages(self, problem: Problem) -> Self:
        if self.stages is not None:
            return self
        room = SHARED_MEMORY - BARRIER_BYTES
        if self.is_persistent:
            room -= 2 * self.consumers * 64 * 128  # two chunks a warp, of any output type
        elif min(self.blk[:2]) <= 64:
            room = SHARED_MEMORY // 2 - BARRIER_BYTES  # the next launch starts beside this one
        stages = room // self.stage_bytes(problem.a.dtype.size)
        return replace(self, stages=max(2, min(stages, MAX_STAGES)))

    def _run_time_variants(self, problem: Problem, device: Device) -> Iterator[dict]:
        yield {"split_k": 1, "stream_k": False}
        if self.is_persistent:
            if self.tile_count(problem) < MAX_STREAM_K_WAVES * device.sms:
                yield {"split_k": 1, "stream_k": True}
            size = self.blocks_per_worker
            splits = self.useful_splits(problem, device.clusters(size) * size)
        else:
            blocks = device.sms * self.blocks_per_sm(problem.a.dtype.size)
            tiles, steps = self.tile_count(problem), ceil_div(problem.k, self.blk[2])
            most = max(blocks // tiles, LEVELLING_SPLITS * (tiles < 2 * blocks))
            splits = list(range(2, min(most, steps, MAX_CLUSTER) + 1))
        for count in splits:
            yield {"split_k": count, "stream_k": False}

    def why_not(self, problem: Problem, device: Device) -> str | None:
        if device.capability != (9, 0):
            return f"wgmma exists only on Hopper (sm_90), and {device.name} is {device.target}"
        return (
            self._why_not_tile(problem)
            or self._why_not_schedule(problem)
            or self._why_not_memory(problem)
            or self._why_not_split(problem)
        )

    def _why_not_tile(self, problem: Problem) -> str | None:
        m, n, k = self.mma_tile
        is_narrow = not (self.is_persistent or self.unaligned_loads or problem.a.dtype == INT8)
        n_step = 8 if is_narrow else 16
        if m not in (64, 128, 256) or n % n_step or n > 256:
            return (
                f"tile {self.tile} needs an M of 64, 128 or 256 "
                f"and an N up to 256 in steps of {n_step}"
            )
        if k * problem.a.dtype.size not in (64, 128, 256, 512):
            return f"tile {self.tile} needs a K of 64, 128, 256 or 512 bytes"
        needed = self.sum_registers(promotes(problem.a.dtype, problem.precision))
        if self.is_persistent and not self.splits_through_workspace:
            needed = max(needed, self.accumulators + _epilogue_registers(problem))
        limit = MAX_SUM_REGISTERS if self.is_persistent else 128
        if needed > limit:
            return f"tile {self.tile} and this epilogue need {needed} registers; {limit} fit"
        return None

    def _why_not_schedule(self, problem: Problem) -> str | None:
        if self.stream_k and (self.split_k != 1 or not self.is_persistent):
            return "stream_k needs split_k=1 and a persistent schedule"
        if self.cluster not in ((1, 1), (2, 1), (1, 2), (2, 2)):
            return f"cluster {self.cluster} must be 1 or 2 blocks each way"
        if not self.is_persistent and self.cluster != (1, 1):
            return "the cluster_k schedule uses its cluster for split_k, so cluster must be (1, 1)"
        if not self.is_persistent and (self.split_k or 1) > MAX_CLUSTER:
            return f"split_k={self.split_k} is more than the {MAX_CLUSTER} blocks of a cluster"
        if self.unaligned_loads:
            if self.is_persistent or self.blk[2] * problem.a.dtype.size < 128:
                return "unaligned_loads needs the cluster_k schedule and a tile K of 128 bytes up"
            if problem.a.dtype.size > 2 or problem.precision == "fp16x3":
                return "unaligned_loads takes only 8- and 16-bit operands"
            if problem.layout != "kk" or not problem.a.strides[1] == problem.b.strides[1] == 1:
                return "unaligned_loads needs A and B contiguous along K"
        return None

    def _why_not_memory(self, problem: Problem) -> str | None:
        if not 2 <= (self.stages or 0) <= MAX_STAGES:
            return f"stages is {self.stages}; it must be 2 to {MAX_STAGES}"
        needed = (self.stages or 0) * self.stage_bytes(problem.a.dtype.size) + BARRIER_BYTES
        if self.is_persistent:
            needed += self.store_buffer_bytes(
                4 if self.splits_through_workspace else problem.c.dtype.size
            )
        if needed > SHARED_MEMORY:
            return (
                f"{self.stages} stages of tile {self.tile} need {ceil_div(needed, KIB)} KiB of "
                f"shared memory; Hopper has {SHARED_MEMORY // KIB} KiB"
            )
        return None


def _epilogue_registers(problem: Problem) -> int:
    has_bias, activates = problem.bias is not None, problem.activation is not None
    return 32 * problem.reads_c + 16 * problem.is_scaled + 8 * has_bias + 8 * activates


def _kernel(
    tile: tuple[int, int, int],
    schedule: str,
    cluster: tuple[int, int] = (1, 1),
    stages: int | None = None,
    unaligned_loads: bool = False,
) -> Sm90:
    return Sm90(tile, stages, cluster=cluster, schedule=schedule, unaligned_loads=unaligned_loads)


# Tiles are those of 16-bit inputs; other types keep the same bytes of K.
_FEW_TILES = (
    _kernel((16, 64, 128), "cluster_k"),
    _kernel((32, 64, 128), "cluster_k"),
    _kernel((64, 16, 128), "cluster_k"),
    _kernel((64, 64, 128), "cluster_k", stages=7),
    _kernel((128, 64, 64), "cluster_k", stages=8),
    _kernel((16, 64, 128), "cluster_k", stages=3, unaligned_loads=True),
)
KERNELS = (
    _kernel((128, 256, 64), "cooperative"),
    _kernel((128, 256, 64), "cooperative", (2, 1)),
    _kernel((128, 208, 64), "cooperative"),
    _kernel((128, 192, 64), "pingpong", stages=5),
    _kernel((128, 192, 64), "pingpong", (2, 1), stages=5),
    _kernel((128, 160, 64), "pingpong"),
    _kernel((128, 128, 64), "pingpong"),
    _kernel((128, 128, 64), "pingpong", (2, 2)),
    _kernel((128, 112, 64), "pingpong", (2, 1)),
    _kernel((64, 192, 64), "pingpong"),
    _kernel((64, 128, 64), "pingpong"),
    _kernel((64, 64, 128), "pingpong"),
    _kernel((64, 64, 64), "pingpong"),
    _kernel((64, 32, 128), "pingpong"),
    *_FEW_TILES,
)
# Promotion leaves the tensor cores idle unless two warpgroups work at once.
PROMOTING_KERNELS = (
    _kernel((256, 128, 64), "cooperative"),
    _kernel((128, 128, 64), "cooperative"),
    _kernel((128, 64, 64), "cooperative"),
    *_FEW_TILES,
)


def _kernels_for(problem: Problem) -> list[Sm90]:
    dtype = problem.a.dtype
    kernels = PROMOTING_KERNELS if promotes(dtype, problem.precision) else KERNELS
    return [replace(each, tile=(*each.blk[:2], 2 * each.blk[2] // dtype.size)) for each in kernels]
