"""`enable`, `disable` and `summary`."""

import os
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial

import torch

from .. import switched
from . import grouped, invariant, vectors
from .inductor import SHORTCUTS, hide_from_dynamo
from .ledger import LEDGER
from .operators import OPERATORS
from .precisions import by_type
from .record import Record
from .router import Router

DISPATCH_KEY = "CUDA"  # also of AMD's GPUs

_lock = threading.RLock()
_active: tuple[Router, torch.library.Library] | None = None
# A `with` block in a loop then finds the routes that it made before.
_shared_router = cache(Router)


class Enabled:
    """At the end of a `with` block, puts back what was in force before `enable`."""

    def __init__(self, before: Router | None) -> None:
        self._before = before

    def __enter__(self) -> "Enabled":
        return self

    def __exit__(self, *exception: object) -> None:
        _switch_to(self._before)


def enable(
    *,
    batch_invariant: bool = False,
    record: str | os.PathLike | None = None,
    precision: str | Mapping[torch.dtype, str | None] | None = None,
) -> Enabled:
    """Run PyTorch's matrix products on our kernels, in every thread, until `disable`.

    With `batch_invariant`, a row of a result has the same bits whatever is multiplied beside it.
    `record` names a suite file, to which each new problem is added. `precision` is `gemm`'s, for
    the types that offer it, or a dict of one for each type; None follows PyTorch's own settings.
    """
    if not isinstance(batch_invariant, bool):
        raise TypeError(f"batch_invariant is {batch_invariant!r}; pass True or False")
    if not isinstance(record, str | os.PathLike | None):
        raise TypeError(f"record is {record!r}; pass the path of a CSV file to write, or None")
    precisions = by_type(precision)
    if record is None:
        router = _shared_router(batch_invariant, precisions)
    else:
        router = Router(batch_invariant, precisions, Record(record))
    with _lock:
        if (before := _active and _active[0]) is None:
            LEDGER.reset()
        _switch_to(router)
    return Enabled(before)


def disable() -> None:
    """Give the products back to PyTorch's kernels."""
    _switch_to(None)


def summary() -> None:
    """Print what has run where since `enable`, and why."""
    print(LEDGER)
    if not LEDGER.calls_by_reason() and not torch.cuda.is_available():
        print("PyTorch finds no GPU, and products on the CPU stay its own.")


def forget_routes() -> None:
    """Make the next `enable` decide afresh, after a tuning table has changed."""
    _shared_router.cache_clear()


def _switch_to(router: Router | None) -> None:
    global _active
    with _lock:
        if _active:
            SHORTCUTS.withdraw()
            _active[1]._destroy()  # which puts back the kernels that it replaced
            _active = None
        if router:
            _active = router, _install(router)
        switched.batch_invariant = bool(router and router.batch_invariant)


def _install(router: Router) -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    if not _has_kernel("mm"):  # as in a build for CPUs
        return library
    kernels = dict(_kernels(router))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, kernel in kernels.items():
            hide_from_dynamo(kernel)
            library.impl(name, kernel, DISPATCH_KEY, allow_override=True)
        if router.batch_invariant:
            hide_from_dynamo(invariant.linear)
            for key in (DISPATCH_KEY, f"Autograd{DISPATCH_KEY}"):
                library.impl("linear", invariant.linear, key, allow_override=True)
    SHORTCUTS.offer(kernels, DISPATCH_KEY)
    return library


def _kernels(router: Router) -> Iterator[tuple[str, Callable]]:
    for name in filter(_has_kernel, OPERATORS):  # Older releases lack some.
        yield name, router.kernel_for(name, _stock_kernel(name))
    yield grouped.NAME, grouped.kernel_for(router, _stock_kernel(grouped.NAME))
    for name in vectors.READERS:
        hide_from_dynamo(of_matrices := router.kernel_for(name, stock := _stock_kernel(name)))
        yield name, vectors.kernel_for(name, of_matrices, stock)


def _has_kernel(name: str) -> bool:
    operator = f"aten::{name}"
    exists = torch._C._dispatch_has_kernel(operator)
    return exists and torch._C._dispatch_has_kernel_for_dispatch_key(operator, DISPATCH_KEY)


def _stock_kernel(name: str) -> Callable:
    """It is the last in line, so it needs no other key. Passing each call's keys takes time."""
    keys = torch.DispatchKeySet(getattr(torch.DispatchKey, DISPATCH_KEY))
    return partial(torch.library.get_kernel(f"aten::{name}", DISPATCH_KEY).call_boxed, keys)
