"""What a launch is told, when its batch is found through arrays of pointers."""

from simplegemm.benchmark.cases import Case
from simplegemm.core.device import for_target
from simplegemm.core.dtypes import C64, FP16
from simplegemm.core.rewrite import cut
from simplegemm.core.roles import BUFFERS
from simplegemm.kernels.interface import WithPointers
from simplegemm.kernels.records import BUFFER_BITS, View
from simplegemm.nvidia import make_plan
from simplegemm.nvidia.pointers import PointerArray, with_pointers
from simplegemm.stress import job as jobs

ARRAYS = {"A": 2**40, "B": 2**41, "C": 2**42}


def views(record):
    if isinstance(record, View):
        return [record]
    return [view for field in record for view in views(field)] if isinstance(record, tuple) else []


def planned(case, part=None):
    """Each view of a square case, with its buffer and offset."""
    size = case.dtype.size * case.m * case.m
    arrays = {name: PointerArray(at, case.dtype.real.size, size) for name, at in ARRAYS.items()}
    plan = make_plan(part or case.problem(), for_target("sm_90"), None)
    for step in with_pointers(plan, arrays).steps:
        for view in views(step.arguments):
            offset, buffer = divmod(view.address, 2**BUFFER_BITS)
            yield step, BUFFERS[buffer], offset, view.strides


def test_the_operands_follow_pointers_and_their_copies_do_not():
    found = list(planned(Case(FP16, 1001, 1001, 1001, 3)))
    assert {buffer for _, buffer, *_ in found} == {*ARRAYS, "workspace"}
    for step, buffer, offset, strides in found:
        if buffer in ARRAYS:
            assert isinstance(step.spec, WithPointers) and strides.has_pointers
            assert (offset, strides.array, strides.element_log2) == (0, ARRAYS[buffer], 1)
        else:
            assert min(strides) >= 0


def test_a_launch_for_part_of_the_batch_starts_further_into_the_array():
    case = Case(C64, 64, 64, 64, 8)
    found = planned(case, cut(cut(case.problem(), 0, 5, 3), "m", 32, 32))
    starts = {(strides.array, offset) for _, buffer, offset, strides in found if buffer == "C"}
    assert starts == {(ARRAYS["C"] + 5 * 8, 32 * 64 * 8)}


def test_which_words_ask_for_pointers():
    def job(words, types="R_32F " * 4, vendor=False):
        return jobs.parse(f"{types} OP_N OP_T 4 4 4 4 4 4 2 0 {words}".split(), vendor)

    assert job("batched").follows_pointers and job("batched strided lt").follows_pointers
    assert not job("batched strided").follows_pointers and not job("strided").follows_pointers
    assert "runs as strided" in str(job("batched", "R_8F R_8F R_32F R_32F", vendor=True).caveats())
