"""What each kernel is compiled for: its spec. No size is part of one."""

from dataclasses import dataclass
from typing import Protocol

from ..configs import Config
from ..core.dtypes import DType, Precision
from ..core.epilogue import Fusion, Terms
from ..core.operand import VECTOR_BYTES
from ..core.roles import VECTORS

GATHERED_STEP_BYTES = 128  # of K, in a tile whose rows are gathered
STREAM_K_FLAG_BYTES = 2**15
COPY_THREADS = 256
COPY_ROWS_PER_THREAD = 4
ROWS_THREADS, ROWS_WIDTH = 128, 8  # of a block, and the columns that each copies
HALVES_GROUP = 16  # fp16x3: so many high halves, then their residuals, and so on along K
HALVES_VECTOR = 4
FINISH_THREADS = 128
FINISH_COLUMNS = 4  # that one thread finishes at a time


class Spec(Protocol):
    """It is frozen, and its repr is part of the cache's key."""

    @property
    def kernel_class(self) -> str:
        """The kernel's path inside `simplegemm.kernels`."""

    @property
    def turing(self) -> bool:
        """Whether it runs from sm_75 PTX."""

    def __hash__(self) -> int: ...


def epilogue_lengths(fusion: Fusion | None) -> dict[str, int]:
    """Of the tuples in `records.EpilogueArguments`."""
    if fusion is None:
        return {"vectors": len(VECTORS)}
    return {
        "vectors": len(VECTORS),
        "gate_vectors": len(VECTORS) * fusion.is_gated,
        "arrays": len(fusion.arrays),
        "numbers": fusion.program.number_count,
        "outputs": len(fusion.outputs),
    }


@dataclass(frozen=True)
class GemmSpec:
    config: Config
    a: DType
    b: DType
    c: DType
    layout: str
    terms: Terms | None  # None: the kernel reads them from its arguments
    precision: Precision = Precision.NATIVE
    fusion: Fusion | None = None
    grouped_axis: str | None = None
    block_scaled: tuple[bool, ...] = (False, False)  # A, B and any gate
    gathers: bool = False  # A's rows, by a list

    @property
    def is_gated(self) -> bool:
        return bool(self.fusion and self.fusion.is_gated)

    @property
    def prefetches(self) -> bool:
        return self.config.partition.is_persistent and not self.grouped_axis

    @property
    def gate_run(self) -> int:
        """Without TMA, a tile has so many rows of B, then as many of the gate, and so on."""
        vector = VECTOR_BYTES // self.b.size
        return min(vector, FINISH_COLUMNS) if self.k_major[1] else vector

    @property
    def lengths(self) -> dict[str, int]:
        own = {"gate": int(self.is_gated), "ends": int(bool(self.grouped_axis))}
        own["block_scales"] = sum(self.block_scaled)
        own["prefetches"], own["gathered"] = 2 * self.prefetches, int(self.gathers)
        if self.terms and not self.terms.vectors:  # each would cost the host time at every launch
            own["vectors"] = 0
        return epilogue_lengths(self.fusion) | own

    @property
    def kernel_class(self) -> str:
        return self.config.kernel_class

    @property
    def turing(self) -> bool:
        return self.config.turing

    @property
    def k_major(self) -> tuple[bool, bool]:
        return self.layout[0] == "k", self.layout[1] == "k"


class ClusterSimtSpec(GemmSpec):
    kernel_class = "simt.cluster.ClusterSimtKernel"


@dataclass(frozen=True)
class RepackSpec:
    element_size: int
    turing: bool = False
    transposes: bool = False
    kernel_class = "passes.repack.RepackKernel"

    @property
    def rows_per_thread(self) -> int:
        return 16 // self.element_size if self.transposes else COPY_ROWS_PER_THREAD


@dataclass(frozen=True)
class RowsSpec:
    dtype: DType  # fp8, or fp16 for the bits of either 16-bit type
    is_permuted: bool
    turing: bool = False
    kernel_class = "passes.rows.RowsKernel"

    @property
    def lengths(self) -> dict[str, int]:
        return {"permutation": self.is_permuted}


@dataclass(frozen=True)
class HalvesSpec:
    k_major: bool
    turing: bool = False
    kernel_class = "passes.halves.HalvesKernel"

    @property
    def threads(self) -> int:
        return 256 if self.k_major else 1024


@dataclass(frozen=True)
class ExpandSpec:
    real: DType
    turing: bool = False
    kernel_class = "passes.complex.ExpandKernel"


@dataclass(frozen=True)
class CombineSpec:
    real: DType
    turing: bool = False
    kernel_class = "passes.complex.CombineKernel"


@dataclass(frozen=True)
class FinishSpec:
    sums: DType
    c: DType
    turing: bool = False
    fusion: Fusion | None = None
    kernel_class = "passes.finish.FinishKernel"

    @property
    def lengths(self) -> dict[str, int]:
        return epilogue_lengths(self.fusion)


@dataclass(frozen=True)
class WithPointers:
    """The same kernel, able to find a batch's matrices through an array of pointers."""

    spec: Spec

    @property
    def kernel_class(self) -> str:
        return self.spec.kernel_class

    @property
    def turing(self) -> bool:
        return self.spec.turing

    @property
    def lengths(self) -> dict[str, int]:
        return getattr(self.spec, "lengths", {})
