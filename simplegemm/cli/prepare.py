"""Gets problems ready to measure: which of them can run, and their kernels."""

from collections.abc import Iterable
from dataclasses import replace

import psutil
import torch

from ..benchmark import check
from ..benchmark.cases import Case
from ..benchmark.suite import Row
from ..core.dtypes import INT8
from ..core.plans import Plan
from ..jit import kernels
from ..kernels.interface import Spec
from ..nvidia.launch import specs_of
from .output import track


def check_memory(case: Case, on_gpu: bool) -> None:
    """In advance, because Linux kills a process that overdraws instead of refusing it."""
    if on_gpu:
        torch.cuda.empty_cache()
        needed, free = case.bytes + case.plan().workspace_bytes, torch.cuda.mem_get_info()[0]
    else:
        needed, free = host_bytes(case), psutil.virtual_memory().available
    if needed > free:
        raise MemoryError(
            f"{case} is too large: it needs {needed / 2**30:,.1f} GiB of "
            f"{'GPU' if on_gpu else 'host'} memory, and {free / 2**30:,.1f} GiB is free"
        )


def host_bytes(case: Case) -> int:
    """The operands, and the larger of what the reference path and the check hold beside them."""
    a, b, c = (case.batch * each for each in (case.m * case.k, case.n * case.k, case.m * case.n))
    widened = 8 if case.dtype == INT8 else max(4, case.dtype.size)  # int8 is summed in float64
    multiplying = widened * (a + b + 3 * c)  # C's sums, a converted copy, and the result
    block = max(check.BLOCK_ELEMENTS, case.batch)
    checking = check.peak_bytes(case.dtype, min(max(a, b), block), min(c, block))
    return case.bytes + max(multiplying, checking)


def skip_if_refused(row: Row) -> Row:
    """The row without its case, if the current GPU cannot run it."""
    try:
        if row.case:
            check_memory(row.case, on_gpu=True)
    except (TypeError, ValueError, MemoryError) as reason:
        return replace(row, case=None, skipped=str(reason))
    return row


def compile_plans(plans: Iterable[Plan], target: str) -> None:
    compile_specs(specs_of(plans), target)


def compile_specs(specs: Iterable[Spec], target: str, jobs: int | None = None) -> int:
    """Returns how many different kernels are now in the cache."""
    unique = list(dict.fromkeys(specs))
    return len(list(track(kernels.precompile(unique, target, jobs), "Compiling", len(unique))))
