"""The compile server: runs each job that its program sends in a fork of itself.

`workers.py` starts this file as a script. Its input is a socket, on which each message is a
pickled function and, if the sender wants the result, a pipe for it.
"""

import gc
import os
import pickle
import select
import signal
import socket
import sys
import threading
import traceback
import types
from contextlib import suppress
from importlib import import_module
from pathlib import Path

IDLE_SECONDS = 300  # after which the server gives its memory back
MAX_JOB_BYTES = 2**16
# The DSL and TVM-FFI import these where they are installed, which takes longer than a compile.
UNUSED_PACKAGES = ("jax", "torch")


def main() -> None:
    if os.fork():  # The program waits for this first process, and so has no child to reap later.
        os._exit(0)
    program = socket.socket(fileno=sys.stdin.fileno())
    threading.Thread(target=stop_on_hang_up, args=(program,), daemon=True).start()
    with suppress(Exception):  # Each job then meets the same error, and reports it.
        import_compiler()
    gc.freeze()  # A job's collector would otherwise touch, and so copy, all that was imported.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The system reaps the finished jobs.
    while wait_for(program, select.POLLIN, IDLE_SECONDS):
        job, replies, _, _ = socket.recv_fds(program, MAX_JOB_BYTES, 1)
        if os.fork() == 0:
            try:
                program.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                run(job, replies)
            finally:
                os._exit(0)
        for reply in replies:
            os.close(reply)
    stop()


def import_compiler() -> None:
    """Once, so that every job starts with it loaded."""
    sys.modules.update(dict.fromkeys(UNUSED_PACKAGES))  # type: ignore[arg-type]
    try:
        import_module("cutlass")
        import_module("tvm_ffi")
    finally:
        for name in UNUSED_PACKAGES:
            del sys.modules[name]
    # A bare package stands in for `simplegemm/__init__.py`, whose PyTorch layers no job needs.
    package = sys.modules["simplegemm"] = types.ModuleType("simplegemm")
    package.__path__ = [str(Path(__file__).parent.parent)]
    import_module("simplegemm.jit.compiler")


def run(job: bytes, replies: list[int]) -> None:
    outcome: tuple[object, str | None]
    try:
        outcome = (pickle.loads(job)(), None)
    except Exception:
        outcome = (None, traceback.format_exc())
    for reply in replies:
        with os.fdopen(reply, "wb") as pipe:
            pickle.dump(outcome, pipe)


def wait_for(program: socket.socket, event: int, seconds: float | None = None) -> bool:
    """Whether the event came in time, with the program still there."""
    poll = select.poll()
    poll.register(program, event)
    return [each for _, each in poll.poll(seconds and 1000 * seconds)] == [event]


def stop_on_hang_up(program: socket.socket) -> None:
    """The socket closes however the program ends, even by SIGKILL."""
    wait_for(program, select.POLLHUP)
    stop()


def stop() -> None:
    os.killpg(0, signal.SIGKILL)  # The server's process group holds it and its jobs alone.


if __name__ == "__main__":
    main()
