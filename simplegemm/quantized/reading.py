"""What the readers of checkpoint formats share: bit fields, groups along K, and their checks."""

from typing import Any

import torch
from torch import Tensor

from ..core.packing import GROUP_SIZES
from ..core.problem import ceil_div

FLOATS = (torch.float16, torch.bfloat16, torch.float32)  # saved weights name one by its place here
INTEGER_FORMATS = {4: "int4", 8: "int8"}


def check_tensor(name: str, tensor: Any, dtypes: tuple, ranks: tuple[int, ...] = (2,)) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; pass a torch tensor")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} is {tensor.dtype}; it must be {' or '.join(map(str, dtypes))}")
    if tensor.ndim not in ranks or not tensor.numel():
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}; "
            f"it must be {' or '.join(map(str, ranks))}-D, and not empty"
        )


def check_size(name: str, tensor: Tensor, shape: tuple[int, ...], reason: str) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; {reason} needs {shape}")


def checked_bits(given: Any, fitting: list[int], evidence: str) -> int:
    """The width of a code. `fitting` lists those that the shapes allow."""
    if given is not None and given not in tuple(INTEGER_FORMATS):
        raise ValueError(f"bits is {given!r}; only codes of 4 and 8 bits can be read")
    meaning = f"codes of {' or '.join(map(str, fitting))} bits" if fitting else "no width in bits"
    if given is not None and given not in fitting:
        raise ValueError(f"bits is {given}, but {evidence} mean {meaning}")
    if given is None and (len(fitting) != 1 or fitting[0] not in INTEGER_FORMATS):
        advice = "pass bits" if len(fitting) > 1 else "only 4 and 8 bits can be read"
        raise ValueError(f"{evidence} mean {meaning}; {advice}")
    return int(given or fitting[0])


def fields(words: Tensor, bits: int) -> Tensor:
    """A byte for each field of the last axis, from the low bits up."""
    octets = words.contiguous().flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    return octets if bits == 8 else torch.stack((octets & 15, octets >> 4), dim=-1).flatten(-2)


def checked_group_size(given: Any, k: int, groups: int, g_idx: Tensor | None, name: str) -> int:
    """How many columns share a scale, where the tensor `name` has `groups` of them along K."""
    if given is None:
        given = _inferred_group_size(k, groups, g_idx, name)
    if type(given) is not int or (given < 1 and given != -1):
        raise ValueError(f"group_size is {given!r}; pass a positive integer, or -1 for a whole row")
    size = k if given == -1 else min(given, k)
    if ceil_div(k, size) != groups:
        raise ValueError(
            f"group_size is {given}, which cuts K={k} into {ceil_div(k, size)} groups, "
            f"but {name} has {groups}"
        )
    if size != k and size % min(GROUP_SIZES):
        raise ValueError(f"group_size is {size}; only multiples of 32 and whole rows can be read")
    return size


def _inferred_group_size(k: int, groups: int, g_idx: Tensor | None, name: str) -> int:
    if groups == 1:
        return k
    if g_idx is not None:
        return max(1, int((g_idx == 0).sum()))
    # The last group may be short: two groups in K=192 could be of 96 or of 128.
    if k % groups or (k // groups).bit_count() != 1:
        raise ValueError(f"{name} has {groups} groups in K={k}, of unclear size; pass group_size")
    return k // groups


def permutation_of(g_idx: Tensor | None, size: int, name: str) -> Tensor | None:
    """The order of K that makes each group a run. None if each already is."""
    if g_idx is None:
        return None
    runs = torch.arange(len(g_idx), device=g_idx.device) // size
    if bool((g_idx == runs).all()):
        return None
    in_order, permutation = g_idx.sort(stable=True)
    if not bool((in_order == runs).all()):
        raise ValueError(f"{name} does not give each group {size} columns, as group_size says")
    return permutation


def with_kernel_groups(
    codes: Tensor, scales: Tensor, zeros: Tensor | None, size: int, format: str
) -> dict[str, Any]:
    """Arguments of `Quantized.from_codes`, with longer groups than the kernels' cut into theirs."""
    k = codes.shape[-1]
    # A symmetric weight runs faster without its zero points.
    if zeros is not None and bool((zeros == (8 if format == "int4" else 128)).all()):
        zeros = None
    step = None if size == k else max(each for each in GROUP_SIZES if size % each == 0)
    if step not in (None, size):
        owners = torch.arange(0, k, step, device=scales.device) // size
        scales, zeros = scales[..., owners], None if zeros is None else zeros[..., owners]
    return {"codes": codes, "scales": scales, "zeros": zeros, "format": format, "group_size": step}
