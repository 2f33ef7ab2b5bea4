"""What an epilogue gets in place of tensors: values that write down what is done to them."""

from collections.abc import Callable
from inspect import signature
from numbers import Real
from typing import Any

import torch

from ..core.private_torch import runs_while_tracing
from ..core.program import MAX_STEPS
from .elementwise import FUNCTIONS, IN_PLACE

COMPARISONS = ("lt", "le", "eq", "ne")


class Steps:
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype  # that they are computed in
        self.lines: list[str] = []
        self.places: dict[str, int] = {}

    def place(self, line: str) -> int:
        """A step that is there already is not repeated."""
        if line not in self.places:
            if len(self.lines) >= MAX_STEPS:
                raise ValueError(f"epilogue has more than {MAX_STEPS} operations, the limit")
            self.places[line] = len(self.lines)
            self.lines.append(line)
        return self.places[line]


class Value:
    __array_ufunc__ = None  # so that `np.float32(2) * x` comes here

    def __init__(self, steps: Steps, line: str, dtype: Any = None) -> None:
        self.steps, self.place = steps, steps.place(line)
        self.dtype = steps.dtype if dtype is None else dtype

    def step(self, operation: str, *others: Any, dtype: Any = None) -> "Value":
        places = [str(self.like(each).place) for each in (self, *others)]
        dtype = torch.bool if operation in COMPARISONS else dtype
        return Value(self.steps, " ".join([operation, *places]), dtype)

    def like(self, other: Any) -> "Value":
        if isinstance(other, Value) and other.steps is self.steps:
            return other
        if isinstance(other, torch.Tensor):
            raise TypeError("epilogue uses a tensor from outside; pass it in epilogue_args")
        if not isinstance(other, float | int | Real):
            raise TypeError(f"epilogue has a {type(other).__name__} where it needs a number")
        return Value(self.steps, f"constant {float(other)!r}", _type_of(other))

    @classmethod
    def __torch_function__(
        cls, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> "Value":
        return _call(_name_of(function), args, kwargs or {})

    def __getattr__(self, name: str) -> Callable[..., "Value"]:
        if name.startswith("_"):
            raise AttributeError(name)
        _function(name)
        if name == "where":  # the method takes its arguments in another order
            return lambda condition, other: _call(name, (condition, self, other), {})
        return lambda *args, **kwargs: _call(name, (self, *args), kwargs)

    def __bool__(self) -> bool:
        raise TypeError("epilogue branches on a value, which differs by element; use torch.where")

    def __float__(self) -> float:
        raise TypeError("epilogue needs a value as a Python number; use torch's functions on it")

    def __getitem__(self, index: Any) -> "Value":
        raise TypeError("epilogue indexes a value; index the array before you pass it")


def _type_of(constant: Any) -> torch.dtype | None:
    return torch.bool if type(constant) is bool else None


@runs_while_tracing
def _parameters_of(name: str) -> tuple[str, ...]:
    return (*signature(FUNCTIONS[name]).parameters, *["inplace"] * (name in IN_PLACE))


@runs_while_tracing
def _name_of(function: Callable) -> str:
    return function.__name__.removeprefix("special_").lstrip("_").removesuffix("__")


def _function(name: str) -> Callable[..., Value]:
    if name not in FUNCTIONS:
        raise TypeError(f"epilogue uses `{name}`, which is not an operation that it can fuse")
    return FUNCTIONS[name]


def _call(name: str, args: tuple, kwargs: dict) -> Value:
    function, options = _function(name), dict(kwargs)
    first, *others = args or (options.pop("condition" if name == "where" else "input"),)
    parameters = _parameters_of(name)[1:]
    if len(others) > len(parameters):
        raise TypeError(f"epilogue calls `{name}` with more arguments than it can fuse")
    for key in options:
        if key not in parameters:
            raise TypeError(f"epilogue calls `{name}` with {key}=, which it cannot fuse")
    is_positional = name in IN_PLACE and len(others) == len(parameters)
    is_in_place = others.pop() if is_positional else options.pop("inplace", False)
    traced = [each for each in (first, *others, *options.values()) if isinstance(each, Value)]
    if not traced:
        raise TypeError(f"epilogue passes a list of values to `{name}`; pass them one by one")
    first = traced[0].like(first)
    result = function(first, *others, **options)
    if is_in_place:
        first.place = result.place
    return result


def _operator(name: str, is_reflected: bool = False) -> Callable[..., Value]:
    def method(self: Value, *others: Any) -> Value:
        if is_reflected:
            return _function(name)(self.like(others[0]), self)
        return _function(name)(self, *others)

    return method


def _in_place(name: str) -> Callable[..., Value]:
    def method(self: Value, other: Any) -> Value:
        self.place = _function(name)(self, other).place  # as with tensors, every name sees it
        return self

    return method


for _name in (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "matmul",
    "and",
    "or",
    "xor",
):
    setattr(Value, f"__{_name}__", _operator(_name))
    setattr(Value, f"__r{_name}__", _operator(_name, is_reflected=True))
    setattr(Value, f"__i{_name}__", _in_place(_name))
for _name in ("neg", "pos", "abs", "invert", "lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Value, f"__{_name}__", _operator(_name))
