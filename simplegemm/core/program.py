"""An elementwise function as a list of steps: what a user's epilogue, or a gate, is traced into.

Its text is its identity, so two functions with the same steps share a kernel. A step names an
operation and the earlier steps that it takes: `x; input 0; add 0 1; return 2`.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from . import dtypes
from .dtypes import DType

ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu")
CASTS = {
    f"to_{dtype}": dtype
    for dtype in (dtypes.FP32, dtypes.FP16, dtypes.BF16, *dtypes.FP8, dtypes.INT8)
}
# These are torch's names. A comparison gives 0 or 1.
UNARY = (
    *("neg", "abs", "exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf", "sqrt", "rsqrt"),
    *("reciprocal", "sin", "cos", "floor", "ceil", "round", "trunc"),
)
BINARY = ("add", "sub", "mul", "div", "pow", "minimum", "maximum", "lt", "le", "eq", "ne")
ARITY = dict.fromkeys((*UNARY, *ACTIVATIONS, *CASTS), 1) | dict.fromkeys(BINARY, 2) | {"where": 3}
MAX_STEPS = 256  # a kernel holds a copy of each for every sum of a thread


class Program(str):
    __slots__ = ()

    @property
    def returns_tuple(self) -> bool:
        return _steps(self)[-1][0] == "tuple"

    @property
    def casts(self) -> list[DType | None]:
        """For each result, the type that its last step rounds to."""
        *steps, (_, *results) = _steps(self)
        return [CASTS.get(steps[int(each)][0]) for each in results]

    @property
    def number_count(self) -> int:
        return sum(step[0] == "number" for step in _steps(self))

    def run(
        self,
        operation: Callable[..., Any],
        constant: Callable[[float], Any],
        x: Any,
        gate: Any,
        inputs: Sequence,
        numbers: Sequence,
    ) -> list:
        """The results. `operation(name, *values)` computes one step."""
        values: list = []
        *steps, (_, *results) = _steps(self)
        for name, *words in steps:
            if name in ARITY:
                values.append(operation(name, *(values[int(each)] for each in words)))
            elif name == "constant":
                values.append(constant(float(words[0])))
            elif name in ("input", "number"):
                values.append((inputs if name == "input" else numbers)[int(words[0])])
            else:
                values.append({"x": x, "gate": gate}[name])
        return [values[int(each)] for each in results]


@lru_cache(maxsize=1024)
def _steps(text: str) -> list[list[str]]:
    return [step.split() for step in text.split(";")]
