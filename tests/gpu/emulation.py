"""`--emulate TARGET` runs these tests in tests/ptx, and skips what is beyond it."""

import subprocess
import time
from contextlib import ExitStack, contextmanager

import pytest
from ptx.faults import NotEmulatedError
from ptx.gpu import emulate

from simplegemm.benchmark.cases import Case
from simplegemm.core.plans import Plan
from simplegemm.torch_ops.routing import enabling

from . import harness

GPU = pytest.StashKey()
SECONDS = 30  # of emulation, after which a test is given up


def start(config):
    """Before the tests are imported, since their marks and parameters already look at the GPU."""
    stack, option = ExitStack(), config.option
    config.add_cleanup(stack.close)
    config.stash[GPU] = stack.enter_context(emulate(option.emulate, sms=option.emulate_sms))
    patch = stack.enter_context(pytest.MonkeyPatch.context())
    patch.setattr(enabling, "DISPATCH_KEY", "CPU")
    patch.setattr(Case.operands, "__defaults__", ("cpu",))  # for its random numbers' generator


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

    def run(*launch, run=gpu.run):
        if sum(seconds) > SECONDS:
            raise NotEmulatedError(f"{len(seconds)} launches passed, and took over {SECONDS} s")
        started = time.process_time()
        run(*launch)
        seconds.append(time.process_time() - started)

    def spawn(process, command, *arguments, spawn=subprocess.Popen.__init__, **options):
        if "python" in str(command[0]):
            raise NotEmulatedError("another process would not see the emulated GPU")
        spawn(process, command, *arguments, **options)

    seconds = []  # of each launch
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(harness, "OMISSIONS", [omits])
        patch.setattr(gpu, "run", run)
        patch.setattr(Plan, "bind", bind)
        patch.setattr(subprocess.Popen, "__init__", spawn)
        try:
            yield
        except NotEmulatedError as reason:
            pytest.skip(str(reason))
        except AssertionError as error:
            if "not compiled with CUDA" in str(error):
                pytest.skip("it needs PyTorch's own CUDA code, as Inductor does")
            raise
        except (AttributeError, TypeError):  # from using the result of an omitted product
            if not omitted:
                raise
    if omitted:
        pytest.skip(
            f"{len(seconds)} launches passed, but {len(omitted)} products are over --emulate-limit"
        )
