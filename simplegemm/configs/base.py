"""What every NVIDIA kernel family's config has in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

from ..core.device import KIB, Device
from ..core.operand import VECTOR_BYTES, Operand
from ..core.problem import Problem, ceil_div, round_up

MAX_PARTIAL_SUM_BYTES = 63 * 2**20
MAX_SPLIT_K = 256
SPLIT_COUNTS = (2, 3, 4, 5, 6, 8, 11, 16, 22, 32, 44, 64, 128)


class Partition(NamedTuple):
    """How a kernel's blocks divide a problem."""

    tile: tuple[int, int, int]
    multicast: tuple[int, int] = (1, 1)  # blocks along M and N that share loads, as one worker
    cluster_splits: int = 1  # workers that split K and add their sums in shared memory
    is_persistent: bool = False  # one block for each SM loops over the tiles, and stores with TMA
    stream_k: bool = False
    transposes: bool = False  # the kernel computes C.T, and the fields above describe that

    @property
    def sharers(self) -> int:
        return self.multicast[0] * self.multicast[1]


@dataclass(frozen=True, repr=False)
class Config(ABC):
    """Fields left as None are filled in by the library."""

    tile: tuple[int, int, int] | None = None  # BLK_M, BLK_N, BLK_K
    stages: int | None = None  # K tiles in flight in shared memory
    split_k: int | None = None  # blocks that share one tile's K range

    # Fields that are arguments of the launch, so that their values share one compiled kernel.
    RUN_TIME_FIELDS: ClassVar[tuple[str, ...]] = ("split_k",)

    def __post_init__(self) -> None:
        self._check_integers("tile", 3)
        self._check_integers("stages")
        self._check_integers("split_k")
        if (self.split_k or 1) > MAX_SPLIT_K:
            raise ValueError(f"split_k is {self.split_k}; the limit is {MAX_SPLIT_K}")

    @abstractmethod
    def candidates(self, problem: Problem, device: Device) -> Iterator[Self]:
        """Complete configs that keep this one's fields. Some may be unable to run."""

    @abstractmethod
    def why_not(self, problem: Problem, device: Device) -> str | None:
        """Why this complete config cannot run the problem, or None if it can."""

    def why_not_at_this_size(self, problem: Problem, device: Device) -> str | None:
        """The same, for a config that can run such problems at some size. It may be quicker."""
        return self.why_not(problem, device)

    @property
    @abstractmethod
    def kernel_class(self) -> str:
        """The kernel's path inside `simplegemm.kernels`."""

    @property
    def blk(self) -> tuple[int, int, int]:
        """The tile of a complete config."""
        assert self.tile is not None
        return self.tile

    @property
    def splits_through_workspace(self) -> bool:
        """Whether partial sums go to memory, for a second kernel to add."""
        return (self.split_k or 1) > 1

    @property
    def stores_residues(self) -> bool:
        """Whether `kernels.ozaki.modular` has a form of it, which reduces each sum to a byte."""
        has_form = self.kernel_class.endswith((".PersistentKernel", ".MmaKernel"))
        return has_form and self.blk[1] % 32 == 0 and not self.splits_through_workspace

    @cached_property
    def partition(self) -> Partition:
        return Partition(self.blk)

    def chunk_count(self, output_size: int) -> int:
        """The parts of a tile that a cluster's splits divide among themselves."""
        return 1

    def can_read(self, operand: Operand) -> bool:
        """Whether the kernel reads this A or B in place, given that its major is right.

        It reads whole vectors, which could pass the end if columns overlap, as in a broadcast.
        """
        (rows, k), step = operand.shape, operand.strides[1]
        is_ragged = not operand.is_row_major and operand.dtype.bytes(rows) % VECTOR_BYTES != 0
        return operand.is_aligned and not (is_ragged and k > 1 and step < rows)

    def required_layout(self, problem: Problem) -> str:
        """The majors that the kernel needs. An operand that has the other one is transposed."""
        return "kk" if problem.a.dtype.size == 1 else problem.layout_for_groups

    @property
    def turing(self) -> bool:
        """Whether every launch of the plan runs from sm_75 PTX, on whichever GPU."""
        return False

    @property
    def fixed(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if value is not None}

    @cached_property
    def compiled(self) -> Self:
        """Only what the compiler sees."""
        return replace(self, **dict.fromkeys(self.RUN_TIME_FIELDS))

    def tile_count(self, problem: Problem) -> int:
        tiles = ceil_div(problem.m, self.blk[0]) * ceil_div(problem.n, self.blk[1])
        return tiles * problem.batch_count

    def useful_splits(self, problem: Problem, blocks: int) -> list[int]:
        """Split counts that give each of at most `blocks` blocks several K tiles."""
        steps = ceil_div(problem.k, self.blk[2])
        most = min(blocks // self.tile_count(problem), steps // 4, MAX_SPLIT_K)
        exact = min(most, 16)  # with more, the partial sums outweigh the last few SMs
        return sorted({count for count in (*SPLIT_COUNTS, exact) if 1 < count <= most})

    def _why_not_split(self, problem: Problem) -> str | None:
        splits = self.split_k or 1
        if problem.batch_invariant and splits > 1:
            return "batch_invariant needs each block to sum the whole of K"
        if (problem.gate or problem.groups) and self.splits_through_workspace:
            return "a gate or groups take no split_k whose partial sums go to memory"
        if problem.precision == "ozaki" and not self.stores_residues:
            return "'ozaki' needs a tile N in steps of 32, no cluster_k and no split through memory"
        if self.tile_count(problem) * splits >= 2**30:
            return f"tile {self.tile} cuts the problem into 2^30 pieces or more"
        if not self.splits_through_workspace:
            return None
        if len(problem.batch) > 1:
            return "split_k takes one batch dimension at most"
        sums = splits * problem.batch_count * problem.m * round_up(problem.n, 32)
        size = sums * problem.a.dtype.sum_type.size
        if size > MAX_PARTIAL_SUM_BYTES:
            return f"split_k={splits} needs {size >> 20} MiB for partial sums; the limit is 63 MiB"
        return None

    def _why_not_shared_memory(self, needed: int, room: int, owner: str) -> str | None:
        if needed <= room:
            return None
        wanted = f"{self.stages} stages of tile {self.tile} need {ceil_div(needed, KIB)} KiB"
        return f"{wanted} of shared memory; {owner} has {room // KIB} KiB"

    def _check_integers(self, name: str, count: int | None = None) -> None:
        value = getattr(self, name)
        if value is None:
            return
        numbers = value if count else [value]
        wanted = f"{count} positive integers" if count else "a positive integer"
        if not isinstance(numbers, tuple | list) or any(type(n) is not int for n in numbers):
            raise TypeError(f"{name} is {value!r}; it must be {wanted}")
        if len(numbers) != (count or 1) or min(numbers) < 1:
            raise ValueError(f"{name} is {value!r}; it must be {wanted}")
        if count:
            object.__setattr__(self, name, tuple(value))

    def _check_flags(self, *names: str) -> None:
        for name in names:
            if not isinstance(value := getattr(self, name), bool | None):
                raise TypeError(f"{name} is {value!r}; it must be True or False")

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.fixed.items())
        return f"{type(self).__name__}({arguments})"
