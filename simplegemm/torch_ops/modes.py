"""Shows a product to dispatch modes as PyTorch's own operator, and runs it on our kernels.

Modes such as `FlopCounterMode` and selective checkpointing know products only by those names.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils import _python_dispatch as dispatch

Multiply = Callable[[Tensor, Tensor, Tensor | None], Tensor]
aten = torch.ops.aten


def are_watching() -> bool:
    """Whether a mode other than PyTorch's own tracers is active. Those are always beneath."""
    if not torch._C._len_torch_dispatch_stack():
        return False
    return not dispatch._get_current_dispatch_mode().is_infra_mode()  # type: ignore[union-attr]


def show_as_aten(a: Tensor, b: Tensor, bias: Tensor | None, multiply: Multiply) -> Tensor:
    """`multiply(a, b, bias)`, reached through `mm`, `addmm` or `bmm`."""
    with _beneath_others(_Multiplier(multiply)), torch._C._DisableAutocast():
        if b.ndim == 2:
            rows, leading = a.flatten(0, -2), tuple(a.shape[:-1])
            result = rows.mm(b.t()) if bias is None else torch.addmm(bias, rows, b.t())
        else:
            batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
            leading = (*batch, a.shape[-2])
            a, b = (each.expand(*batch, -1, -1).flatten(0, -3) for each in (a, b))
            result = a.bmm(b.mT) if bias is None else torch.baddbmm(bias, a, b.mT)
        # Autograd would forbid changing a view in place, if a Function returned one.
        return aten._unsafe_view(result, (*leading, b.shape[-2]))


class _Multiplier(dispatch.TorchDispatchMode):
    def __init__(self, multiply: Multiply) -> None:
        super().__init__()
        self.multiply = multiply

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if op in (aten.mm.default, aten.bmm.default):
            return self.multiply(args[0], args[1].mT, None)
        if op in (aten.addmm.default, aten.baddbmm.default):
            return self.multiply(args[1], args[2].mT, args[0])
        return op(*args, **kwargs or {})


@contextmanager
def _beneath_others(mode: dispatch.TorchDispatchMode) -> Iterator[None]:
    others: list = []
    while are_watching():
        others.insert(0, dispatch._pop_mode())
    for each in (mode, *others):
        dispatch._push_mode(each)
    try:
        yield
    finally:
        for _ in (mode, *others):
            dispatch._pop_mode()
        for each in others:
            dispatch._push_mode(each)
