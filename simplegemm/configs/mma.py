"""What the mma.sync families share. A family adds its atoms, its loads and its tiles."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

from ..core.device import KIB, SHARED_MEMORY, Device
from ..core.dtypes import FP16, FP32, DType, Precision
from ..core.problem import VECTOR_BYTES, Problem, ceil_div
from .atom import Atom
from .base import Config

TILE_SIDES = (16, 32, 64, 128, 256)
TILE_DEPTH_BYTES = (64, 128, 256)
STRIP_ROWS = 16
STRIP_PADDING = 8  # elements after each row, which keep eight rows in different banks
MAX_WARPS = 16
MAX_STAGES = 8
REGISTERS_PER_SM = 2**16
REGISTERS_PER_THREAD = 256
OTHER_REGISTERS = 32  # addresses, counters and the like
RESERVED_BYTES = KIB  # of shared memory, that the driver keeps beside each block


class Tiling(NamedTuple):
    """One of a family's kernels. K is in bytes, so that a row serves every input type."""

    m: int
    n: int
    k_bytes: int
    warps: tuple[int, int]


@dataclass(frozen=True, repr=False)
class MmaConfig(Config):
    """One block for each tile. Each of its warps multiplies one rectangle of the tile."""

    warps: tuple[int, int] | None = None  # along M and N

    CAPABILITY: ClassVar[tuple[int, int]]  # of the oldest GPU that runs the family
    ATOMS: ClassVar[dict[DType, tuple[int, int, int]]]  # mma.sync's M, N and K, by input type
    COPIES_ASYNC: ClassVar[bool]  # with cp.async, or else through registers
    SHARED_MEMORY_LIMIT: ClassVar[int | None] = None  # holds on a GPU that has more, too

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_integers("warps", 2)

    @classmethod
    def atom(cls, dtype: DType, precision: Precision, capability: tuple[int, int]) -> Atom:
        if precision == Precision.BLOCKS and dtype not in cls.ATOMS:
            dtype = FP16  # which a lowering copies the operands to
        return Atom(cls.ATOMS[dtype], dtype, precision)

    @classmethod
    def tilings(cls, atom: Atom, shared_memory: int) -> tuple[Tiling, ...]:
        """Largest first, for a GPU that gives a block `shared_memory` bytes."""
        small = (Tiling(64, 64, 128, (2, 2)), Tiling(16, 64, 256, (1, 4)))
        if atom.registers_per_sum > 1:
            return (Tiling(128, 128, 128, (2, 4)), Tiling(64, 128, 128, (1, 4)), *small)
        deep = 128 if shared_memory >= 144 * KIB else 64
        return (Tiling(128, 256, deep, (2, 4)), Tiling(128, 128, 64, (2, 2)), *small)

    @classmethod
    def shared_memory(cls, device: Device) -> int:
        return min(device.shared_memory, cls.SHARED_MEMORY_LIMIT or device.shared_memory)

    @staticmethod
    def swizzle(atom: Atom, line: int, k_major: bool) -> tuple[int, int, int]:
        """CuTe's (bits, base, shift) for lines of `line` elements, 128 bytes at most.

        ldmatrix reads 16 bytes from each of eight lines at once, and a plain load 32 bytes from
        each of four. This puts them in different banks.
        """
        run, shift = (16, 3) if atom.uses_ldmatrix(k_major) else (32, 2)
        elements = run // atom.size
        return (line // elements).bit_length() - 1, elements.bit_length() - 1, shift

    @property
    def kernel_class(self) -> str:
        return "mma.kernel.MmaKernel"

    @property
    def threads(self) -> int:
        assert self.warps is not None
        return 32 * self.warps[0] * self.warps[1]

    @property
    def warp_tile(self) -> tuple[int, int]:
        assert self.warps is not None
        return self.blk[0] // self.warps[0], self.blk[1] // self.warps[1]

    def strip_bytes(self, atom: Atom) -> int:
        """Of the rows that a warp passes to the epilogue at a time."""
        return STRIP_ROWS * (self.warp_tile[1] + STRIP_PADDING) * atom.dtype.sum_type.size

    def stage_bytes(self, atom: Atom) -> int:
        return (self.blk[0] + self.blk[1]) * self.blk[2] * atom.size

    def shared_bytes(self, atom: Atom) -> int:
        """The epilogue's strips reuse the stages."""
        strips = self.threads // 32 * self.strip_bytes(atom)
        return max((self.stages or 0) * self.stage_bytes(atom), strips)

    def registers(self, atom: Atom) -> int:
        """About what a thread needs: sums, two sets of fragments and a prefetched tile."""
        rows, columns = self.warp_tile
        fragments = 2 * (rows + columns) * atom.slice_depth * atom.size // (4 * 32)
        prefetched = 0 if self.COPIES_ASYNC else self.stage_bytes(atom) // (4 * self.threads)
        sums = rows * columns // 32 * atom.registers_per_sum
        return sums + fragments + prefetched + OTHER_REGISTERS

    def blocks_per_sm(self, atom: Atom, device: Device) -> int:
        by_registers = REGISTERS_PER_SM // (self.threads * self.registers(atom))
        used = self.shared_bytes(atom) + RESERVED_BYTES
        return max(1, min(by_registers, (device.shared_memory + RESERVED_BYTES) // used))

    def candidates(self, problem: Problem, device: Device) -> Iterator[Self]:
        if self._why_not_type(problem):
            yield self
            return
        atom = self.atom(problem.a.dtype, problem.precision, device.capability)
        for kernel in self._completions(device, atom):
            if problem.batch_invariant and not self.tile and kernel.blk[2] * atom.size != 128:
                continue  # the last K tile is summed first, so its depth sets the order of the sum
            yield replace(kernel, split_k=self.split_k or 1)
            if self.split_k is None and kernel._why_not_tile(atom) is None:
                blocks = device.sms * kernel.blocks_per_sm(atom, device)
                for count in kernel.useful_splits(problem, blocks):
                    yield replace(kernel, split_k=count)

    def _completions(self, device: Device, atom: Atom) -> Iterator[Self]:
        room = self.shared_memory(device)
        own = {(m, n, k // atom.size): warps for m, n, k, warps in self.tilings(atom, room)}
        for tile in [self.tile] if self.tile else own:
            warps = self.warps or own.get(tile) or _warps_for(tile, atom)
            kernel = replace(self, tile=tile, warps=warps)
            yield replace(kernel, stages=self.stages or kernel._stages_for(room, atom))

    def _stages_for(self, room: int, atom: Atom) -> int:
        if not self.COPIES_ASYNC:
            return 2
        stage = self.stage_bytes(atom)
        # A second block on the SM multiplies while the first one starts or stores.
        half = (room - RESERVED_BYTES) // 2
        if 2 * self.threads * self.registers(atom) <= REGISTERS_PER_SM and 3 * stage <= half:
            room = half
        return max(2, min(room // stage, 4))

    def why_not(self, problem: Problem, device: Device) -> str | None:
        if reason := self._why_not_device(device) or self._why_not_type(problem):
            return reason
        atom = self.atom(problem.a.dtype, problem.precision, device.capability)
        return (
            self._why_not_tile(atom)
            or self._why_not_gate(problem, atom)
            or self._why_not_memory(atom, device)
            or self._why_not_split(problem)
        )

    def _why_not_gate(self, problem: Problem, atom: Atom) -> str | None:
        lines = self.threads * VECTOR_BYTES // (self.blk[2] * atom.size)
        if problem.gate and lines < 8:
            return f"warps {self.warps} are too few to load eight rows of a gated tile at once"
        return None

    def _why_not_device(self, device: Device) -> str | None:
        if device.capability < self.CAPABILITY:
            oldest = "sm_{}{}".format(*self.CAPABILITY)
            return f"it needs {oldest} or newer, and {device.name} is {device.target}"
        if device.capability not in SHARED_MEMORY and not self.turing:
            return f"simplegemm cannot compile for {device.target}; Sm75() runs there, from PTX"
        return None

    def _why_not_type(self, problem: Problem) -> str | None:
        dtype, precision = problem.a.dtype, problem.precision
        wanted = precision if precision in ("tf32", "fp16x3") else dtype.name
        supported = ["tf32" if each == FP32 else each.name for each in self.ATOMS]
        supported += ["fp16x3"] * self.COPIES_ASYNC  # a prefetch leaves it no registers
        if wanted in supported or precision == Precision.BLOCKS:
            return None
        family = type(self).__name__
        return f"{family} has no {wanted} on tensor cores, only {', '.join(supported)}"

    def _why_not_tile(self, atom: Atom) -> str | None:
        m, n, k = self.blk
        if m not in TILE_SIDES or n not in TILE_SIDES:
            return f"tile {self.tile} needs an M and an N from {TILE_SIDES}"
        depths = tuple(depth // atom.size for depth in TILE_DEPTH_BYTES)
        depths = tuple(depth for depth in depths if depth >= 2 * atom.slice_depth)
        if k not in depths:
            return f"tile {self.tile} needs a K from {depths} for {atom.dtype}"
        if (
            any(side not in TILE_SIDES for side in self.warp_tile)
            or self.threads & self.threads - 1
        ):
            return f"warps {self.warps} must cut tile {self.tile} evenly, into 16 x 16 or more"
        most = min(MAX_WARPS, min(m, n) * k * atom.size // (32 * VECTOR_BYTES))
        if self.threads > 32 * most:
            return f"warps {self.warps} are too many for tile {self.tile}, which takes {most}"
        if self.threads * VECTOR_BYTES < max(m, n) * atom.size:
            return f"warps {self.warps} are too few to load a column of tile {self.tile} at once"
        limit = min(REGISTERS_PER_THREAD, REGISTERS_PER_SM // self.threads)
        if (needed := self.registers(atom)) > limit:
            return (
                f"tile {self.tile} on warps {self.warps} needs about {needed} registers a thread; "
                f"{limit} fit"
            )
        return None

    def _why_not_memory(self, atom: Atom, device: Device) -> str | None:
        if not self.COPIES_ASYNC and self.stages != 2:
            return f"stages is {self.stages}; loads through registers take exactly 2"
        if not 2 <= (self.stages or 0) <= MAX_STAGES:
            return f"stages is {self.stages}; it must be 2 to {MAX_STAGES}"
        room = self.shared_memory(device)
        owner = device.name if room == device.shared_memory else type(self).__name__
        return self._why_not_shared_memory(self.shared_bytes(atom), room, owner)


def _warps_for(tile: tuple[int, int, int], atom: Atom) -> tuple[int, int]:
    """128 registers of sums for each thread, or fewer to keep an SM's four tensor cores busy."""
    down, across = ceil_div(tile[0], 64), ceil_div(tile[1], 64 // atom.registers_per_sum)
    vectors = min(tile[:2]) * tile[2] * atom.size // VECTOR_BYTES
    most = min(4, vectors // 32)  # every thread must have a vector to load
    while down * across < most and max(tile[0] // down, tile[1] // across) > 16:
        if tile[0] // down > tile[1] // across:
            down *= 2
        else:
            across *= 2
    return down, across
