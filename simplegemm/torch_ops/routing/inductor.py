"""How `enable` meets `torch.compile`: above all, with a shorter way to the router.

Compiled code looks up its products in Inductor's `extern_kernels`, and runs on plain tensors below
autograd. So the dispatcher has nothing to add, but its trip into Python costs as much as a launch.
"""

import sys
import threading
from collections.abc import Callable
from functools import wraps
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from ...core.private_torch import count_dispatch_modes, is_profiling

MODULE = "torch._inductor.select_algorithm"
NAMES = ("mm", "addmm", "bmm", "baddbmm")


class Shortcuts:
    def __init__(self) -> None:
        self._waiting: dict[str, Callable] = {}
        self._lock = threading.Lock()

    def offer(self, kernels: dict[str, Callable], dispatch_key: str) -> None:
        """`kernels` are the router's, by their operators' names."""
        self._waiting = {
            name: _shortcut(getattr(torch, name), kernels[f"{name}.out"], dispatch_key)
            for name in NAMES
            if f"{name}.out" in kernels
        }
        self.attach()

    def attach(self) -> None:
        """Importing Inductor takes seconds, so the offer waits until the program has done that."""
        with self._lock:
            for name in list(self._waiting):
                if _entry(name) is getattr(torch, name):  # and not another library's stand-in
                    setattr(_namespace(), name, self._waiting.pop(name))

    def withdraw(self) -> None:
        with self._lock:
            self._waiting = {}
            for name in NAMES:
                if hasattr(_entry(name), "is_shortcut"):
                    setattr(_namespace(), name, getattr(torch, name))


def _namespace() -> Any:
    return getattr(sys.modules.get(MODULE), "extern_kernels", None)


def _entry(name: str) -> Any:
    return getattr(_namespace(), name, None)


def _shortcut(function: Callable, kernel: Callable, dispatch_key: str) -> Callable[..., Tensor]:
    is_on_gpu = attrgetter(f"is_{dispatch_key.lower()}")

    @wraps(function)
    def call(*arguments: Any, out: Any = None, **keywords: Any) -> Tensor:
        is_watched = count_dispatch_modes() or is_profiling()
        if is_watched or type(out) is not Tensor or not is_on_gpu(out):
            return function(*arguments, out=out, **keywords)
        return kernel(*arguments, out=out, **keywords)

    hide_from_dynamo(call)
    call.__dict__["is_shortcut"] = True
    return call


def hide_from_dynamo(function: Callable) -> None:
    """At a graph break, torch.compile would try to compile the kernel itself.

    `torch.compiler.disable` does the same, but at a cost in each call.
    """
    eval_frame = torch._C._dynamo.eval_frame
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))


SHORTCUTS = Shortcuts()
