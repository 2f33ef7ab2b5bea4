"""Traces an epilogue written in torch's elementwise operations into a `Program`."""

import math
from collections.abc import Callable
from dis import opmap
from functools import partial
from inspect import unwrap
from numbers import Real
from types import FunctionType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ..core.program import ACTIVATIONS
from ..core.roles import INPUTS, OUTPUTS
from .traced_values import Steps, Value

MAX_NUMBERS = 16
MAX_REMEMBERED = 1024
_FIXED_MODULES = (torch, torch.nn, torch.nn.functional, math)

_remembered: dict[tuple, str] = {}


def separate(arguments: Any) -> tuple[list, list[float], list]:
    """The arrays, the numbers, and for each argument its type, or None if it is a number."""
    if not isinstance(arguments, tuple | list):
        kind = type(arguments).__name__
        raise TypeError(f"epilogue_args is a {kind}; pass a tuple, such as (residual,)")
    arrays, numbers = [], []
    kinds: list = []
    for index, each in enumerate(arguments):
        if not isinstance(each, torch.Tensor) and isinstance(each, float | int | Real):
            numbers.append(float(each))
            kinds.append(None)
        elif hasattr(each, "dtype"):
            arrays.append(each)
            kinds.append(each.dtype)
        else:
            kind = type(each).__name__
            raise TypeError(f"epilogue_args[{index}] is a {kind}; pass an array or a real number")
    if len(arrays) > len(INPUTS) or len(numbers) > MAX_NUMBERS:
        raise ValueError(
            f"epilogue_args has {len(arrays)} arrays and {len(numbers)} numbers; "
            f"the limits are {len(INPUTS)} and {MAX_NUMBERS}"
        )
    return arrays, numbers, kinds


def program_of(
    epilogue: Any, kinds: list, activation: Any, is_gated: bool, is_fp64: bool = False
) -> str:
    """The text of the program that applies the activation, the gate and then `epilogue`."""
    if activation is not None and not (isinstance(activation, str) and activation in ACTIVATIONS):
        raise ValueError(f"activation is {activation!r}; use None or one of {ACTIVATIONS}")
    if is_dynamo_compiling() or not (epilogue is None or _is_fixed(epilogue)):
        return _trace(epilogue, kinds, activation, is_gated, is_fp64)
    key = (epilogue and epilogue.__code__, activation, is_gated, is_fp64, *kinds)
    if (text := _remembered.get(key)) is None:
        if len(_remembered) >= MAX_REMEMBERED:
            _remembered.clear()
        text = _remembered[key] = _trace(epilogue, kinds, activation, is_gated, is_fp64)
    return text


def _is_fixed(function: Any) -> bool:
    """Whether its code alone decides what it does. Any other is traced again at every call."""
    if type(function) is not FunctionType:
        return False
    if function.__closure__ or function.__defaults__ or function.__kwdefaults__:
        return False
    code, known = function.__code__, function.__globals__
    if opmap["IMPORT_NAME"] in code.co_code[::2] or "globals" in code.co_names:
        return False
    for name in code.co_names:
        if name in known and not any(known[name] is module for module in _FIXED_MODULES):
            return False
    return not any(type(each) is type(code) for each in code.co_consts)


def _trace(
    epilogue: Callable | None, kinds: list, activation: str | None, is_gated: bool, is_fp64: bool
) -> str:
    if epilogue is None and kinds:
        raise ValueError("epilogue_args is given but epilogue is None; pass the function too")
    if not (epilogue is None or callable(epilogue)):
        raise TypeError(f"epilogue is a {type(epilogue).__name__}; pass a function")
    steps = Steps(torch.float64 if is_fp64 else torch.float32)
    x, options = Value(steps, "x"), {}
    gate = Value(steps, "gate") if is_gated else x
    if is_gated and _takes_gate(epilogue):
        if activation:
            raise ValueError("epilogue takes the gate itself, so leave activation out")
        options = {"gate": gate}
    else:
        activated = gate.step(activation) if activation else gate
        x = activated.step("mul", x) if is_gated else activated
    arguments, counts = [], {"number": 0, "input": 0}
    for kind in kinds:
        source = "number" if kind is None else "input"
        arguments.append(Value(steps, f"{source} {counts[source]}", kind))
        counts[source] += 1
    returned = x if epilogue is None else epilogue(x, *arguments, **options)
    is_tuple = isinstance(returned, tuple | list)
    results = list(returned) if is_tuple else [returned]
    if not 1 <= len(results) <= 1 + len(OUTPUTS):
        raise ValueError(f"epilogue returns {len(results)} values; it may return 1 to 4")
    places = " ".join([str(x.like(each).place) for each in results])
    return "; ".join([*steps.lines, f"{'tuple' if is_tuple else 'return'} {places}"])


def _takes_gate(epilogue: Any) -> bool:
    if isinstance(epilogue, partial):
        return "gate" not in epilogue.keywords and _takes_gate(epilogue.func)
    code = getattr(unwrap(epilogue) if not is_dynamo_compiling() else epilogue, "__code__", None)
    if code is None:
        return False
    return "gate" in code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount]
