"""Runs before the package imports PyTorch, which takes seconds."""

import signal
import sys
from pathlib import Path


def is_command() -> bool:
    """Whether this process is `simplegemm` or `python -m simplegemm`, and not a user's program."""
    if sys.argv[:1] == ["-m"]:  # Python is still importing the module that it was asked to run
        return sys.orig_argv[-len(sys.argv)].removeprefix("-m") == "simplegemm"
    return bool(sys.argv) and Path(sys.argv[0]).name == "simplegemm"


def end_quietly_on_ctrl_c() -> None:
    """Nothing needs saving yet, so the command may die of the signal, with no traceback."""
    if is_command() and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)


def raise_on_ctrl_c() -> None:
    if signal.getsignal(signal.SIGINT) is signal.SIG_DFL:
        signal.signal(signal.SIGINT, signal.default_int_handler)
