"""Plans made ready for tensors of one shape, stride and alignment: the path of a repeated call."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

# What torch.compile's own launch code uses. Either takes a quarter of the time of the public way.
from torch._C._dynamo.guards import TensorGuards, _empty_strided_cuda  # type: ignore[attr-defined]

from .. import hip, nvidia
from ..configs import Config
from ..core.device import describe
from ..core.dtypes import INT32
from ..core.operand import VECTOR_BYTES
from ..core.plans import Launcher, Plan
from ..core.problem import Problem
from ..core.roles import BUFFERS, ROLES, WORKSPACE
from .arrays import Tensors, as_tensors
from .operands import Options, check_coefficients
from .overlap import Footprint, check_no_overlap

MAX_REMEMBERED_SHAPES = 16384
MAX_CALLS_PER_SHAPE = 16  # they differ in type, strides or alignment, and are tried in turn
AT_C, AT_WORKSPACE, NO_ADDRESSES = BUFFERS.index("C"), BUFFERS.index(WORKSPACE), [0] * len(BUFFERS)

_calls: dict[tuple, tuple["Call", ...]] = {}


def repeat(arrays: tuple, alpha: complex, beta: complex, options: tuple) -> Tensor | None:
    """Launch and return C, if a call like this one is remembered."""
    try:
        remembered = _calls.get(_key(arrays, alpha, beta, options), ())
    except (AttributeError, TypeError, RuntimeError):  # a bad argument, which `eager` will name
        return None
    for call in remembered:
        if (result := call.attempt(arrays, alpha, beta)) is not None:
            return result
    return None


def first(
    problem: Problem, tensors: Tensors, alpha: complex, beta: complex, options: Options
) -> Tensor:
    """Launch and return C, and remember the call."""
    arrays = tuple(map(tensors.get, ROLES))
    if (result := repeat(arrays, alpha, beta, options)) is None:
        call = Call(*bind(problem, tensors["A"].get_device(), options.config), tensors)
        if len(_calls) >= MAX_REMEMBERED_SHAPES:
            _calls.clear()
        key = _key(arrays, alpha, beta, options)
        _calls[key] = (call, *_calls.get(key, ()))[:MAX_CALLS_PER_SHAPE]
        result = call.attempt(arrays, alpha, beta)
    assert result is not None
    return result


def make_plan(problem: Problem, device_index: int, config: Config | None) -> Plan:
    back_end = hip if torch.version.hip else nvidia
    return back_end.make_plan(problem, describe(device_index), config)


def forget_plans() -> None:
    """Make later calls plan afresh, after a tuning table has changed."""
    _calls.clear()
    bind.cache_clear()


def _key(arrays: tuple, alpha: complex, beta: complex, options: tuple) -> tuple:
    """Each remembered call checks the rest: the other shapes, and types and strides."""
    return (arrays[0].shape, arrays[1].shape, type(alpha + beta), options, *map(type, arrays))


@lru_cache(maxsize=MAX_REMEMBERED_SHAPES)
def bind(problem: Problem, device_index: int, config: Config | None) -> tuple[Plan, Launcher]:
    """Shared by calls that differ only to PyTorch: with and without gradients, for example."""
    made = make_plan(problem, device_index, config)
    return made, made.bind()


def guard(tensor: Tensor) -> Callable[[Any], bool]:
    """Tests for the same class, type, device, shape, strides, and lazy conjugation or negation."""
    make: Any = TensorGuards  # its published signature lacks the tensors
    return make(tensor, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


class Call:
    def __init__(self, plan: Plan, launch: Launcher, example: Tensors) -> None:
        problem = plan.problem
        given = {BUFFERS.index(name): tensor for name, tensor in example.items()}
        self.expected = [
            (at, guard(each), each.data_ptr() % VECTOR_BYTES) for at, each in given.items()
        ]
        spans = {at: Footprint.of(each).span for at, each in given.items()}
        self.c_span = spans.pop(AT_C, 0)
        self.input_spans = list(spans.items())
        self.output = problem.c.dtype
        self.is_exact = self.output == INT32
        c = torch.empty((*problem.batch, problem.m, problem.n), device="meta")
        self.new_c = (tuple(c.shape), c.stride(), self.output.torch)
        self.device_index = example["A"].get_device()
        self.workspace_bytes = plan.workspace_bytes
        self.launch = launch

    def attempt(self, tensors: tuple, alpha: complex, beta: complex) -> Tensor | None:
        """Launch and return C, unless `tensors` (ordered as `ROLES`) differ from the example."""
        addresses = NO_ADDRESSES.copy()
        for at, matches, misalignment in self.expected:
            tensor = tensors[at]
            if not matches(tensor) or (address := tensor.data_ptr()) % VECTOR_BYTES != misalignment:
                return None
            addresses[at] = address
        if torch._C._cuda_getDevice() != self.device_index:
            with torch.cuda.device(self.device_index):
                return self.attempt(tensors, alpha, beta)
        if self.is_exact:
            check_coefficients(self.output, alpha, beta)
        if self.workspace_bytes:
            # Freed on return: torch's allocator reuses it only later in this stream or graph.
            workspace = _empty_strided_cuda((self.workspace_bytes,), (1,), torch.uint8)
            addresses[AT_WORKSPACE] = workspace.data_ptr()
        if (c := tensors[AT_C]) is None:
            c = _empty_strided_cuda(*self.new_c)
            addresses[AT_C] = c.data_ptr()
        else:
            for buffer, span in self.input_spans:
                if -self.c_span < addresses[AT_C] - addresses[buffer] < span:
                    check_no_overlap(as_tensors(*tensors))
            torch._C._increment_version((c,))  # as any in-place operation does
        self.launch(addresses, alpha, beta, torch._C._cuda_getCurrentRawStream(self.device_index))
        return c
