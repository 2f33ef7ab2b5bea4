"""fp8 weights that meet fp8 activations, for `from_pretrained(fp8_activations=True)`."""

import warnings
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from ...core.block_scales import BLOCK, blocks_shape
from ...quantized import Quantized
from ..quantized_product import BlockScaled
from .weight import QuantizedWeight


class BlockScaledWeight(QuantizedWeight):
    """Holds plain fp8 rows, which the fp8 kernels read. It is saved as any other weight is."""

    @property
    def value(self) -> Any:
        return BlockScaled(self._buffers["codes"], self._buffers["scales"], self.dtype)

    def _buffers_for(self, weight: Quantized) -> dict[str, Tensor | None]:
        if not has_block_scales(weight):
            raise ValueError(f"the layer takes fp8 with a scale for each block, not {weight}")
        codes, scales, *_ = weight.unpack()
        scales = scales[..., ::BLOCK, :].expand(
            *weight.shape[:-2], *blocks_shape(weight.shape, BLOCK)
        )
        return {"codes": codes.contiguous(), "scales": scales.float().contiguous()}

    def _stored(self) -> Quantized:
        """On the CPU: a `state_dict` on the GPU would be a second copy of the model there."""
        weight = replace(Quantized.from_fp8(*self.value[:2]), dtype=self.dtype)
        return weight if weight.codes.is_meta else weight.cpu()

    def extra_repr(self) -> str:
        return f"{'x'.join(map(str, self.shape))}, fp8 in blocks, with fp8 activations"


def use_fp8_activations(model: nn.Module) -> None:
    """For each weight that has block scales. The others keep their 16-bit activations."""
    for module in [each for each in model.modules() if each._modules]:
        for name, child in module.named_children():
            if type(child) is QuantizedWeight and has_block_scales(child.value):
                block_scaled = BlockScaledWeight(child.value, child.orders)
                module.add_module(name, block_scaled.train(child.training))
    if not any(isinstance(each, BlockScaledWeight) for each in model.modules()):
        warnings.warn(
            "fp8_activations changes nothing: no weight is fp8 in blocks of 128 x 128", stacklevel=3
        )


def has_block_scales(weight: Quantized) -> bool:
    """Whether each 128 rows share their scales, in groups of 128."""
    is_plain = weight.format == "fp8" and weight.permutation is None
    if not is_plain or weight.group_size not in (BLOCK, None):
        return False
    scales = weight.scales[..., : weight.shape[-2]]  # groups x rows
    blocks = scales[..., ::BLOCK].repeat_interleave(BLOCK, -1)[..., : weight.shape[-2]]
    return scales.is_meta or scales.equal(blocks)
