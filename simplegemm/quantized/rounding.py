"""`quantize`: each weight is rounded to the nearest value that its group can hold."""

from types import EllipsisType

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..core.packing import FORMAT_BITS
from .weights import FLOATS, Quantized, check_shape, checked_group_size

USUAL_GROUP_SIZES = {"int4": 128, "mxfp4": 32}  # 8 bits need only a scale for each row
ELEMENTS_AT_ONCE = 2**24  # bounds the fp32 temporaries
LARGEST = {"int4": 7, "int8": 127, "fp8": 448}


@torch.no_grad()
def quantize(
    weight: Tensor,
    format: str,
    *,
    group_size: int | None | EllipsisType = ...,
    zero_point: bool = False,
) -> Quantized:
    """An N x K or G x N x K weight as "int4", "int8", "fp8" (e4m3) or "mxfp4", on its device.

    `group_size` neighbours along K share a scale: 32, 64, 128, or None for a whole row. It is by
    default 128 for int4, 32 for mxfp4 and a whole row otherwise. The integer formats are symmetric
    about zero, unless `zero_point` gives each group its own.
    """
    check_shape("weight", weight)
    if weight.dtype not in FLOATS:
        raise TypeError(f"weight is {weight.dtype}; pass {' or '.join(map(str, FLOATS))}")
    k = weight.shape[-1]
    wanted = USUAL_GROUP_SIZES.get(str(format)) if group_size is ... else group_size
    size = checked_group_size(format, wanted, k)
    if zero_point and not format.startswith("int"):
        raise ValueError(f"{format} has no zero points; leave zero_point out")
    parts = []
    for rows in weight.flatten(0, -2).split(max(1, ELEMENTS_AT_ONCE // k)):
        if not rows.is_meta and not rows.isfinite().all():
            raise ValueError("weight holds an infinity or a NaN; only finite values have codes")
        groups = pad(rows.float(), (0, -k % (size or k))).unflatten(-1, (-1, size or k))
        # int4 is widened fastest with scales of the activations' type.
        scale_type = weight.dtype if format == "int4" else torch.float32
        codes, *others = (
            _to_mxfp4(groups) if format == "mxfp4" else _to(format, groups, scale_type, zero_point)
        )
        parts.append([codes.flatten(1)[:, :k], *(each[..., 0] for each in others)])
    whole = (torch.cat(each).unflatten(0, weight.shape[:-1]) for each in zip(*parts, strict=True))
    return Quantized.from_codes(*whole, format=format, group_size=size, dtype=weight.dtype)


def _to(format: str, groups: Tensor, scale_type: torch.dtype, zero_point: bool) -> list[Tensor]:
    """Codes and scales, and zero points if they are wanted."""
    most = 2 ** FORMAT_BITS[format] - 1
    low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).relu()
    step = high / most - low / most if zero_point else torch.maximum(high, -low) / LARGEST[format]
    limits = torch.finfo(scale_type)
    scales = step.to(scale_type)
    # A subnormal scale may round far down, or to zero, which would clip the group's largest.
    scales = torch.where(step < limits.tiny, scales + limits.tiny * limits.eps, scales)
    steps = groups / scales
    if format == "fp8":
        return [steps.clamp(-LARGEST[format], LARGEST[format]).to(torch.float8_e4m3fn), scales]
    reach = (limits.max / scales.float()).floor()  # further steps would round to infinity
    zeros = (-low / scales).round().clamp(0, most) if zero_point else torch.tensor((most + 1) // 2)
    codes = (steps.round().clamp(-reach, reach) + zeros).clamp(0, most).to(torch.uint8)
    return [codes, scales, zeros.to(torch.uint8)] if zero_point else [codes, scales]


def _to_mxfp4(groups: Tensor) -> list[Tensor]:
    """As the OCP's rule has it, a group's largest is scaled to between 4 and 8, and clips at 6."""
    exponents = ((groups.abs().amax(-1, keepdim=True).view(torch.int32) >> 23) - 2).clamp(min=0)
    scaled = (groups * ((254 - exponents) << 23).view(torch.float32)).abs()
    # The magnitudes are 0, 0.5, 1, 1.5, 2, 3, 4 and 6: three evenly spaced runs.
    codes = torch.minimum(torch.minimum(2 * scaled, scaled + 2), scaled / 2 + 4).round()
    return [(codes.clamp(max=7) + 8 * groups.signbit()).to(torch.uint8), exponents.to(torch.uint8)]
