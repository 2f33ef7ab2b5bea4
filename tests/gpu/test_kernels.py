"""Every kernel that selection can pick, with each of its ways to share out K."""

from dataclasses import replace

import pytest
import torch

import simplegemm
from simplegemm import configs
from simplegemm.configs import Sm89, Sm90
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
MAX_KERNELS = 20  # of a family, for one type
# Complex types run the real kernels.
REAL_KINDS = [kind for kind in KINDS if not kind.dtype.is_complex]


def kernels_of(family, kind):
    """The candidates, by the kernel that they share."""
    found = {}
    for example in EXAMPLES:
        for config in harness.candidates(family, kind, *example):
            found.setdefault(config.compiled, {})[config] = None
    assert len(found) <= MAX_KERNELS
    return [list(found[kernel]) for kernel in sorted(found, key=repr)]


def run(kind, config, m, n, k, batch=(), **terms):
    a, b = operands(m, n, k, kind.dtype, batch=batch, b_dtype=kind.b_dtype)
    return checked_gemm(a, b, precision=kind.precision, config=config, **terms)


@pytest.mark.parametrize("share", range(2))  # so that two workers compile a family's kernels
@pytest.mark.parametrize("kind", REAL_KINDS, ids=str)
def test_each_kernel_and_split(family, kind, share):
    if isinstance(family, Sm89) and kind.dtype not in (dtypes.FP16, *dtypes.FP8):
        pytest.skip("Sm80's instructions, in tiles that the fp16 case runs")
    for variants in kernels_of(family, kind)[share::2]:
        for config in variants:
            if config.split_k == 1 and not torch.version.hip:
                for size in SIZES:
                    run(kind, config, *size)
                run(kind, config, 136, 264, 400, batch=(5,))
            elif not config.splits_through_workspace or _sums_need_no_new_kernel(kind):
                run(kind, config, 64, 64, 8192)
                run(kind, config, 56, 40, 7000, batch=() if torch.version.hip else (2,))


def _sums_need_no_new_kernel(kind):
    """Or are worth one: fp16 stands in for the types whose output is not their accumulator."""
    return kind.dtype in (dtypes.FP16, kind.dtype.sum_type, dtypes.INT8)


@pytest.mark.parametrize("index", range(MAX_KERNELS))
def test_each_kernel_of_this_gpu_with_every_term_and_an_unaligned_c(index):
    """The kernels that store whole tiles are compiled for their terms, so the matrix omits them."""
    family, kind = configs.for_device(), KINDS[index % 2]
    gpu = device.describe(torch.cuda.current_device())
    kernels = [each for each in family.kernels(gpu) if each.stores_with_tma]
    if index >= len(kernels):
        pytest.skip(f"{family} has {len(kernels)} kernels that store whole tiles")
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
def test_a_persistent_kernel_with_more_blocks_than_fit_at_once(cluster):
    if not harness.runs_here(Sm90):
        pytest.skip("needs Hopper")
    config = Sm90((128, 128, 64), split_k=1, cluster=cluster, schedule="pingpong", stream_k=False)
    a, b = operands(504, 488, 72, batch=(401,))
    workers = simplegemm.plan(a, b, config=config).steps[-1].arguments.schedule.workers.value
    assert workers * config.blocks_per_worker > device.describe(a.get_device()).sms
    checked_gemm(a, b, config=config)


@pytest.mark.parametrize("stream_k", [False, True])
@pytest.mark.parametrize(
    ("tile", "cluster", "schedule"),
    [((128, 256, 64), (1, 1), "cooperative"), ((128, 192, 64), (2, 1), "pingpong")],
    ids=str,
)
def test_a_long_product_in_several_launches(tile, cluster, schedule, stream_k):
    if not harness.runs_here(Sm90):
        pytest.skip("needs Hopper")
    config = Sm90(tile, split_k=1, cluster=cluster, schedule=schedule, stream_k=stream_k)
    a, b = operands(2040, 3320, 32_776, batch=(4,))
    c = random(4, 2040, 3320, dtype=dtypes.FP16)
    terms = {"alpha": 0.01, "beta": 0.5} if schedule == "cooperative" else {}  # a repeat would show
    assert len(simplegemm.plan(a, b, c, config=config, **terms).steps) > 1
    checked_gemm(a, b, c, config=config, **terms)
