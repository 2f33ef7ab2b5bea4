"""Runs compiles in other processes, through a server that starts on first use.

In the program's own process, the DSL would parse its arguments and change its warning filters and
exception hook. `multiprocessing` is no way out: its workers import the program's `__main__`.
"""

import os
import pickle
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

Result = TypeVar("Result")
SERVER = Path(__file__).with_name("server.py")

_server: socket.socket | None = None
_lock = threading.Lock()


def start() -> None:
    """Have a server running. Its imports take a second or two, which this does not wait for."""
    submit(int)


def submit(job: Callable[[], object]) -> None:
    """Start `job()` in a process of its own, and forget it. It is killed when the program ends."""
    _send(job, [])


def run(job: Callable[[], Result]) -> Result:
    """Call `job()` in a process of its own."""
    for _ in range(2):  # An idle server may stop just as the job arrives.
        reading, writing = os.pipe()
        with os.fdopen(reading, "rb") as reply, suppress(EOFError):
            try:
                _send(job, [writing])
            finally:
                os.close(writing)
            result, failure = pickle.load(reply)
            if failure:
                raise RuntimeError(f"simplegemm could not compile a kernel:\n{failure}")
            return result
    raise RuntimeError("simplegemm's compiler crashed or was killed, perhaps for lack of memory")


def _send(job: Callable[[], object], replies: list[int]) -> None:
    global _server
    message = [pickle.dumps(job)]
    with _lock:
        if _server:
            with suppress(ConnectionError):
                socket.send_fds(_server, message, replies)
                return
            _server.close()
        _server = _new_server()
        socket.send_fds(_server, message, replies)


def _new_server() -> socket.socket:
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    ours.settimeout(None)  # The program may have set a default.
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
        "CUDA_VISIBLE_DEVICES": "",
        # Each compile names its own target, but without this the DSL still asks the driver for
        # one. With the GPUs hidden that fails, and its error handler asks again, for a minute.
        "CUTE_DSL_ARCH": "sm_100a",
        "OPENBLAS_NUM_THREADS": "1",  # NumPy would start a thread for each core.
    }
    command = [sys.executable, "-P", "-W", "ignore", str(SERVER)]
    with theirs:  # Detached from the terminal, the server misses a Ctrl-C meant for the program.
        subprocess.check_call(
            command, stdin=theirs.fileno(), env=environment, start_new_session=True
        )
    return ours


def _forget_server() -> None:
    """A forked child must not keep its parent's server alive."""
    global _server, _lock
    if _server:
        _server.close()
    _server, _lock = None, threading.Lock()


os.register_at_fork(after_in_child=_forget_server)
