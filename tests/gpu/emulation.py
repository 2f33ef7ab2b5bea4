"""`--emulate TARGET` runs these tests in tests/ptx, and skips what is beyond it."""

import subprocess
from contextlib import contextmanager

import pytest
from ptx.faults import NotEmulatedError
from ptx.gpu import emulate

from simplegemm.core.plans import Plan

from . import harness

GPU = pytest.StashKey()


@contextmanager
def session(config):
    if not config.option.emulate:
        yield
        return
    with emulate(config.option.emulate, sms=config.option.emulate_sms) as config.stash[GPU]:
        yield


@contextmanager
def skipping_what_it_cannot_run(item):
    """`checked_gemm` leaves a large product out and goes on. Any other ends the test, as a skip."""
    gpu, limit, omitted = item.config.stash.get(GPU, None), item.config.option.emulate_limit, []
    if gpu is None:
        yield
        return

    def omits(terms):
        if terms > limit:
            omitted.append(terms)
        return terms > limit

    def bind(plan, bind=Plan.bind):
        problem = plan.problem
        if omits(problem.batch_count * problem.m * problem.n * problem.k):
            raise NotEmulatedError(f"{problem} is over --emulate-limit")
        return bind(plan)

    def start(process, command, *arguments, start=subprocess.Popen.__init__, **options):
        if "python" in str(command[0]):
            raise NotEmulatedError("another process would not see the emulated GPU")
        start(process, command, *arguments, **options)

    gpu.launched.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(harness, "OMISSIONS", [omits])
        patch.setattr(Plan, "bind", bind)
        patch.setattr(subprocess.Popen, "__init__", start)
        try:
            yield
        except NotEmulatedError as reason:
            pytest.skip(str(reason))
        except (AttributeError, TypeError):  # from using the result of an omitted product
            if not omitted:
                raise
    if omitted:
        pytest.skip(
            f"{len(gpu.launched)} launches passed, but {len(omitted)} products are over "
            "--emulate-limit"
        )
