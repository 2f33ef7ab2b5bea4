"""Random quantized operands, and products of them that are checked against float64."""

import pytest
import torch

import simplegemm
from simplegemm import Quantized, quantize
from simplegemm.benchmark.bounds import sum_error
from simplegemm.benchmark.check import check, poison
from simplegemm.configs import Sm90, WeightOnly, for_device
from simplegemm.core.dtypes import E4M3

from .harness import DEVICE, OMISSIONS, _bytes, _twin, random


def weight(*shape, format="int4", dtype=torch.bfloat16, permuted=False, **options):
    """Each run of 32 has its own size and mean, so a scale from the wrong place shows."""
    runs = (*shape[:-1], -(-shape[-1] // 32))
    size, mean = torch.rand(2, *runs, device=DEVICE).repeat_interleave(32, -1)[..., : shape[-1]]
    values = (torch.randn(shape, device=DEVICE) + mean) * 16**size / 64
    made = quantize(values.to(dtype), format, **options)
    if not permuted:
        return made
    order = torch.randperm(shape[-1], device=DEVICE)
    return Quantized.from_codes(
        *made.unpack()[:3], order, format=format, group_size=made.group_size
    )


def skip_unless_it_runs(config):
    if isinstance(config, WeightOnly):
        if torch.version.hip or torch.cuda.get_device_capability() < (8, 0):
            pytest.skip("the weight-only kernel needs Ampere or newer")
        if config.tma and not isinstance(for_device(), Sm90):
            pytest.skip("tma needs Hopper")


def checked_product(a, b, c=None, *, config=None, out_dtype=None, batch_invariant=False, **terms):
    """As `harness.checked_gemm`, for a Quantized B."""
    skip_unless_it_runs(config)
    if c is None:
        batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        c = random(*batch, a.shape[-2], b.shape[-2], dtype=out_dtype or a.dtype)
    if any(omits(c.numel() * a.shape[-1]) for omits in OMISSIONS):
        return None
    before = _twin(c if terms.get("beta") else poison(c))
    assert simplegemm.gemm(a, b, c, config=config, batch_invariant=batch_invariant, **terms) is c
    try:
        check(c, a, b.dequantize(a.dtype), old_c=before, **terms)
        assert torch.equal(_bytes(before.copy_(c)), _bytes(c)), "gemm wrote outside C"
    except AssertionError as error:
        error.add_note(str(simplegemm.plan(a, b, c, config=config, **terms)))
        raise
    return c


def block_scaled(m, n, k, dtype=E4M3, batch=()):
    """A, B and their scales, which differ so much that one from the wrong block shows."""
    shapes = ((m, -(-k // 128)), (-(-n // 128), -(-k // 128)))
    scales = (8 ** torch.rand(*batch, *shape, device=DEVICE) / 8 for shape in shapes)
    return random(*batch, m, k, dtype=dtype), random(*batch, n, k, dtype=E4M3), *scales


def block_product(a, b, scale_a, scale_b):
    """In float64, and the bound that a plain fp8 product of these terms has."""

    def widened(codes, scale):
        if scale is None or scale.numel() == 1:
            return codes.double() * (1 if scale is None else scale.double())
        rows, k = (torch.arange(size, device=DEVICE) for size in codes.shape[-2:])
        rows = rows if scale.shape[-2] == len(rows) else rows // 128
        return codes.double() * scale.double()[..., rows[:, None], k // 128 % scale.shape[-1]]

    a, b = widened(a, scale_a), widened(b, scale_b).mT
    exact, norm = a @ b, (a.square() @ b.square()).sqrt()
    return exact, sum_error(E4M3, None, a.shape[-1], exact.abs(), norm)


def assert_within(c, exact, error):
    bound = error + (exact.abs() + error) * (torch.finfo(c.dtype).eps / 2 + 2**-22)
    wrong = ~((c.double() - exact).abs() <= bound)
    assert not wrong.any(), f"{int(wrong.sum())} of {wrong.numel()}, from {wrong.nonzero()[0]}"


def checked_blocks(a, b, scale_a, scale_b, c=None, *, config=None):
    if c is None:
        batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        c = random(*batch, a.shape[-2], b.shape[-2], dtype=torch.bfloat16)
    if any(omits(c.numel() * a.shape[-1]) for omits in OMISSIONS):
        return
    before, terms = _twin(poison(c)), {"scale_a": scale_a, "scale_b": scale_b, "config": config}
    simplegemm.gemm(a, b, c, **terms)
    try:
        assert_within(c, *block_product(a, b, scale_a, scale_b))
        assert torch.equal(_bytes(before.copy_(c)), _bytes(c)), "gemm wrote outside C"
    except AssertionError as error:
        error.add_note(str(simplegemm.plan(a, b, c, **terms)))
        raise
