"""Faults of ordering: streams, launches that overlap, and CUDA graphs."""

import pytest
import torch

from simplegemm import gemm
from simplegemm.benchmark.check import check, poison
from simplegemm.frontend import api

from .harness import DEVICE, checked_gemm, embedded, operands, random

CYCLES_PER_MILLISECOND = 2_000_000  # or fewer, on every GPU so far


def keep_the_stream_busy(milliseconds):
    torch.cuda._sleep(milliseconds * CYCLES_PER_MILLISECOND)


def test_a_call_queues_on_the_current_stream_and_waits_for_nothing(family):
    a, b = operands(16, 512, 4096)
    a = embedded(a, step=2)  # a copy through workspace comes first
    new_a = random(16, 4096)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda.synchronize()
        gemm(a.copy_(-new_a), b, config=family)
        api.forget_plans()
        keep_the_stream_busy(300)
        slept = stream.record_event()
        a.copy_(new_a)
        planned, repeated = gemm(a, b, config=family), gemm(a, b, config=family)
        assert not slept.query()
    stream.synchronize()
    check(planned, new_a, b)
    check(repeated, new_a, b)


def test_two_streams_do_not_share_workspace(family):
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    pairs = [operands(16, 512, 16384) for _ in streams]
    expected = [checked_gemm(*pair, config=family) for pair in pairs]
    results = poison(random(2, 1000, 16, 512))
    torch.cuda.synchronize()
    for call in range(1000):
        for stream, pair, result in zip(streams, pairs, results, strict=True):
            with torch.cuda.stream(stream):
                if call % 250 == 0:
                    keep_the_stream_busy(10)  # so that both have work waiting
                gemm(*pair, result[call], config=family)
    torch.cuda.synchronize()
    assert (results == torch.stack(expected)[:, None]).all()


@pytest.mark.parametrize(("role", "rows"), [("A", 16), ("A", 1024), ("B", 1024)])
def test_each_call_sees_the_output_of_the_last(family, role, rows):
    """The other operand permutes, so the chain is exact. Two buffers take turns."""
    order = torch.randperm(1024, device=DEVICE)
    permutation = torch.eye(1024, dtype=torch.half, device=DEVICE)[order]
    x, spare = random(rows, 1024), random(rows, 1024)
    expected = x.clone()
    for call in range(1000):
        if call % 250 == 1:
            keep_the_stream_busy(10)  # so that launches follow each other with no gap
        pair = (x, permutation) if role == "A" else (permutation, x)
        x, spare = gemm(*pair, spare, config=family), x
    for _ in range(1000):
        expected = expected[:, order] if role == "A" else expected.mT[order]
    assert torch.equal(x, expected)


@pytest.mark.parametrize("is_warm", [True, False], ids=["warm", "cold"])
@pytest.mark.parametrize("shape", [(256, 256, 256), (16, 512, 16384), (63, 72, 127)], ids=str)
def test_a_graph_replays_on_new_values_after_a_larger_call(family, shape, is_warm):
    """Cold means unplanned here. test_cases_processes captures a process's first call."""
    a, b = operands(*shape)
    given = random(*shape[:2])
    api.forget_plans()
    if is_warm:
        gemm(a, b, given, config=family)
        gemm(a, b, config=family)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        gemm(a, b, given, config=family)
        allocated = gemm(a, b, config=family)
    for _ in range(2):
        a.copy_(random(*a.shape))
        checked_gemm(*operands(shape[0], shape[1], 2 * shape[2] + 8), config=family)
        poison(given), poison(allocated)
        graph.replay()
        check(given, a, b)
        check(allocated, a, b)
