"""`quantize_activations`: A and `scale_a` for a product with block scales."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..core.block_scales import BLOCK, LARGEST_E4M3, SMALLEST_SCALE
from ..core.device import SHARED_MEMORY, describe
from ..core.operand import VECTOR_BYTES
from ..core.problem import MAX_SIZE, ceil_div, round_up
from ..nvidia import quantize
from ..quantized.weights import FLOATS
from .calls import launch_pass
from .operands import describe_operand
from .schema import library
from .storage import check_storage

library.define("quantize_activations(Tensor x) -> (Tensor, Tensor)")


def quantize_activations(x: Tensor) -> tuple[Tensor, Tensor]:
    """`x` in e4m3, and an fp32 scale for each 128 of its last dimension: A and `scale_a`.

    A block's largest magnitude becomes 448. The scales are column-major, which loads fastest.
    """
    if not isinstance(x, Tensor) or x.dtype not in FLOATS:
        kind = x.dtype if isinstance(x, Tensor) else f"a {type(x).__name__}"
        raise TypeError(f"x is {kind}; pass a tensor of {' or '.join(map(str, FLOATS))}")
    if x.ndim < 2:
        raise ValueError(f"x has shape {tuple(x.shape)}; it must be M x K")
    codes, scales = torch.ops.simplegemm.quantize_activations(x.detach().flatten(0, -2))
    return codes.unflatten(0, x.shape[:-1]), scales.unflatten(0, x.shape[:-1])


@torch.library.register_fake("simplegemm::quantize_activations", lib=library)
def _new_results(x: Tensor) -> tuple[Tensor, Tensor]:
    """Rows of codes are padded, so that `gemm` reads them in place."""
    m, k = x.shape
    codes = x.new_empty((m, round_up(k, VECTOR_BYTES)), dtype=torch.float8_e4m3fn)
    scales = x.new_empty((ceil_div(k, BLOCK), m), dtype=torch.float32)
    return codes[:, :k], scales.mT


def _run(x: Tensor) -> tuple[Tensor, Tensor]:
    check_storage("x", x)
    if max(*x.shape, x.numel() // BLOCK) > MAX_SIZE:
        raise ValueError(f"x has shape {tuple(x.shape)}; the limit is {MAX_SIZE:,} rows or blocks")
    codes, scales = _new_results(x)
    if x.numel() == 0:
        return codes, scales
    capability = describe(x.get_device()).capability if x.is_cuda else (0, 0)
    if capability >= (8, 9) and capability in SHARED_MEMORY:  # the others cannot convert to fp8
        tensors, shape = (x.resolve_neg(), codes, scales), (x.shape[0], x.shape[1])
        operands = (describe_operand(*each, shape, ()) for each in zip("ABC", tensors, strict=True))
        launch_pass(quantize.launch, tuple(operands), *tensors)
    else:
        blocks = pad(x.float(), (0, -x.shape[1] % BLOCK)).unflatten(1, (-1, BLOCK))
        scales.copy_((blocks.abs().amax(-1) * (1 / LARGEST_E4M3)).clamp(min=SMALLEST_SCALE))
        codes.copy_((blocks / scales[..., None]).flatten(1)[:, : x.shape[1]])
    return codes, scales


library.impl("quantize_activations", _run, "CompositeExplicitAutograd")
