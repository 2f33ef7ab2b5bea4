"""AMD's CDNA GPUs: the composable_kernel instances, and what each can run."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

from ..core.device import Device
from ..core.dtypes import FP64, DType
from ..core.operand import VECTOR_BYTES, Operand
from ..core.problem import Problem, ceil_div
from ..core.rewrite import swap, with_row_major_c
from .base import MAX_PARTIAL_SUM_BYTES, Config

# composable_kernel holds byte offsets in 32-bit integers, so larger problems run in pieces.
MAX_SLICE_BYTES = 2**30  # of a row of A or B, in one launch
MAX_VECTOR_PITCH_BYTES = 2**26  # between rows, if a piece is to hold a whole vector of them


class Blocking(NamedTuple):
    m: int
    n: int
    k_bytes: int
    mfma: int  # the side of one matrix instruction's result
    pipeline: str  # CK's main loop: v3 prefetches two K tiles, so it needs a third
    loads_vectors: bool = True
    stores_vectors: bool = True

    def tile(self, dtype: DType) -> tuple[int, int, int]:
        rows = min(self.m, 128) if dtype == FP64 else self.m  # an fp64 sum takes two registers
        return rows, self.n, self.k_bytes // dtype.size

    def mfma_side(self, dtype: DType) -> int:
        return 16 if dtype == FP64 else self.mfma  # fp64 has no 32x32 instruction


INSTANCES = {
    "large": Blocking(256, 128, 64, 32, "v3"),
    "mid": Blocking(128, 128, 128, 32, "v1"),
    "skinny": Blocking(32, 64, 256, 16, "v1", stores_vectors=False),
    "any": Blocking(64, 64, 64, 32, "v1", loads_vectors=False, stores_vectors=False),
}


@dataclass(frozen=True, repr=False)
class Gfx(Config):
    """`instance` names a row of INSTANCES, which sets the tile."""

    instance: str | None = None

    TARGET: ClassVar[str]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.instance not in (None, *INSTANCES):
            raise ValueError(f"instance is {self.instance!r}; use one of {tuple(INSTANCES)}")
        if self.stages is not None:
            raise ValueError(
                f"stages is {self.stages}; on AMD the instance sets it, so leave it out"
            )

    @property
    def kernel_class(self) -> str:
        return "DeviceBatchedGemmMultiD_Xdl_CShuffle_V3"

    @property
    def blocking(self) -> Blocking:
        return INSTANCES[str(self.instance)]

    @property
    def splits_through_workspace(self) -> bool:
        # Always for skinny: the second kernel writes any C, so the short side can be M.
        return self.instance == "skinny" or super().splits_through_workspace

    def takes(self, a: DType, b: DType) -> bool:
        """Two fp8 types are multiplied as fp16, and `large` has no registers to convert them."""
        return a == b or self.instance != "large"

    def orient(self, problem: Problem) -> Problem:
        """The problem or its transpose, whichever this instance runs."""
        if problem.batch_invariant:
            return problem
        if self.instance == "skinny":
            return problem if problem.m <= problem.n else swap(problem)
        return problem if problem.n == 1 else with_row_major_c(problem)

    def candidates(self, problem: Problem, device: Device) -> Iterator[Self]:
        """Best first. The order is a rule of thumb, not a measurement."""
        for name in [self.instance] if self.instance else _by_preference(problem, device):
            tile = INSTANCES[name].tile(problem.a.dtype)
            if self.instance or self.tile in (None, tile):
                config = replace(self, instance=name, tile=self.tile or tile)
                splits = self.split_k or config._splits(config.orient(problem), device)
                yield replace(config, split_k=splits)

    def _splits(self, problem: Problem, device: Device) -> int:
        """As many as keep every compute unit busy."""
        if self.instance == "large" or problem.batch_count > 1 or problem.batch_invariant:
            return fewest_splits(problem)
        fitting = MAX_PARTIAL_SUM_BYTES // (problem.a.dtype.sum_type.size * problem.m * problem.n)
        useful = [count for count in self.useful_splits(problem, device.sms) if count <= fitting]
        return max([fewest_splits(problem), *useful])

    def why_not(self, problem: Problem, device: Device) -> str | None:
        if device.target != self.TARGET:
            return f"it is for {self.TARGET}, and {device.name} is {device.target}"
        tile = self.blocking.tile(problem.a.dtype)
        if self.tile != tile:
            return f"the {self.instance} instance has tile {tile} for {problem.a.dtype}"
        if not self.takes(problem.a.dtype, problem.b.dtype):
            return f"the {self.instance} instance needs A and B of one type"
        splits = self.split_k or 1
        if splits < fewest_splits(problem):
            return f"K={problem.k:,} needs split_k={fewest_splits(problem)} or more"
        if splits > 1 and problem.batch_count > 1:
            return "split_k takes no batch"
        if self.blocking.pipeline == "v3" and (splits > 1 or problem.k <= 2 * tile[2]):
            return f"the {self.instance} instance needs split_k=1 and K above {2 * tile[2]}"
        return self._why_not_vectors(problem)

    def _why_not_vectors(self, problem: Problem) -> str | None:
        loaded = {"A": problem.a, "B": problem.b} if self.blocking.loads_vectors else {}
        for name, matrix in loaded.items():
            if not _is_whole_vectors(matrix if matrix.is_row_major else matrix.transposed):
                return f"the {self.instance} instance needs {name} in aligned runs of 16 bytes"
            if pitch_bytes(matrix) > MAX_VECTOR_PITCH_BYTES:
                return f"the rows of {name} are more than {MAX_VECTOR_PITCH_BYTES >> 20} MiB apart"
        if self.blocking.stores_vectors and not _is_whole_vectors(self.orient(problem).c):
            return f"the {self.instance} instance needs C in aligned runs of 16 bytes"
        return None


class Gfx90a(Gfx):
    """Instinct MI210, MI250 and MI250X."""

    TARGET = "gfx90a"


class Gfx942(Gfx):
    """Instinct MI300A, MI300X and MI325X."""

    TARGET = "gfx942"


class Gfx950(Gfx):
    """Instinct MI350X and MI355X."""

    TARGET = "gfx950"


BY_TARGET = {family.TARGET: family for family in (Gfx90a, Gfx942, Gfx950)}


def family_of(device: Device) -> Gfx:
    if device.target not in BY_TARGET:
        targets = ", ".join(BY_TARGET)
        raise ValueError(f"{device.name} is {device.target}; on AMD simplegemm needs {targets}")
    return BY_TARGET[device.target]()


def pitch_bytes(matrix: Operand) -> int:
    """What each row adds to the offsets and sizes that CK works out."""
    return max(matrix.strides[0], matrix.shape[1]) * matrix.dtype.size


def fewest_splits(problem: Problem) -> int:
    return ceil_div(problem.k * problem.a.dtype.size, MAX_SLICE_BYTES)


def has_vector_rows(matrix: Operand) -> bool:
    """Whether an instance that loads vectors could read it as K-major, if K allows."""
    return matrix.is_aligned_by_rows and pitch_bytes(matrix) <= MAX_VECTOR_PITCH_BYTES


def _is_whole_vectors(matrix: Operand) -> bool:
    return matrix.is_aligned_by_rows and matrix.shape[1] * matrix.dtype.size % VECTOR_BYTES == 0


def _by_preference(problem: Problem, device: Device) -> tuple[str, ...]:
    if problem.batch_invariant:  # these two take any C, so K alone decides
        return "skinny", "any"
    large_m, large_n, _ = INSTANCES["large"].tile(problem.a.dtype)
    skinny_m, _, skinny_k = INSTANCES["skinny"].tile(problem.a.dtype)
    short_side, outputs = min(problem.m, problem.n), problem.batch_count * problem.m * problem.n
    if short_side <= 2 * skinny_m and problem.k >= 2 * skinny_k:
        return "skinny", "mid", "any", "large"
    if short_side >= large_m and outputs >= device.sms * large_m * large_n:
        return "large", "mid", "any", "skinny"
    return "mid", "any", "large", "skinny"
