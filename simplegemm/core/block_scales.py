"""fp8 operands with a scale for each block: 1 x 128 of A, and 128 x 128 of B and of the gate."""

from torch import Tensor

BLOCK = 128
HEIGHTS = (1, BLOCK)  # of A's blocks and of B's
LARGEST_E4M3, SMALLEST_SCALE = 448, 2.0**-126


def blocks_shape(shape: tuple[int, ...], height: int) -> tuple[int, int]:
    """The last blocks may be ragged."""
    return -(-shape[-2] // height), -(-shape[-1] // BLOCK)


def dequantize(codes: Tensor, scales: Tensor, height: int) -> Tensor:
    """In fp32."""
    rows, k = codes.shape[-2:]
    spread = scales.repeat_interleave(height, -2)[..., :rows, :].repeat_interleave(BLOCK, -1)
    return codes.float() * spread[..., :k]
