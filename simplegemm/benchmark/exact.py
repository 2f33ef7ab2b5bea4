"""Products to about 100 bits, in pairs of float64, to judge results that float64 cannot."""

import torch
from torch import Tensor

BLOCK_TERMS = 2**20  # held at a time
SPLITTER = 2.0**27 + 1

Pair = tuple[Tensor, Tensor]  # a rounded value, and what the rounding dropped


def error(c: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """C - A @ B.T, for matrices of fp64 or complex128 whose terms lie within 2^±960."""
    if c.is_complex():
        a, b = a.resolve_conj(), b.resolve_conj()
        pairs = torch.cat((a.real, a.imag), -1)
        real = error(c.real, pairs, torch.cat((b.real, -b.imag), -1))
        return torch.complex(real, error(c.imag, pairs, torch.cat((b.imag, b.real), -1)))
    high, low = product(a, b)
    return (c - high) - low


def relative_error(c: Tensor, a: Tensor, b: Tensor) -> float:
    """The norm of the error over the norm of the result."""
    return (error(c, a, b).norm() / c.norm()).item()


def elementwise_error(c: Tensor, a: Tensor, b: Tensor) -> float:
    """The root mean square of each element's error over its |A| @ |B|.T, where that is not 0.

    Unlike a norm, this does not let large rows hide the errors of small ones.
    """
    errors = error(c, a, b).abs()
    return (errors / (a.abs() @ b.abs().mT)).where(errors != 0, 0).square().mean().sqrt().item()


def product(a: Tensor, b: Tensor) -> Pair:
    rows = max(1, BLOCK_TERMS // b.numel())
    blocks = [_sum(*_two_product(part[:, None], b)) for part in a.split(rows)]
    return torch.cat([high for high, _ in blocks]), torch.cat([low for _, low in blocks])


def _two_product(x: Tensor, y: Tensor) -> Pair:
    """Dekker's method: halves of 26 bits multiply exactly."""
    (x_high, x_low), (y_high, y_low), rounded = _halves(x), _halves(y), x * y
    return rounded, (x_high * y_high - rounded) + x_high * y_low + x_low * y_high + x_low * y_low


def _halves(x: Tensor) -> Pair:
    scaled = SPLITTER * x
    high = scaled - (scaled - x)
    return high, x - high


def _sum(terms: Tensor, small_terms: Tensor) -> Pair:
    """Along the last dimension, as a tree. Knuth's two-sum recovers each rounding."""
    dropped = small_terms.sum(-1)
    while terms.shape[-1] > 1:
        x, y = torch.nn.functional.pad(terms, (0, terms.shape[-1] % 2)).chunk(2, -1)
        terms = x + y
        from_y = terms - x
        dropped += ((x - (terms - from_y)) + (y - from_y)).sum(-1)
    return terms[..., 0], dropped
