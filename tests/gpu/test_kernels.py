"""Every kernel that selection can pick, with each of its ways to share out K."""

from dataclasses import replace
from random import Random

import pytest
import torch

import simplegemm
from simplegemm import configs
from simplegemm.configs import Sm89, Sm90
from simplegemm.configs.sm90_kernels import MULTICASTS, SPLIT_CLUSTERS
from simplegemm.core import device, dtypes

from . import harness
from .harness import (
    KINDS,
    checked_gemm,
    embedded,
    fits_in_registers,
    operands,
    random,
    random_scale,
    skip_unless_supported,
)

# Each has few tiles and a long K, so that every split is a candidate.
EXAMPLES = [(64, 64, 8192), (63, 63, 8191)]
SIZES = [
    (1, 8, 16),
    (8, 1000, 2048),
    (264, 392, 1040),
    (1408, 1408, 384),  # an odd count of tiles, for clusters
    (2900, 3112, 528),  # more tiles than blocks, so that persistent ones loop
]
SHARES = 6  # so that several workers compile a family's kernels
# Complex types run the real kernels.
REAL_KINDS = [kind for kind in KINDS if not kind.dtype.is_complex]


def kernels_of(family, kind):
    """The candidates, by the kernel that they share."""
    found = {}
    for example in EXAMPLES:
        for config in harness.candidates(family, kind, *example):
            found.setdefault(config.compiled, {})[config] = None
    return [list(found[kernel]) for kernel in sorted(found, key=repr)]


def run(kind, config, m, n, k, batch=(), **terms):
    a, b = operands(m, n, k, kind.dtype, batch=batch, b_dtype=kind.b_dtype)
    return checked_gemm(a, b, precision=kind.precision, config=config, **terms)


@pytest.mark.parametrize("share", range(SHARES))
@pytest.mark.parametrize("kind", REAL_KINDS, ids=str)
def test_each_kernel_and_split(family, kind, share):
    """Hopper's many tiles all run for bf16, and a sample of them for the other types."""
    if isinstance(family, Sm89) and kind.dtype not in (dtypes.FP16, *dtypes.FP8):
        pytest.skip("Sm80's instructions, in tiles that the fp16 case runs")
    kernels, dice = kernels_of(family, kind)[share::SHARES], Random(f"{kind} {share}")
    if isinstance(family, Sm90) and kind.dtype != dtypes.BF16:
        kernels = dice.sample(kernels, min(len(kernels), 1))
    for variants in kernels:
        for config in dice.sample(variants, min(len(variants), 6)):
            if not (config.splits_through_workspace or torch.version.hip):
                for size in SIZES:
                    run(kind, config, *size)
                run(kind, config, 136, 264, 400, batch=(5,))
            elif not config.splits_through_workspace or _sums_need_no_new_kernel(kind):
                run(kind, config, 64, 64, 8192)
                run(kind, config, 56, 40, 7000, batch=() if torch.version.hip else (2,))


def _sums_need_no_new_kernel(kind):
    """Or are worth one: fp16 stands in for the types whose output is not their accumulator."""
    return kind.dtype in (dtypes.FP16, kind.dtype.sum_type, dtypes.INT8)


PERSISTENT = [
    Sm90((128, 256, 64), schedule="cooperative", cluster=(2, 1)),
    Sm90((128, 128, 64), schedule="cooperative", cluster=(1, 1)),
    Sm90((128, 160, 64), schedule="pingpong", cluster=(2, 2)),
    Sm90((64, 48, 128), schedule="pingpong", cluster=(3, 1)),
]
SWAPPED = [
    Sm90((144, 128, 64), schedule="cooperative"),
    Sm90((160, 256, 64), schedule="cooperative"),
    Sm90((96, 64, 64), schedule="pingpong"),
]


@pytest.fixture
def hopper():
    if not harness.runs_here(Sm90):
        pytest.skip("needs Hopper")


@pytest.mark.parametrize("index", range(len(PERSISTENT)))
def test_persistent_kernels_with_every_term_and_an_unaligned_c(hopper, index):
    """The kernels that store whole tiles are compiled for their terms, so the matrix omits them."""
    kind, kernels = KINDS[index % 2], PERSISTENT
    activation = ("gelu_tanh", "silu", "gelu", "relu")[index % 4]
    for stream_k in (False, True):
        config = replace(kernels[index], split_k=1, stream_k=stream_k)
        for m, n, k in [(200, 264, 1040), (2900, 1800, 528)]:
            terms = {"alpha": 0.1, "beta": -0.5, "activation": activation}
            terms |= {"bias": random(n, dtype=kind.dtype), "scale_a": random_scale(m, 1)}
            c = random(m, n, dtype=kind.dtype)
            for term in ("scale_a", "beta"):
                if not fits_in_registers(*operands(m, n, k, kind.dtype), c, config=config, **terms):
                    del terms[term]
            run(kind, config, m, n, k, c=embedded(c, pad=8), **terms)
            run(kind, config, m, n, k, c=embedded(c, offset=1, pad=3), **terms)
            layout = ("kn", "mk", "mn")[index % 3]
            a, b = operands(m + 4, n, k, kind.dtype, layout, batch=(2,))
            checked_gemm(a, b, config=config, out_dtype=dtypes.FP32)


@pytest.mark.parametrize("cluster", [(1, 1), (2, 2)], ids=str)
def test_a_persistent_kernel_with_more_blocks_than_fit_at_once(hopper, cluster):
    config = Sm90((128, 128, 64), split_k=1, cluster=cluster, schedule="pingpong", stream_k=False)
    a, b = operands(504, 488, 72, batch=(401,))
    blocks = simplegemm.plan(a, b, config=config).steps[-1].arguments.blocks
    assert blocks > device.describe(a.get_device()).sms
    checked_gemm(a, b, config=config)


@pytest.mark.parametrize("cluster", MULTICASTS + SPLIT_CLUSTERS, ids=str)
def test_each_cluster_with_an_old_c_that_waits_in_registers(hopper, cluster):
    config = Sm90((128, 128, 64), split_k=1, cluster=cluster, schedule="pingpong", stream_k=False)
    for m, n in [(300, 520), (2901, 1800)]:
        run(KINDS[0], config, m, n, 1040, c=embedded(random(m, n), pad=8), beta=-0.5)


@pytest.mark.parametrize("cluster", SPLIT_CLUSTERS, ids=str)
@pytest.mark.parametrize("tile", [(128, 128, 64), (160, 128, 64)], ids=str)
def test_a_split_activates_every_chunk_and_stores_only_its_own(hopper, tile, cluster):
    config = Sm90(tile, split_k=1, cluster=cluster, schedule="pingpong", stream_k=False)
    for m, n in [(300, 520), (2901, 1800)]:
        for dtype in (dtypes.FP16, dtypes.BF16, dtypes.FP32):
            terms = {"alpha": 0.1, "bias": random(n, dtype=dtype), "activation": "gelu_tanh"}
            run(KINDS[0], config, m, n, 1040, **terms)


@pytest.mark.parametrize("config", SWAPPED, ids=str)
def test_swapped_tiles_apply_each_vector_along_its_own_axis(hopper, config):
    for cluster, (m, n) in [((1, 1), (1, 8)), ((1, 2), (2901, 1800)), ((2, 1, 2), (300, 520))]:
        terms = {"bias": random(n), "scale_a": random_scale(m, 1), "scale_b": random_scale(n, 1)}
        own = replace(config, cluster=cluster, split_k=1, stream_k=False)
        run(KINDS[0], own, m, n, 1040, batch=(2,), alpha=0.1, activation="relu", **terms)


@pytest.mark.parametrize(("split_k", "stream_k"), [(1, False), (1, True), (2, True)])
@pytest.mark.parametrize("config", PERSISTENT[:2], ids=str)
def test_drawn_tiles_give_the_same_bits_beside_another_stream(hopper, config, split_k, stream_k):
    config = replace(config, split_k=split_k, stream_k=stream_k)
    a, b = operands(3320, 4200, 2056, dtypes.BF16)
    assert simplegemm.plan(a, b, config=config).steps[-1].arguments.schedule.is_dynamic
    alone = checked_gemm(a, b, config=config)
    streams = [torch.cuda.Stream() for _ in range(3)]
    results = []
    for stream in streams * 4:
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            results.append(simplegemm.gemm(a, b, config=config))
    torch.cuda.synchronize()
    assert all(torch.equal(each, alone) for each in results)


def test_a_carve_out_leaves_sms_free(hopper):
    a, b = operands(4096, 8448, 256, dtypes.BF16)
    config = replace(PERSISTENT[1], split_k=1, stream_k=True)
    checked_gemm(a, b, config=config)
    torch._C._set_sm_carveout_experimental(20)
    try:
        blocks = simplegemm.plan(a, b, config=config).steps[-1].arguments.blocks
        assert blocks == device.describe(a.get_device()).sms - 20
        checked_gemm(a, b, config=config)
    finally:
        torch._C._set_sm_carveout_experimental(None)


@pytest.mark.parametrize(("m", "k"), [(1, 2**27), (8, 2**24), (64, 2**20), (128, 2**19)])
def test_a_long_fp32_sum_does_not_drift(m, k):
    """The floor is a result's own rounding, which the vendor's sum may beat by luck."""
    a, b = (torch.rand(m, k, device="cuda") for _ in "ab")
    exact = a.double() @ b.double().T
    ours, vendor = ((c / exact - 1).abs().max().item() for c in (simplegemm.gemm(a, b), a @ b.T))
    assert ours <= 3 * max(vendor, 2**-24)


@pytest.mark.parametrize("kind", [KINDS[1], KINDS[4], KINDS[5], KINDS[6], KINDS[-1]], ids=str)
def test_batch_invariant_rows_keep_their_bits(kind):
    skip_unless_supported(configs.for_device(), kind.dtype, kind.precision)
    a, b = operands(1500, 1024, 4104, kind.dtype)
    options = {"precision": kind.precision, "batch_invariant": True}
    whole = simplegemm.gemm(a, b, **options)
    for m in (1, 40, 150, 700):
        assert torch.equal(simplegemm.gemm(a[:m], b, **options), whole[:m])
