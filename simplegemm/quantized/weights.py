"""`Quantized`: a weight of 4 or 8 bits, with a scale for each group of neighbours along K."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from ..core.dtypes import BY_TORCH, UINT8
from ..core.packing import FORMAT_BITS, GROUP_SIZES, LAYOUT_VERSION, SYMMETRIC_SCALE_LIMIT, Packing
from ..core.problem import MAX_SIZE, ceil_div
from . import awq, compressed_tensors, fp8, gptq, layout, mxfp4
from .reading import FLOATS

TENSORS = ("codes", "scales", "zeros", "permutation")


class Unpacked(NamedTuple):
    """The arguments of `Quantized.from_codes`."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    permutation: Tensor | None


@dataclass(frozen=True, eq=False, repr=False)
class Quantized:
    """An N x K weight, or G x N x K for G experts, to pass to `gemm` as B or as `gate`.

    Make one with `simplegemm.quantize` or a `from_` method. The tensors are in the stored layout.
    """

    format: str
    shape: torch.Size
    group_size: int | None  # None: a scale covers a whole row
    dtype: torch.dtype  # what `dequantize` gives by default
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    permutation: Tensor | None = None  # stored column j is column `permutation[j]` of the weight

    @classmethod
    def from_codes(
        cls,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None = None,
        permutation: Tensor | None = None,
        *,
        format: str,
        group_size: int | None,
        dtype: torch.dtype | None = None,
    ) -> Self:
        """From N x K `codes`, and N x ceil(K / group_size) `scales` and `zeros`.

        - int4, int8: the weight is `(code - zero) * scale`. Codes and zero points count from 0.
          Without `zeros`, every zero point is 8 or 128.
        - fp8: `codes` is `torch.float8_e4m3fn`.
        - mxfp4: a code is the four bits of an E2M1 number, and a scale is an E8M0 byte.

        With a `permutation`, groups are runs of `codes[..., permutation]`. For GPTQ's act-order
        that is `g_idx.argsort()`. `dtype` is by default that of the scales, or bf16 for mxfp4.
        """
        check_shape("codes", codes)
        group_size = checked_group_size(format, group_size, codes.shape[-1])
        shape, bits = codes.shape, FORMAT_BITS[format]
        groups = (*shape[:-1], ceil_div(shape[-1], group_size or shape[-1]))
        for name, each in (("scales", scales), ("zeros", zeros)):
            if each is not None and each.shape != groups:
                raise ValueError(
                    f"{name} has shape {tuple(each.shape)}; a weight of {tuple(shape)} "
                    f"with group_size={group_size} needs {groups}"
                )
        codes = _fp8_bytes(codes) if format == "fp8" else _bytes("codes", codes, 2**bits - 1)
        if format == "mxfp4":
            is_e8m0 = scales.dtype == torch.float8_e8m0fnu
            scales = _bytes("scales", scales.view(torch.uint8) if is_e8m0 else scales, 254)
        if zeros is not None:
            # GPTQ's first convention adds one to what it stores, so 4 bits can mean 16.
            zeros = layout.pack_groups(_bytes("zeros", zeros, min(2**bits, 255)), shape, group_size)
        if permutation is not None:
            _check_permutation(permutation, shape[-1])
            permutation = permutation.to(codes.device, torch.int32).contiguous()
            codes = codes.index_select(-1, permutation)
        dtype = dtype or (torch.bfloat16 if format == "mxfp4" else scales.dtype)
        codes = layout.pack_codes(codes, bits)
        scales = layout.pack_groups(scales.detach(), shape, group_size)
        weight = cls(format, shape, group_size, dtype, codes, scales, zeros, permutation)
        return weight.checked()._in_range()

    from_gptq = classmethod(gptq.from_gptq)
    from_awq = classmethod(awq.from_awq)
    from_compressed_tensors = classmethod(compressed_tensors.from_compressed_tensors)
    from_mxfp4 = classmethod(mxfp4.from_mxfp4)
    from_fp8 = classmethod(fp8.from_fp8)

    def unpack(self) -> Unpacked:
        """The plain arrays that `from_codes` takes."""
        codes = layout.unpack_codes(self.codes, self.shape, FORMAT_BITS[self.format])
        codes = self._in_order(codes)
        if self.format == "fp8":
            codes = codes.view(torch.float8_e4m3fn)
        scales, zeros = (
            None if each is None else layout.unpack_groups(each, self.shape, self.group_size)
            for each in (self.scales, self.zeros)
        )
        assert scales is not None
        return Unpacked(codes, scales, zeros, self.permutation)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The weight, computed in fp32 and rounded. `gemm` multiplies `dequantize(A.dtype)`."""
        codes, scales, zeros, _ = replace(self, permutation=None).unpack()

        def spread(values: Tensor) -> Tensor:
            if self.group_size:
                values = values.repeat_interleave(self.group_size, dim=-1)[..., : self.shape[-1]]
            return values

        if self.format == "mxfp4":
            # E2M1 is an E4M3 whose high exponent bits are 0, but for their biases of 1 and 7.
            values = (codes >> 3 << 7 | (codes & 7) << 2).view(torch.float8_e4m3fn).float() * 2**6
            scales = (scales.int() << 23).clamp(min=1 << 22).view(torch.float32)
        else:
            values = codes.float()
        if self.format.startswith("int"):
            values -= 2 ** (FORMAT_BITS[self.format] - 1) if zeros is None else spread(zeros)
        return self._in_order(values.mul_(spread(scales)).to(dtype or self.dtype)).contiguous()

    def _in_order(self, stored: Tensor) -> Tensor:
        if self.permutation is None:
            return stored
        return stored.index_select(-1, self.permutation.argsort())

    def to(self, device: Any = None, dtype: Any = None, *, non_blocking: bool = False) -> Self:
        """On another device, or for activations of another type, to which int4's scales round."""
        if isinstance(device, torch.dtype):
            device, dtype = None, device
        tensors = self.tensors.items()
        parts: dict = {name: each.to(device, non_blocking=non_blocking) for name, each in tensors}
        if dtype is None:
            return replace(self, **parts)
        if self.format == "int4":
            parts["scales"] = parts["scales"].to(dtype)
        cast = replace(self, dtype=dtype, **parts).checked()
        return cast if dtype == self.scales.dtype else cast._in_range()

    def _in_range(self) -> Self:
        """With its zero points written out, if a scale is too large for the symmetric kernel."""
        is_limited = self.format == "int4" and self.scales.dtype == torch.bfloat16
        if not is_limited or self.zeros is not None or self.scales.is_meta:
            return self
        if self.scales.abs().max() < SYMMETRIC_SCALE_LIMIT:
            return self
        return replace(self, zeros=torch.full_like(self.scales, 8, dtype=torch.uint8))

    def cuda(self) -> Self:
        return self.to("cuda")

    def cpu(self) -> Self:
        return self.to("cpu")

    def __getitem__(self, expert: int) -> Self:
        """One expert's weight, in the same memory."""
        if self.ndim != 3 or not isinstance(expert, int):
            raise TypeError("only a G x N x K Quantized can be indexed, and only by an integer")
        parts: dict = {name: x[expert] for name, x in self.tensors.items() if name != "permutation"}
        return replace(self, shape=self.shape[1:], **parts)

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in TENSORS if getattr(self, name) is not None}

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.tensors.values())

    @property
    def packing(self) -> Packing:
        scales = BY_TORCH.get(self.scales.dtype, UINT8)
        extras = (self.zeros is not None, self.permutation is not None)
        return Packing(self.format, self.group_size, scales, *extras)

    def state_dict(self) -> dict[str, Tensor]:
        """Only tensors, so that safetensors can hold them. `header` starts with the version."""
        kind = (list(FORMAT_BITS).index(self.format), FLOATS.index(self.dtype))
        header = (LAYOUT_VERSION, *kind, self.group_size or 0, *self.shape)
        return {"header": torch.tensor(header, device="cpu"), **self.tensors}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor]) -> Self:
        if missing := {"header", "codes", "scales"} - state.keys():
            raise ValueError(f"the state of a Quantized lacks {' and '.join(sorted(missing))}")
        header = state["header"].flatten().tolist()
        if header[:1] != [LAYOUT_VERSION]:
            raise ValueError(
                f"the weight's layout has version {header[0] if header else None}; "
                f"this simplegemm reads version {LAYOUT_VERSION}"
            )
        try:
            _, format, dtype, group_size, *shape = header
            format, dtype = dict(enumerate(FORMAT_BITS))[format], dict(enumerate(FLOATS))[dtype]
        except (KeyError, ValueError):
            raise ValueError(f"header is {header}, which no Quantized wrote") from None
        tensors: dict = {name: state[name].contiguous() for name in TENSORS if name in state}
        weight = cls(format, torch.Size(shape), group_size or None, dtype, **tensors).checked()
        if weight.permutation is not None:
            _check_permutation(weight.permutation, shape[-1])
        return weight._in_range()

    def checked(self) -> Self:
        """Itself, if its tensors are what its sizes and format say. No element is read."""
        checked_group_size(self.format, self.group_size, self.shape[-1])
        if self.zeros is not None and not self.format.startswith("int"):
            raise ValueError(f"{self.format} has no zero points; leave zeros out")
        groups = layout.groups_shape(self.shape, self.group_size)
        expected = {
            "codes": (layout.codes_shape(self.shape, FORMAT_BITS[self.format]), (torch.int32,)),
            "scales": (groups, (torch.uint8,) if self.format == "mxfp4" else FLOATS),
            "zeros": (groups, (torch.uint8,)),
            "permutation": ((self.shape[-1],), (torch.int32,)),
        }
        for name, tensor in self.tensors.items():
            shape, dtypes = expected[name]
            if tensor.dtype not in dtypes:
                choices = " or ".join(map(str, dtypes))
                raise TypeError(f"{name} is {tensor.dtype}; {self.format} takes {choices}")
            if tensor.shape != shape or not tensor.is_contiguous():
                raise ValueError(
                    f"{name} has shape {tuple(tensor.shape)} and strides {tensor.stride()}; "
                    f"{self.format} of {tuple(self.shape)} stores a contiguous {shape}"
                )
            if tensor.device != self.device:
                raise ValueError(f"{name} is on {tensor.device} but codes is on {self.device}")
        if self.dtype not in FLOATS:
            raise TypeError(f"dtype is {self.dtype}; use {' or '.join(map(str, FLOATS))}")
        return self

    def __repr__(self) -> str:
        sizes = "x".join(map(str, self.shape))
        return f"Quantized({sizes}, {self.packing}, {self.dtype}, on {self.device})"


def check_shape(name: str, weight: Any) -> None:
    if not isinstance(weight, Tensor):
        raise TypeError(f"{name} is a {type(weight).__name__}; pass a torch tensor")
    if weight.ndim not in (2, 3) or not all(0 < size <= MAX_SIZE for size in weight.shape):
        raise ValueError(
            f"{name} has shape {tuple(weight.shape)}; it must be N x K or G x N x K, "
            f"with sizes from 1 to {MAX_SIZE:,}"
        )


def checked_group_size(format: Any, group_size: Any, k: int) -> int | None:
    """A whole row may be given as None, as -1 or as K."""
    if not isinstance(format, str) or format not in FORMAT_BITS:
        raise ValueError(f"format is {format!r}; use one of {tuple(FORMAT_BITS)}")
    if type(group_size) is int and group_size in ((32,) if format == "mxfp4" else GROUP_SIZES):
        return group_size
    if format == "mxfp4":
        raise ValueError(f"group_size is {group_size!r}; mxfp4 has groups of 32")
    if group_size not in (None, -1, k):
        raise ValueError(f"group_size is {group_size!r}; use 32, 64, 128, or None for a whole row")
    return None


def _bytes(name: str, values: Tensor, most: int) -> Tensor:
    if values.is_floating_point() or values.is_complex():
        raise TypeError(f"{name} is {values.dtype}; pass integers from 0 to {most}")
    if not values.is_meta:
        low, high = map(int, values.aminmax())
        if low < 0 or high > most:
            raise ValueError(f"{name} runs from {low} to {high}; it must lie from 0 to {most}")
    return values.to(torch.uint8)


def _fp8_bytes(codes: Tensor) -> Tensor:
    if codes.dtype != torch.float8_e4m3fn:
        raise TypeError(f"codes is {codes.dtype}; fp8 takes torch.float8_e4m3fn")
    bits = codes.detach().view(torch.uint8)
    if not codes.is_meta and (bits & 0x7F).max() == 0x7F:  # the kernels would read it as 480
        raise ValueError("codes holds a NaN; a quantized weight must be finite")
    return bits


def _check_permutation(permutation: Tensor, k: int) -> None:
    is_vector = permutation.shape == (k,) and not permutation.is_floating_point()
    if not is_vector or not (
        permutation.is_meta or permutation.sort().values.tolist() == list(range(k))
    ):
        raise ValueError(f"permutation must be a vector with each integer from 0 to {k - 1} once")


torch.export.register_dataclass(Quantized, serialized_type_name="simplegemm.Quantized")
torch.serialization.add_safe_globals([Quantized])
