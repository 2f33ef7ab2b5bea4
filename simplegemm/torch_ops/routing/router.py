"""Stands in for PyTorch's kernels, and sends each call to ours or back to PyTorch's."""

import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...core.device import describe
from ...frontend.calls import MAX_CALLS_PER_SHAPE, MAX_REMEMBERED_SHAPES
from . import policy, routes
from .inductor import SHORTCUTS
from .ledger import LEDGER, Tally
from .operators import Arrays, Terms, result_shape
from .precisions import ByType, settled
from .record import Record
from .vectors import WITH_VECTORS

FP32_TYPES = frozenset((torch.float32, torch.complex64))
NOTHING_TO_MULTIPLY = "it is empty"
LEFT_WITH_PYTORCH = object()  # what the route of such a call gives in place of a result

Route = tuple[routes.Attempt, Tally]


@dataclass(frozen=True)
class Router:
    batch_invariant: bool
    precisions: ByType
    record: Record | None = None
    remembered: dict[str, dict[tuple, Any]] = field(default_factory=dict)

    def kernel_for(self, name: str, stock: Callable) -> Callable[..., Tensor]:
        """`stock` is the kernel that this one replaces."""
        read = WITH_VECTORS[name].read
        remembered = self.remembered.setdefault(name, {})

        def kernel(*arguments: Any, **keywords: Any) -> Tensor:
            arrays, alpha, beta, terms = read(*arguments, **keywords)
            a = arrays[0]
            key = (a.nbytes, arrays[1].nbytes, terms, a.dtype in FP32_TYPES and fp32_setting())
            try:
                for attempt, tally in remembered.get(key, ()):  # noqa: B007
                    if (result := attempt(arrays, alpha, beta)) is not None:
                        break
                else:
                    result, tally = first_call(key, Arrays(*arrays), alpha, beta, Terms(*terms))
            except (TypeError, ValueError) as error:
                # Not remembered, as the fault may lie in these addresses: `out` is an input, say.
                result, tally = LEFT_WITH_PYTORCH, tally_left(name, arrays, error)
            if result is LEFT_WITH_PYTORCH:
                if self.batch_invariant:
                    refuse(stock, arguments, keywords, tally)
                result = stock(*arguments, **keywords)
            tally.calls += 1
            return result

        def first_call(key: tuple, arrays: Arrays, alpha: Any, beta: Any, terms: Terms) -> tuple:
            SHORTCUTS.attach()
            known = remembered.get(key, ())
            with torch._C.DisableTorchFunction():
                if _resizes_out(name, arrays, terms):
                    for attempt, tally in known:
                        if (result := attempt(arrays, alpha, beta)) is not None:
                            return result, tally
                route = attempt, tally = self._route(name, arrays, (alpha, beta), terms)
            if len(remembered) >= MAX_REMEMBERED_SHAPES:
                remembered.clear()
            remembered[key] = (route, *known)[:MAX_CALLS_PER_SHAPE]
            return attempt(arrays, alpha, beta), tally

        return kernel

    def _route(self, name: str, arrays: Arrays, coefficients: tuple, terms: Terms) -> Route:
        try:
            result = WITH_VECTORS[name].check(arrays, terms)
            if not arrays.a.numel() or not arrays.b.numel():
                raise ValueError(NOTHING_TO_MULTIPLY)
        except ValueError as error:
            return _to_pytorch(arrays), tally_left(name, arrays, error)
        precision, invariant = self.precision_for(arrays.a.dtype, terms), self.batch_invariant
        request = routes.translate(arrays, coefficients, terms, result, precision, invariant)
        if self.record:
            self.record.add(request.problem)
        device = describe(arrays.a.get_device())
        request = request._replace(problem=settled(request.problem, device))
        reason = None if invariant else policy.why_not(request.problem, device)
        if reason is None:
            try:
                attempt = routes.on_our_kernels(request, arrays)
                return attempt, LEDGER.tally(name, str(request.problem), None)
            except (TypeError, ValueError) as error:  # No kernel of ours runs it on this card.
                reason = str(error)
            except (OSError, RuntimeError) as error:  # such as a driver that is too old
                reason = str(error).strip().partition("\n")[0]
                warnings.warn(f"simplegemm cannot load a kernel: {error}", RuntimeWarning, 1)
        return _to_pytorch(arrays), LEDGER.tally(name, str(request.problem), reason)

    def precision_for(self, dtype: torch.dtype, terms: Terms) -> str | None:
        if name := dict(self.precisions).get(dtype):
            return name
        if terms.fast_accumulation:
            return "fast"
        # NVIDIA's libraries obey this variable, whatever is asked. Our AMD kernels lack TF32.
        is_forbidden = os.environ.get("NVIDIA_TF32_OVERRIDE") == "0" or torch.version.hip
        is_asked = dtype in FP32_TYPES and fp32_setting() == "tf32"
        return "tf32" if is_asked and not is_forbidden else None


def tally_left(name: str, arrays: tuple, error: Exception) -> Tally:
    a, b = ("x".join(map(str, each.shape)) for each in arrays[:2])
    return LEDGER.tally(name, f"{a} by {b} {arrays[0].dtype}", str(error))


def fp32_setting() -> str:
    """`allow_tf32`, `set_float32_matmul_precision` and `fp32_precision` all set this."""
    return torch._C._get_fp32_precision_getter("cuda", "matmul")


def _resizes_out(name: str, arrays: Arrays, terms: Terms) -> bool:
    """As PyTorch does, with its warning, if the call is otherwise right."""
    out = arrays.out
    if out is None or out.dtype != WITH_VECTORS[name].check(arrays, terms):
        return False
    if out.shape == (shape := result_shape(arrays)):
        return False
    torch._prims_common.wrappers._maybe_resize_out(out, shape)
    return True


def _to_pytorch(example: Arrays) -> routes.Attempt:
    matches = routes.guard(example)
    return lambda arrays, alpha, beta: LEFT_WITH_PYTORCH if matches(arrays) else None


def refuse(stock: Callable, arguments: tuple, keywords: dict, tally: Tally) -> None:
    """Raises PyTorch's own error if the call has one, and writes to none of its tensors."""

    def copied(value: Any) -> Any:
        return value.clone() if isinstance(value, Tensor) else value

    if tally.reason == NOTHING_TO_MULTIPLY:
        return
    stock(*map(copied, arguments), **{k: copied(v) for k, v in keywords.items()})
    raise RuntimeError(
        f"simplegemm cannot run {tally.operator} of {tally.problem}: {tally.reason}. "
        "PyTorch's kernel can, but is not batch invariant; call it under simplegemm.enable()"
    )
