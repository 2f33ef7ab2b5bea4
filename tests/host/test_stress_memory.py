"""A job whose own matrices fit must run, and be verified in what is left."""

from dataclasses import replace

import pytest
import stress_on_cpu
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from simplegemm.benchmark import check
from simplegemm.benchmark.check import WrongResultError
from simplegemm.stress import job as jobs
from simplegemm.stress import matrices, memory, worker
from simplegemm.stress.baselines import Checksums

GIB = 2**30
FP32 = "R_32F " * 4


def job(sizes, words="", types=FP32):
    return jobs.parse(f"{types} OP_N OP_T {sizes} 0 {words}".split())


def own_bytes(job):
    return sum(matrices.bytes_of(operand, job.batch_count) for operand in job.operands)


@pytest.fixture
def with_free(monkeypatch):
    return lambda size: monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (size, size))


@pytest.mark.parametrize(("word", "place"), [("ex", "on cuda:0"), ("hostA", "host memory")])
def test_a_problem_larger_than_memory_is_refused(gpu, refusal, word, place):
    line = job("900000 6 900000 900000 6 900000 64", word).line
    assert place in refusal("stress", *line.split())


def test_a_shared_matrix_is_counted_once(with_free):
    with_free(80 * GIB)
    sizes = "100000 6 100000 100000 6 100000 1"
    assert len(memory.allowances(job(sizes, "sharedA"), [0, 0, 0], 0)) == 3
    with pytest.raises(MemoryError):
        memory.allowances(job(sizes), [0, 0, 0], 0)


def test_coralgemms_line_for_64_gb_runs_in_64_gb(with_free):
    sgemm = job("8640 " * 6 + "72")
    for free, copies_c in ((63, False), (90, True)):
        with_free(free * GIB)
        assert memory.allowances(sgemm, [0], 0)[0].copies_c == copies_c


@pytest.mark.parametrize(
    "sizes",
    ["8640 " * 6 + "72", "120000 120000 8 120000 120000 120000 1", "1 1 2000000000 1 1 1 1"],
)
def test_verifying_needs_at_most_a_quarter_of_a_gib(with_free, sizes):
    large = job(sizes)
    with_free(own_bytes(large) + GIB // 4)
    (allowance,) = memory.allowances(large, [0], 0)
    assert check.peak_bytes(large.c.dtype, allowance.block_elements) < GIB // 4


def test_a_batch_whose_workspace_does_not_fit_runs_in_parts(gpu, with_free):
    unaligned = job("4095 " * 6 + "100", "strided", "R_16F " * 3 + "R_32F")
    with_free(own_bytes(unaligned) + GIB)
    (own,) = worker.make_workers(unaligned, [0])
    assert 1 < own.job.part < 100 and "at a time" in own.job.caveats()[-1]


def test_the_parts_of_a_batch_are_timed_as_one_call():
    own = stress_on_cpu.CpuWorker(replace(job("4 " * 6 + "5", "strided"), part=2), 0, id)
    own.warm_up()  # checks all five products
    assert len(own.calls) == 1


def frugal_worker(types, words="", disturb=lambda own: None):
    own = stress_on_cpu.CpuWorker(job("70 90 40 71 90 73 3", words, types), 0, disturb)
    own.allowance = memory.Allowance(copies_c=False, block_elements=1000)
    own.warm_up()
    return own


@pytest.mark.parametrize("words", ["", "testing"])
def test_small_blocks_find_a_wrong_first_result(words):
    with pytest.raises(WrongResultError, match=r"C\[0, 65, 83\].*from 2"):
        frugal_worker(FP32, words, lambda own: own.c[2, 65, 83].add_(1))


@pytest.mark.parametrize("types", ["R_16F " * 4, FP32, "C_64F " * 4])
def test_checksums_name_a_wrong_element_and_its_right_value(types):
    own = frugal_worker(types)
    for place in ((0, 0, 0), (1, 33, 47), (2, 69, 89)):
        own.start()
        assert own.finish()[1] is None
        right = own.c[place].item()
        (torch.view_as_real(own.c)[..., 1] if own.c.is_complex() else own.c)[place] = -5
        mismatch = own.finish()[1]
        assert (mismatch.matrix, mismatch.row, mismatch.column) == place
        assert (mismatch.found, mismatch.expected) == (repr(own.c[place].item()), repr(right))


def test_checksums_see_a_whole_tile_change_sign():
    own = frugal_worker("R_64F " * 4)
    own.c[1, :16, :16].neg_()
    assert "the checksums are wrong from row" in str(own.finish()[1])


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.integers(1, 3 * Checksums.WIDTH), st.data())
def test_checksums_see_any_three_flipped_bits(length, data):
    words = torch.empty(length, dtype=torch.int64).random_(-(2**63), 2**63 - 1)
    checksums = Checksums(words)
    assert not checksums.differs()
    bits = data.draw(st.sets(st.integers(0, 64 * length - 1), min_size=1, max_size=3))
    for bit in bits:
        words.view(torch.uint8)[bit // 8] ^= 1 << bit % 8
    assert checksums.differs() and checksums.locate()
