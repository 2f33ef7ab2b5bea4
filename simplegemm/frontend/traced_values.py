"""What an epilogue gets in place of tensors: values that write down what is done to them."""

from collections.abc import Callable
from numbers import Real
from typing import Any

import torch

from ..core.private_torch import runs_while_tracing
from ..core.program import MAX_STEPS
from .elementwise import FUNCTIONS


class Steps:
    def __init__(self) -> None:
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
        self.dtype = torch.float32 if dtype is None else dtype

    def step(self, operation: str, *others: Any, dtype: Any = None) -> "Value":
        places = [str(self.like(each).place) for each in (self, *others)]
        return Value(self.steps, " ".join([operation, *places]), dtype)

    def like(self, other: Any) -> "Value":
        if isinstance(other, Value) and other.steps is self.steps:
            return other
        if isinstance(other, torch.Tensor):
            raise TypeError("epilogue uses a tensor from outside; pass it in epilogue_args")
        if not isinstance(other, float | int | Real):
            raise TypeError(f"epilogue has a {type(other).__name__} where it needs a number")
        return Value(self.steps, f"constant {float(other)!r}")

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


@runs_while_tracing
def _name_of(function: Callable) -> str:
    return function.__name__.removeprefix("special_").lstrip("_").removesuffix("__")


def _function(name: str) -> Callable[..., Value]:
    if name not in FUNCTIONS:
        raise TypeError(f"epilogue uses `{name}`, which is not an operation that it can fuse")
    return FUNCTIONS[name]


def _call(name: str, args: tuple, kwargs: dict) -> Value:
    options = {key: value for key, value in kwargs.items() if key != "inplace"}
    first, *others = args or (options.pop("input"),)
    function = _function(name)
    if "out" in options:
        raise TypeError(f"epilogue calls `{name}` with out=; use its result")
    traced = [each for each in (first, *others, *options.values()) if isinstance(each, Value)]
    if not traced:
        raise TypeError(f"epilogue passes a list of values to `{name}`; pass them one by one")
    first = traced[0].like(first)
    result = function(first, *others, **options)
    if kwargs.get("inplace"):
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


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or"):
    setattr(Value, f"__{_name}__", _operator(_name))
    setattr(Value, f"__r{_name}__", _operator(_name, is_reflected=True))
    setattr(Value, f"__i{_name}__", _in_place(_name))
for _name in ("neg", "pos", "abs", "invert", "xor", "lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Value, f"__{_name}__", _operator(_name))
