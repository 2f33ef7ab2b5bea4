"""Batches that are found through arrays of pointers, as `stress batched` runs them."""

import pytest
import torch

from simplegemm import configs
from simplegemm.benchmark.cases import Case
from simplegemm.benchmark.check import check
from simplegemm.core.dtypes import BF16, C64, E4M3, FP16, FP32, FP64, INT8
from simplegemm.stress import batched

from .harness import supports

ORDERS = [2, 0, 1], [1, 1, 0], [2, 1, 0]  # A's, B's and C's: no stride gives these


@pytest.mark.skipif(torch.version.hip is not None, reason="only NVIDIA's kernels follow pointers")
@pytest.mark.parametrize(
    "case",
    [
        Case(BF16, 1024, 1536, 256, 3),
        Case(BF16, 1024, 1536, 256, 3, "mn", FP32, beta=0.5),
        Case(FP16, 192, 256, 320, 3, out_dtype=FP32, beta=0.5),  # TMA boxes lie past the edges
        Case(BF16, 16, 256, 8192, 3),  # K is split
        Case(FP16, 255, 257, 129, 3, beta=0.5),  # unaligned
        Case(FP16, 256, 256, 128, 3, config=configs.Sm75()),
        Case(E4M3, 256, 256, 256, 3, "mn"),  # transposed first
        Case(INT8, 256, 256, 256, 3),
        Case(FP32, 200, 300, 100, 3, "kn", beta=0.5),
        Case(FP64, 200, 300, 100, 3),
        Case(C64, 65, 67, 33, 3, beta=0.5),
    ],
    ids=str,
)
def test_each_product_is_of_the_matrices_that_its_pointers_name(case):
    if not supports(configs.for_device(), case.dtype):
        pytest.skip(f"this GPU does not offer {case.dtype}")
    data = case.operands()
    old_c = data.c.clone()
    pairs = list(zip(data, ORDERS, strict=False))
    pointers = [batched.pointers_to(each)[order] for each, order in pairs]
    batched.ours(data, pointers, 2.0, case.beta, case.config)()
    a, b, c = (torch.stack([each[index] for index in order]) for each, order in pairs)
    check(c, a, b, alpha=2.0, beta=case.beta, old_c=old_c[ORDERS[2]])
