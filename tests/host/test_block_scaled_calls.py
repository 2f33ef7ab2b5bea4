"""Scales for blocks of 128, on the reference path."""

import pytest
import torch

from simplegemm import gemm, plan, quantize_activations

pytestmark = pytest.mark.filterwarnings("ignore:simplegemm found no GPU")


def operands(m, n, k):
    """Small whole numbers and powers of two, so that every sum is exact."""
    torch.manual_seed(0)
    a, b = (torch.randint(-4, 5, (rows, k)).to(torch.float8_e4m3fn) for rows in (m, n))
    scales = (2.0 ** torch.randint(-2, 3, (rows, -(-k // 128))) for rows in (m, -(-n // 128)))
    return a, b, *scales


def exact(a, b, scale_a, scale_b):
    total = torch.zeros(len(a), len(b))
    for block, (left, right) in enumerate(zip(a.split(128, 1), b.split(128, 1), strict=True)):
        of_b = scale_b[torch.arange(len(b)) // 128, block]
        total += scale_a[:, block, None] * of_b * (left.float() @ right.float().T)
    return total


@pytest.mark.parametrize("sizes", [(5, 300, 260), (1, 129, 128), (7, 100, 129), (2, 256, 256)])
def test_each_block_has_its_scale(sizes):
    a, b, scale_a, scale_b = given = operands(*sizes)
    for of_a in (scale_a, scale_a.T.contiguous().T):
        c = gemm(a, b, scale_a=of_a, scale_b=scale_b, out_dtype=torch.float32)
        assert torch.equal(c, exact(*given))


def test_experts_and_their_gates_have_their_own():
    (a, b, scale_a, scale_b), ends = operands(6, 130, 256), torch.tensor([2, 6], dtype=torch.int32)
    b, scale_b = torch.stack([b, b.view(torch.int8).flip(0).view(b.dtype)]), scale_b.expand(2, 2, 2)
    terms = {"gate": b, "scale_gate": 2 * scale_b, "groups": ends, "out_dtype": torch.float32}
    c = gemm(a, b, scale_a=scale_a, scale_b=scale_b, **terms)
    for group, rows in enumerate((slice(2), slice(2, 6))):
        assert torch.equal(c[rows], 2 * exact(a[rows], b[group], scale_a[rows], scale_b[0]) ** 2)


def test_shapes_of_row_and_tensor_scales_keep_their_meaning():
    a, b, _, _ = operands(4, 200, 100)
    for scale_b in (torch.ones(200, 1), torch.ones(1, 1), torch.ones(())):
        assert not plan(a, b, scale_a=torch.ones(4, 1), scale_b=scale_b).problem.has_block_scales


def test_other_shapes_are_refused_with_the_right_ones():
    a, b, scale_a, scale_b = operands(4, 300, 256)
    for wrong in (scale_b.T, scale_b[:2], torch.ones(300, 2)):
        with pytest.raises(ValueError, match=r"one for each block, as \(3, 2\)"):
            gemm(a, b, scale_a=scale_a, scale_b=wrong)
    with pytest.raises(ValueError, match="scale_a has shape"):
        gemm(a.bfloat16(), b.bfloat16(), scale_a=scale_a)
    with pytest.raises(ValueError, match="scale_gate"):
        gemm(a, b[:9], scale_b=scale_b[:1], gate=b[:9])


def test_quantized_activations_are_within_fp8s_rounding():
    x = torch.randn(2, 3, 200, generator=torch.Generator().manual_seed(0))
    x[0, 0, :128] = 0
    traced = torch.compile(quantize_activations, fullgraph=True, dynamic=True, backend="aot_eager")
    for codes, scales in (quantize_activations(x), traced(x)):
        spread = scales.repeat_interleave(128, -1)[..., :200]
        assert ((codes.float() * spread - x).abs() <= x.abs() / 16 + spread / 1024).all()
        assert (codes.float().abs().amax(-1) == 448).all()
    assert quantize_activations(x[0, :0])[1].shape == (0, 2)
