"""Compiles run in other processes, which leave the program as it was and end with it."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest

from simplegemm.jit import cache, kernels, workers

pytestmark = pytest.mark.xdist_group("workers")  # They share one server, which is slow to start.

# It has no `if __name__ == "__main__"`, so a worker that imported it would print twice.
PROGRAM = """
import ctypes, faulthandler, logging, os, signal, sys, threading, time, warnings

from simplegemm import nvidia
from simplegemm.benchmark.cases import Case
from simplegemm.core.device import for_target
from simplegemm.core.dtypes import FP16

def handler(number):
    action = ctypes.create_string_buffer(256)
    ctypes.CDLL(None).sigaction(number, None, action)
    return action.raw[:8]

def state():
    logger = logging.root.level, logging.root.handlers[:], logging.root.manager.disable
    hooks = sys.excepthook, [handler(number) for number in range(1, signal.SIGRTMIN - 2)]
    return sys.argv[:], logger, hooks, warnings.filters[:], os.getcwd(), dict(os.environ)

def watch():
    while is_compiling:
        seen.append(state())
        time.sleep(0.05)

faulthandler.enable()
plan = nvidia.make_plan(Case(FP16, 8, 8, 8).problem(), for_target("sm_90"), None)
before, seen, is_compiling = state(), [], True
(watcher := threading.Thread(target=watch)).start()
plan.bind()
is_compiling = False
watcher.join()
assert state() == before
assert seen and all(each[:2] + each[3:] == before[:2] + before[3:] for each in seen)
assert not {"cutlass", "jax", "matplotlib", "psutil", "rich", "typer"} & set(sys.modules)
print("the end")
"""


def processes_on_this_cache():
    def uses_it(process):
        environment = process.info["environ"] or {}
        return environment.get("SIMPLEGEMM_CACHE_DIR") == str(cache.folder())

    return list(filter(uses_it, psutil.process_iter(["environ"])))


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_cold_compile_says_so_and_neither_reads_nor_changes_the_program(tmp_path):
    (script := tmp_path / "train.py").write_text(PROGRAM)
    done = subprocess.run(
        [sys.executable, script, "--h", "32", "-d", "cuda"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout) == (0, "the end\n"), done.stderr
    assert done.stderr.startswith("simplegemm is compiling") and done.stderr.count("\n") == 1
    wait_until(lambda: not processes_on_this_cache(), seconds=5)


def test_a_killed_precompile_leaves_no_workers():
    options = "precompile --target sm_90 --dtype fp16 --layout kk --jobs 2"
    with subprocess.Popen([sys.executable, "-m", "simplegemm", *options.split()]) as command:
        wait_until(lambda: len(processes_on_this_cache()) >= 4)  # with the server and two jobs
        command.kill()
    wait_until(lambda: not processes_on_this_cache(), seconds=5)


COUNT_DRIVER_STARTS = """
from cuda.bindings import driver
from simplegemm.jit import kernels
from simplegemm.kernels.interface import RepackSpec

starts = []
driver.cuInit = lambda flags: starts.append(flags) or (driver.CUresult.CUDA_ERROR_NO_DEVICE,)
kernels.build(RepackSpec(2), "sm_90a")
assert not starts
"""


def test_a_compile_never_starts_the_driver_and_has_the_program_s_key():
    workers.run(partial(exec, COUNT_DRIVER_STARTS, {}))
    assert workers.run(kernels.toolchain) == kernels.toolchain()


def test_a_failed_or_crashed_job_is_an_error_and_the_next_one_works():
    with pytest.raises(RuntimeError, match="ValueError: invalid literal"):
        workers.run(partial(int, "x"))
    with pytest.raises(RuntimeError, match="crashed or was killed"):
        workers.run(partial(signal.raise_signal, signal.SIGKILL))
    assert workers.run(partial(int, "7")) == 7


def test_each_thread_gets_its_own_result():
    with ThreadPoolExecutor(8) as threads:
        results = threads.map(workers.run, [partial(bytes, 10**5 * size) for size in range(16)])
    assert list(map(len, results)) == [10**5 * size for size in range(16)]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_has_a_server_of_its_own():
    ours = workers.run(os.getppid)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(workers.run(os.getppid) == ours)
    )
    child.start()
    child.join()
    assert child.exitcode == 0 and workers.run(os.getppid) == ours


def test_a_server_that_has_stopped_is_replaced():
    os.kill(first := workers.run(os.getppid), signal.SIGKILL)
    assert workers.run(os.getppid) != first
