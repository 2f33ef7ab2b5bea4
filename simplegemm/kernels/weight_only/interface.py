"""What these kernels are compiled for, and what a launch passes to them. No DSL is imported."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

from ...configs.weight_only import WeightOnly
from ...core.dtypes import DType
from ...core.epilogue import Fusion
from ...core.packing import Packing
from ..interface import epilogue_lengths
from ..records import Address, Divisor, EpilogueArguments, GroupEnds, Schedule, View, Wide

PASS_THREADS = 128


@dataclass(frozen=True)
class WeightOnlySpec:
    config: WeightOnly
    packing: Packing
    a: DType
    c: DType
    fusion: Fusion | None = None
    grouped_axis: str | None = None
    turing = False

    @property
    def kernel_class(self) -> str:
        return self.config.kernel_class

    @property
    def lengths(self) -> dict[str, int]:
        own = {"weights": self.weights, "ends": int(bool(self.grouped_axis))}
        return own | epilogue_lengths(self.fusion)

    @property
    def can_store_registers(self) -> bool:
        has_arrays = self.fusion and (self.fusion.arrays or self.fusion.outputs)
        return not (has_arrays or self.config.slices > 1)

    @property
    def can_stream_k(self) -> bool:
        return self.config.can_stream_k and self.can_store_registers and not self.grouped_axis

    @property
    def weights(self) -> int:
        return 2 if self.fusion and self.fusion.is_gated else 1


@dataclass(frozen=True)
class DequantizeSpec:
    packing: Packing
    dtype: DType
    turing: bool = False
    kernel_class = "weight_only.dequantize.DequantizeKernel"


class Weight(NamedTuple):
    """The stored arrays, with `batch0` from one expert to the next."""

    codes: View  # strips x 64-bit words
    scales: View  # rows x groups. A scale for each row has a stride of 0 along those.
    zeros: View


class WeightOnlyArguments(NamedTuple):
    k: int
    a: View
    weights: Annotated[tuple[Weight, ...], "weights"]  # B, and its gate
    experts: int
    expert_steps: Annotated[tuple[int, ...], 2]  # for a step along each batch dimension
    schedule: Schedule
    cluster_splits: int
    stores_registers: int  # the sums go straight to C
    workspace: Address  # of stream-K
    epilogue: EpilogueArguments
    policy: Wide  # in L2, of the weights
    ends: Annotated[tuple[GroupEnds, ...], "ends"]
    blocks: int


class DequantizeArguments(NamedTuple):
    weight: Weight
    destination: View
    rows: int
    columns: int
    steps: Divisor
    strips: Divisor
    warps: int
    blocks: int
