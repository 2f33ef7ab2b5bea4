"""A `Quantized` B or gate goes through a call as its tensors, and a few numbers in `Options`."""

from typing import Any

import torch
from torch import Tensor

from ..core.operand import VECTOR_BYTES
from ..core.packing import FORMAT_BITS, K_STEP
from ..core.problem import Problem, round_up
from ..core.roles import ARRAYS, PACKED, PACKED_PARTS
from ..quantized import Quantized
from . import fused
from .arrays import Tensors
from .operands import Options

FORMATS = tuple(FORMAT_BITS)
AT_GATE, AT_PACKED = ARRAYS.index("gate"), ARRAYS.index(PACKED[0])


def spread(arrays: tuple) -> tuple[tuple, tuple[int, ...]]:
    """With each weight's codes in its place, and (format, group size, N, K)."""
    given = [*arrays, *[None] * (AT_PACKED - len(arrays))]
    b, gate = given[1], given[AT_GATE]
    if not isinstance(b, Quantized) or not (gate is None or are_alike(b, gate)):
        raise TypeError(
            f"B is {_kind(b)} and gate is {_kind(gate)}; if one is a Quantized, "
            "both must be, with one shape, format and group size"
        )
    given[1] = b.codes
    given += (b.scales, b.zeros, b.permutation)
    if gate is not None:
        given[AT_GATE] = gate.codes
        given += (gate.scales, gate.zeros, gate.permutation)
    return tuple(given), (FORMATS.index(b.format), b.group_size or 0, b.shape[-2], b.shape[-1])


def are_alike(b: Quantized, gate: Any) -> bool:
    if not isinstance(gate, Quantized) or (gate.zeros is None) != (b.zeros is None):
        return False
    own = (b.shape, b.format, b.group_size, b.scales.dtype)
    return own == (gate.shape, gate.format, gate.group_size, gate.scales.dtype)


def _kind(weight: Any) -> str:
    return repr(weight) if isinstance(weight, Quantized) else f"a {type(weight).__name__}"


def weights_of(tensors: Tensors, weight: tuple[int, ...]) -> dict[str, Quantized]:
    found, (format, group_size, n, k) = {}, weight
    for name in ("B", "gate"):
        if (codes := tensors.get(name)) is not None:
            kind = (FORMATS[format], torch.Size((*codes.shape[:-2], n, k)), group_size or None)
            parts: Any = (tensors.get(f"{part} of {name}") for part in PACKED_PARTS)
            found[name] = Quantized(*kind, tensors["A"].dtype, codes, *parts)
    return found


def stand_in(a: Tensor, codes: Tensor, weight: tuple[int, ...]) -> Tensor:
    """Of the shape and type that the product sees."""
    return torch.empty((*codes.shape[:-2], *weight[2:]), dtype=a.dtype, device="meta")


def describe(tensors: Tensors, options: Options) -> Problem:
    assert options.weight
    a = tensors["A"]
    if a.dtype not in (torch.float16, torch.bfloat16):
        raise TypeError(f"A is {a.dtype}; a Quantized weight takes torch.float16 or torch.bfloat16")
    weights = {name: each.checked() for name, each in weights_of(tensors, options.weight).items()}
    for name, tensor in tensors.items():
        is_packed = name in weights or name in PACKED
        if is_packed and tensor.is_cuda and tensor.data_ptr() % VECTOR_BYTES:
            raise ValueError(f"the memory of {name} is not aligned to 16 bytes; pass a copy of it")
    if "groups" in tensors and weights["B"].ndim != 3:
        raise ValueError(f"B is {weights['B']}; with groups, a Quantized must be G x N x K")
    if weights["B"].ndim == 3 and a.ndim > 4:
        raise ValueError(f"A has shape {tuple(a.shape)}; a G x N x K Quantized takes 4 dimensions")
    stand_ins = {name: stand_in(a, each.codes, options.weight) for name, each in weights.items()}
    problem = fused.describe(tensors | stand_ins, options)
    rows = (round_up(problem.k, K_STEP), 1)
    packed: dict = {
        name.lower(): getattr(problem, name.lower())._replace(packing=each.packing, strides=rows)
        for name, each in weights.items()
    }
    return problem._replace(**packed)


def dequantized(tensors: Tensors, weight: tuple[int, ...]) -> Tensors:
    """For the CPU and AMD GPUs, with PyTorch's operations."""
    dense = {name: each.dequantize() for name, each in weights_of(tensors, weight).items()}
    return {name: each for name, each in tensors.items() if name not in PACKED} | dense
