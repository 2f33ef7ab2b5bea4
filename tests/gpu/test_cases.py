"""Faults that users have met in other GEMM libraries: offsets, edges, strides and aliasing."""

import pytest
import torch

import simplegemm
from simplegemm import gemm
from simplegemm.benchmark.check import check, poison
from simplegemm.core.dtypes import E4M3, FP16

from .harness import DEVICE, checked_gemm, embedded, operands, random, random_scale, supports

GIB = 2**30


def test_offsets_past_32_bits_in_c_then_in_a(family):
    if torch.cuda.mem_get_info()[0] < 6 * GIB:
        pytest.skip("needs 6 GiB of free GPU memory")
    ends = (slice(0, 130), slice(-130, None))
    a, b = operands(65537, 32768, 16)
    huge = gemm(a, b, poison(a.new_empty(65537, 32768)), config=family)
    for rows in ends:
        check(huge[rows], a[rows], b)

    b = random(16, 32768)
    c = gemm(huge, b, poison(a.new_empty(65537, 16)), config=family)
    for rows in ends:
        check(c[rows], huge[rows], b)

    far_apart = huge.as_strided((2, 64, 64), (2**31, 64, 1))
    checked_gemm(far_apart, random(64, 64), config=family)
    del huge, far_apart
    torch.cuda.empty_cache()


@pytest.mark.parametrize("width", [470, 472, 1, 511])
def test_nothing_is_stored_past_the_edge(family, width):
    big = torch.full((32, 512), 7, dtype=torch.half, device=DEVICE)
    checked_gemm(*operands(32, width, 64), big[:, :width], config=family)
    assert (big[:, width:] == 7).all()


@pytest.mark.parametrize("m", [1, 255, 257])
@pytest.mark.parametrize(("k", "pad"), [(72, 8), (70, 2), (70, 3)])
def test_nan_around_sliced_operands_is_not_loaded(family, m, k, pad):
    a, b = (embedded(each, pad=pad) for each in operands(m, 136, k))
    assert checked_gemm(a, b, config=family).isfinite().all()


@pytest.mark.parametrize("m", [1, 255, 257])
def test_row_scaled_fp8_loads_nothing_past_the_edge(family, m):
    """First with buffers that end where the operands do, for compute-sanitizer; then with NaN."""
    dtype = E4M3 if supports(family, E4M3) else FP16
    scales = (random_scale(rows, 1, dtype=dtype) for rows in (m, 136))
    exact = (*operands(m, 136, 64, dtype), *scales)
    for a, b, scale_a, scale_b in (exact, map(embedded, exact)):
        checked_gemm(a, b, scale_a=scale_a, scale_b=scale_b, config=family)


@pytest.mark.parametrize("moved", range(4), ids=["A", "B", "C", "bias"])
def test_alignment_is_not_remembered_with_the_shape(family, moved):
    for offset in (0, 1, 0, 4):
        tensors = [*operands(64, 64, 64), random(64, 64), random(1, 64)]
        tensors[moved] = embedded(tensors[moved], offset=offset)
        checked_gemm(*tensors[:3], bias=tensors[3][0], config=family)


def test_ambiguous_strides(family):
    column = random(32).as_strided((32, 1), (1, 1))
    checked_gemm(column, random(48, 1), config=family)
    checked_gemm(column.mT, random(48, 32), config=family)
    b = random(48, 64)
    for a in (random(1, 64).expand(32, 64), random(32, 1).expand(32, 64), random(32, 64)):
        checked_gemm(a, b, config=family)


def test_one_tensor_as_both_operands_then_two(family):
    a, b = operands(64, 64, 64)
    for pair in ((a, a), (a, a), (a, b), (b, b)):
        checked_gemm(*pair, config=family)


def test_a_lazily_negated_view_is_not_taken_for_a_plain_one(family):
    a, b = operands(64, 64, 64)
    assert torch.equal(-gemm(a, b, config=family), gemm(torch._neg_view(a), b, config=family))


def test_zero_coefficients_hide_nan(family):
    a, b = operands(96, 80, 64)
    c = checked_gemm(a, b, poison(random(96, 80)), beta=0, config=family)
    expected = 2 * c
    gemm(poison(a), poison(b), c, alpha=0, beta=2, config=family)
    assert torch.equal(c, expected)
    assert (gemm(a, b, poison(c), alpha=0, config=family) == 0).all()


def test_an_empty_k_leaves_beta_times_c(family):
    a, b = operands(2, 3, 0)
    c = random(2, 3)
    assert torch.equal(gemm(a, b, c.clone(), beta=0.5, config=family), 0.5 * c)
    assert torch.equal(gemm(a, b, config=family), torch.zeros_like(c))


@pytest.mark.parametrize(("batch", "m", "n"), [((), 0, 8), ((), 8, 0), ((0,), 8, 8), ((2,), 0, 0)])
def test_an_empty_result(family, batch, m, n):
    a, b = operands(m, n, 16, batch=batch)
    c = gemm(a, b, config=family)
    assert (c.shape, c.dtype, c.device) == ((*batch, m, n), a.dtype, a.device)
    assert gemm(a, b, c, beta=1, config=family) is c


def test_aliasing_is_refused_and_nothing_is_written(family):
    a, b = operands(64, 64, 64)
    checked_gemm(a, b, config=family)  # so that the calls below are repeated ones
    before = a.clone()
    for arguments in ((a, a, a), (a, b, a), (b, a, a), (a, b, a.mT)):
        with pytest.raises(ValueError, match="C shares memory with [AB]"):
            gemm(*arguments, config=family)
    with pytest.raises(ValueError, match="C shares memory with bias"):
        gemm(b, b, a, bias=a[63], config=family)
    for strides in ((0, 1), (32, 1)):
        with pytest.raises(ValueError, match="C overlaps itself"):
            gemm(b, b, a.as_strided((64, 64), strides), config=family)
    assert torch.equal(a, before)


@pytest.mark.parametrize("dimension", [0, 1], ids=["stacked", "interleaved"])
def test_disjoint_slices_of_one_buffer_work(family, dimension):
    buffer = torch.cat([random(64, 64) for _ in range(3)], dimension)
    checked_gemm(*buffer.chunk(3, dimension), config=family)


def test_split_k_gives_the_same_bits_every_time(family):
    a, b = operands(4, 256, 16384)
    assert simplegemm.plan(a, b, config=family).config.split_k > 1
    first = checked_gemm(a, b, config=family)
    assert (torch.stack([gemm(a, b, config=family) for _ in range(200)]) == first).all()


@pytest.mark.parametrize("batch", [(), (3,)])
def test_an_odd_tile_count_does_not_hang(family, batch):
    a, b = operands(1408, 1408, 384, batch=batch)
    checked_gemm(a, b, config=family)
    if isinstance(family, simplegemm.configs.Sm90):
        for cluster in ((2, 1), (1, 2)):
            checked_gemm(a, b, config=type(family)(tile=(128, 128, 64), cluster=cluster))


def test_host_and_gpu_operands_are_not_mixed():
    a, b = operands(64, 64, 64)
    gemm(a, b)
    with pytest.raises(ValueError, match="B is on cpu but A is on cuda"):
        gemm(a, b.cpu())


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_operands_on_another_gpu_run_there(family):
    a, b = operands(64, 64, 64)
    expected = checked_gemm(a, b, config=family)
    c = gemm(a.to("cuda:1"), b.to("cuda:1"), config=family)
    assert (c.get_device(), torch.cuda.current_device()) == (1, 0)
    assert torch.equal(c.to("cuda:0"), expected)
    with pytest.raises(ValueError, match="B is on cuda:1 but A is on cuda:0"):
        gemm(a, b.to("cuda:1"), config=family)


def test_the_call_after_running_out_of_memory_works(family):
    tall = random(2**20, 8)
    with pytest.raises(torch.OutOfMemoryError):
        gemm(tall, tall, config=family)  # C would take 2 TiB

    a, b = tall.as_strided((2**20, 2**20), (3, 3)), tall.view(8, 2**20)  # and so would A's copy
    c = torch.full_like(tall, 7)
    assert simplegemm.plan(a, b, c, config=family).workspace_bytes >= 2048 * GIB
    with pytest.raises(torch.OutOfMemoryError):
        gemm(a, b, c, config=family)
    assert (c == 7).all()
    checked_gemm(*operands(64, 64, 64), config=family)
