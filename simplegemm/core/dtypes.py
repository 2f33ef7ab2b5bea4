"""The element types: one row each."""

from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property

import torch


class Precision(StrEnum):
    NATIVE = ""  # the type's own accuracy, which callers name None or "ieee"
    TF32 = "tf32"
    FP16X3 = "fp16x3"
    OZAKI = "ozaki"
    FAST = "fast"  # fp8 with the whole sum left to the tensor cores
    BLOCKS = "block scales"  # each short sum is scaled as it is added. Only the planner names it.

    @classmethod
    def named(cls, name: str | None) -> "Precision":
        return cls.NATIVE if name in (None, "ieee") else cls(name)


@dataclass(frozen=True, repr=False, eq=False)
class DType:
    name: str
    torch: torch.dtype
    dsl: str  # the type's name in the CuTe DSL
    rounding: float  # the largest relative error of rounding to this type
    outputs: tuple[str, ...] = ()  # what a product of this type can be stored as; default first
    accumulator: str = "fp32"
    precisions: tuple[str, ...] = ()  # what `precision` may be, besides None

    @cached_property
    def bits(self) -> int:
        return 8 * self.torch.itemsize

    @cached_property
    def size(self) -> int:
        """In bytes, for code that needs each element to have an address of its own."""
        return self.bytes(1)

    def bytes(self, count: int) -> int:
        return -(-count * self.bits // 8)

    @property
    def default_output(self) -> "DType":
        return BY_NAME[self.outputs[0]]

    @property
    def sum_type(self) -> "DType":
        return BY_NAME[self.accumulator]

    @property
    def is_complex(self) -> bool:
        return self.torch.is_complex

    @property
    def real(self) -> "DType":
        """The type of each part of a complex number."""
        return BY_TORCH[self.torch.to_real()]

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        """Unpickle as the table's own row, so that a parallel compile sees what its caller saw."""
        return self.name.upper()


_FP32_PRECISIONS = ("ieee", "tf32", "fp16x3")
_FP8_OUTPUTS = ("bf16", "fp16", "fp32")

FP16 = DType("fp16", torch.float16, "Float16", 2**-11, ("fp16", "fp32"))
BF16 = DType("bf16", torch.bfloat16, "BFloat16", 2**-8, ("bf16", "fp32"))
E4M3 = DType("e4m3", torch.float8_e4m3fn, "Float8E4M3FN", 2**-4, _FP8_OUTPUTS, "fp32", ("fast",))
E5M2 = DType("e5m2", torch.float8_e5m2, "Float8E5M2", 2**-3, _FP8_OUTPUTS, "fp32", ("fast",))
# gfx942's encodings, which have no infinity or negative zero, and an exponent bias larger by one.
E4M3FNUZ = replace(E4M3, name="e4m3fnuz", torch=torch.float8_e4m3fnuz, dsl="")
E5M2FNUZ = replace(E5M2, name="e5m2fnuz", torch=torch.float8_e5m2fnuz, dsl="")
INT8 = DType("int8", torch.int8, "Int8", 0, ("int32", "fp32", "fp16", "bf16"), "int32")
INT32 = DType("int32", torch.int32, "Int32", 0, (), "int32")
FP32 = DType("fp32", torch.float32, "Float32", 2**-24, ("fp32",), "fp32", _FP32_PRECISIONS)
FP64 = DType("fp64", torch.float64, "Float64", 2**-53, ("fp64",), "fp64", ("ieee", "ozaki"))
C64 = DType("c64", torch.complex64, "Float32", 2**-24, ("c64",), "fp32", _FP32_PRECISIONS)
C128 = DType("c128", torch.complex128, "Float64", 2**-53, ("c128",), "fp64", ("ieee", "ozaki"))
# A quantized weight's zero point, the exponent that is an MXFP4 group's scale, or an Ozaki residue.
UINT8 = DType("uint8", torch.uint8, "Uint8", 0, (), "int32")

OCP_FP8, FNUZ_FP8 = (E4M3, E5M2), (E4M3FNUZ, E5M2FNUZ)
FP8 = OCP_FP8 + FNUZ_FP8  # the only types that A and B may mix
BY_NAME = {each.name: each for each in (FP16, BF16, *FP8, INT8, INT32, FP32, FP64, C64, C128)}
BY_TORCH = {dtype.torch: dtype for dtype in BY_NAME.values()}
INPUTS = tuple(dtype for dtype in BY_NAME.values() if dtype.outputs)
BIASES = (FP16, BF16, FP32, FP64)


def promotes(dtype: DType, precision: Precision) -> bool:
    """Whether tensor cores make only short sums, for CUDA cores to add up in fp32."""
    always = precision in (Precision.FP16X3, Precision.BLOCKS)
    return always or (dtype in FP8 and precision != Precision.FAST)


def biases_for(output: DType) -> tuple[DType, ...]:
    """The types that the epilogue of `output` can add without rounding them."""
    if output.is_complex:
        return (output,)
    return tuple(dtype for dtype in BIASES if dtype.size <= output.sum_type.size)
