"""The CUDA-core kernel: exact fp32 on every family, and fp64 where tensor cores lack it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from ..core.device import KIB, SHARED_MEMORY, Device
from ..core.dtypes import FP32, FP64
from ..core.problem import VECTOR_BYTES, Problem
from .base import Config
from .sm90 import MAX_CLUSTER

LANES = (4, 8)  # of a warp, along M and N
STAGES = 2  # a step lasts longer than a load's latency, so more would hide nothing
TILE_SIDES = (16, 32, 64, 128, 256)
TILE_DEPTH_BYTES = (32, 64, 128)
MAX_THREADS = 512  # on an SM, so that each may have 128 registers
REGISTERS_PER_SM = 2**16
REGISTERS_PER_THREAD = 255
OTHER_REGISTERS = 24  # addresses, counters and the like
MAX_CARRIED_SUMS = 32
SKEW_BYTES = 128  # the most padding that one operand's stage has

# By input size, largest first: each tile, and the sums that one thread keeps of it.
TILINGS: dict[int, dict[tuple[int, int, int], tuple[int, int]]] = {
    4: {
        (128, 256, 8): (8, 16),
        (128, 128, 8): (8, 8),
        (64, 64, 16): (8, 4),
        (16, 128, 32): (4, 4),
    },
    8: {(64, 64, 8): (4, 4), (16, 64, 16): (4, 2)},
}


@dataclass(frozen=True, repr=False)
class Simt(Config):
    """One block for each tile. Each thread adds outer products to its own patch of sums."""

    thread_tile: tuple[int, int] | None = None  # sums along M and N
    sm75: bool | None = None  # run from Turing's PTX, as `Sm75` does

    COPIES_ASYNC: ClassVar[bool] = False  # cp.async cannot transpose a vector

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_integers("thread_tile", 2)
        self._check_flags("sm75")
        object.__setattr__(self, "sm75", self.sm75 or None)

    @property
    def kernel_class(self) -> str:
        return "simt.kernel.SimtKernel"

    @property
    def turing(self) -> bool:
        return bool(self.sm75)

    @property
    def patch(self) -> tuple[int, int]:
        """The thread tile of a complete config."""
        assert self.thread_tile is not None
        return self.thread_tile

    @property
    def threads(self) -> int:
        return self.blk[0] * self.blk[1] // (self.patch[0] * self.patch[1])

    @property
    def carries(self) -> bool:
        """Whether a thread has the registers to sum in blocks, which keeps a long sum accurate."""
        return self.patch[0] * self.patch[1] <= MAX_CARRIED_SUMS

    def stage_bytes(self, input_size: int) -> int:
        return (self.blk[0] + self.blk[1]) * self.blk[2] * input_size + 2 * SKEW_BYTES

    def shared_bytes(self, input_size: int) -> int:
        """The epilogue reuses the stages, for one vector's worth of rows of each thread's sums."""
        return max(
            STAGES * self.stage_bytes(input_size), self.threads * self.patch[1] * VECTOR_BYTES
        )

    def adds_in_cluster(self, problem: Problem, device: Device) -> bool:
        """Whether the splits add their sums in shared memory, so that one launch is enough.

        Clusters are placed less evenly than blocks, which loses once two share an SM.
        """
        splits, sums = self.split_k or 1, FP32.bytes(self.blk[0] * self.blk[1])
        return (
            1 < splits <= MAX_CLUSTER
            and device.capability == (9, 0)
            and problem.a.dtype == FP32
            and not self.turing
            and sums <= self.shared_bytes(FP32.size)
            and self.tile_count(problem) <= device.clusters(splits)
        )

    def registers(self, input_size: int) -> int:
        """About what a thread needs: sums, two sets of fragments and a prefetched tile."""
        rows, columns = self.patch
        prefetched = (self.blk[0] + self.blk[1]) * self.blk[2] // self.threads
        values = rows * columns + 2 * (rows + columns) + prefetched
        return values * input_size // 4 + OTHER_REGISTERS

    def blocks_per_sm(self, input_size: int, shared_memory: int) -> int:
        by_registers = REGISTERS_PER_SM // (self.threads * self.registers(input_size))
        by_memory = (shared_memory + KIB) // (self.shared_bytes(input_size) + KIB)
        return max(1, min(by_registers, by_memory, MAX_THREADS // self.threads))

    def candidates(self, problem: Problem, device: Device) -> Iterator[Self]:
        size = FP64.size if problem.a.dtype == FP64 else FP32.size
        for kernel in self._completions(device, size):
            if problem.batch_invariant and not self.tile and kernel.blk[:2] != (64, 64):
                continue  # tiles differ in the order of their sums
            yield replace(kernel, split_k=self.split_k or 1)
            if self.split_k is None and kernel._why_not_tile(size) is None:
                blocks = device.sms * kernel.blocks_per_sm(size, device.shared_memory)
                for count in kernel.useful_splits(problem, blocks):
                    yield replace(kernel, split_k=count)

    def _completions(self, device: Device, input_size: int) -> Iterator[Self]:
        own = TILINGS[input_size]
        needs_ptx = device.capability < (8, 0) or device.capability not in SHARED_MEMORY
        for tile in [self.tile] if self.tile else own:
            patch = self.thread_tile or own.get(tile) or _patch_for(tile, input_size)
            sm75 = self.sm75 or needs_ptx
            yield replace(
                self, tile=tile, thread_tile=patch, stages=self.stages or STAGES, sm75=sm75
            )

    def why_not(self, problem: Problem, device: Device) -> str | None:
        dtype = problem.a.dtype
        if dtype not in (FP32, FP64) or problem.precision:
            return (
                f"CUDA cores take fp32 and fp64 at full precision, not {problem.precision or dtype}"
            )
        if device.capability < (7, 5):
            return f"it needs sm_75 or newer, and {device.name} is {device.target}"
        return (
            self._why_not_tile(dtype.size)
            or self._why_not_memory(dtype.size, device)
            or self._why_not_split(problem)
        )

    def _why_not_tile(self, input_size: int) -> str | None:
        m, n, k = self.blk
        if m not in TILE_SIDES or n not in TILE_SIDES:
            return f"tile {self.tile} needs an M and an N from {TILE_SIDES}"
        if k * input_size not in TILE_DEPTH_BYTES:
            depths = tuple(depth // input_size for depth in TILE_DEPTH_BYTES)
            return f"tile {self.tile} needs a K from {depths}"
        vector = VECTOR_BYTES // input_size
        for side, sums, lanes in zip((m, n), self.patch, LANES, strict=True):
            if sums % vector or side % (sums * lanes):
                return (
                    f"thread_tile {self.thread_tile} must be multiples of {vector}, and a warp of "
                    f"{LANES[0]} x {LANES[1]} of them must divide tile {self.tile}"
                )
        most = min(MAX_THREADS, min(m, n) * k // vector)  # each loads a vector of both operands
        least = max(m, n) // vector  # together they load a whole column
        if not least <= self.threads <= most:
            return (
                f"thread_tile {self.thread_tile} makes {self.threads} threads of tile {self.tile}, "
                f"which needs at least {least} and has loads for at most {most}"
            )
        limit = min(REGISTERS_PER_THREAD, REGISTERS_PER_SM // self.threads)
        if (needed := self.registers(input_size)) > limit:
            return (
                f"tile {self.tile} with thread_tile {self.thread_tile} needs about {needed} "
                f"registers a thread; {limit} fit"
            )
        return None

    def _why_not_memory(self, input_size: int, device: Device) -> str | None:
        if self.stages != STAGES:
            return f"stages is {self.stages}; loads through registers take exactly {STAGES}"
        room = SHARED_MEMORY[7, 5] if self.turing else device.shared_memory
        owner = "Turing" if self.turing else device.name
        return self._why_not_shared_memory(self.shared_bytes(input_size), room, owner)


def _patch_for(tile: tuple[int, int, int], input_size: int) -> tuple[int, int]:
    """As many sums for each thread as leave the block four warps."""
    vector = VECTOR_BYTES // input_size
    rows = min(max(tile[0] // (2 * LANES[0]), vector), 4 * vector)
    return rows, min(max(tile[1] // (2 * LANES[1]), vector), 2 * vector)
