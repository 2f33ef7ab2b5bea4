"""Plans made ready for tensors of one shape, stride and alignment: the path of a repeated call."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from .. import hip, nvidia
from ..configs import Config
from ..core import private_torch
from ..core.device import describe
from ..core.dtypes import INT32
from ..core.operand import VECTOR_BYTES
from ..core.plans import Launcher, Plan, Step
from ..core.private_torch import guard
from ..core.problem import Problem
from ..core.roles import ARRAYS, BUFFERS, WORKSPACE
from ..selection.measured import warn_if_unmeasured
from .arrays import Tensors, as_tensors
from .operands import Options, check_coefficients
from .overlap import Footprint, check_no_overlap
from .storage import LARGEST_OFFSET, is_readable

MAX_REMEMBERED_SHAPES = 16384
MAX_CALLS_PER_SHAPE = 64  # of operands with as many bytes. The newest is tried first.
MIN_SMS = 16  # under any carve-out, so that the largest cluster still fits
AT_C, AT_WORKSPACE, NO_ADDRESSES = BUFFERS.index("C"), BUFFERS.index(WORKSPACE), [0] * len(BUFFERS)

_calls: dict[tuple, tuple["Call", ...]] = {}
of_cupy: dict[tuple | None, tuple["Call", tuple[int, ...], Any]] = {}  # see `cupy_calls`


def repeat(
    arrays: tuple,
    alpha: complex,
    beta: complex,
    options: tuple,
    numbers: Sequence = (),
    on_gradients: Callable[[], None] | None = None,
) -> Any:
    """Launch and return C, if a call like this one is remembered. Every step here is timed."""
    try:  # Each remembered call checks the rest: shapes, types and strides.
        key = (arrays[0].nbytes, arrays[1].nbytes, len(arrays), type(alpha + beta), options)
        remembered = _calls.get(key, ())
    except (AttributeError, TypeError, RuntimeError):  # a bad argument, which `eager` will name
        return None
    for call in remembered:
        for at in call.absent:
            if arrays[at] is not None:
                break
        else:
            if (result := call.attempt(arrays, alpha, beta, numbers)) is not None:
                if call.has_gradients and on_gradients and torch.is_grad_enabled():
                    on_gradients()
                return result
    return None


def first(
    problem: Problem,
    arrays: tuple,
    alpha: complex,
    beta: complex,
    options: Options,
    numbers: Sequence = (),
) -> Any:
    """Launch and return C, and remember the call. `arrays` are tensors on the GPU."""
    tensors = {name: each for name, each in zip(ARRAYS, arrays, strict=False) if each is not None}
    call = Call(*bind(problem, tensors["A"].get_device(), options.config), tensors)
    call.absent = [at for at, each in enumerate(arrays) if each is None]
    if len(_calls) >= MAX_REMEMBERED_SHAPES:
        _calls.clear()
    key = (arrays[0].nbytes, arrays[1].nbytes, len(arrays), type(alpha + beta), options)
    _calls[key] = (call, *_calls.get(key, ()))[:MAX_CALLS_PER_SHAPE]
    result = call.attempt(arrays, alpha, beta, numbers)
    assert result is not None
    return result


def make_plan(problem: Problem, device_index: int, config: Config | None) -> Plan:
    back_end = hip if torch.version.hip else nvidia
    device = describe(device_index)
    if carveout := private_torch.sm_carveout():  # SMs that the program leaves to other streams
        device = replace(device, sms=max(device.sms - carveout, MIN_SMS))
    return back_end.make_plan(problem, device, config)


def forget_plans() -> None:
    """Make later calls plan afresh, after a tuning table has changed."""
    _calls.clear()
    of_cupy.clear()
    _bind.cache_clear()


def bind(problem: Problem, device_index: int, config: Config | None) -> tuple[Plan, Launcher]:
    """Shared by calls that differ only to PyTorch: with and without gradients, for example."""
    return _bind(problem, device_index, config, private_torch.sm_carveout())


@lru_cache(maxsize=MAX_REMEMBERED_SHAPES)
def _bind(
    problem: Problem, device_index: int, config: Config | None, carveout: int | None
) -> tuple[Plan, Launcher]:
    made = make_plan(problem, device_index, config)
    device = describe(device_index)
    warn_if_unmeasured(device)
    nvidia.compile_ahead(made, device, config)
    return made, made.bind()


def launch_pass(make: Callable[..., Step], facts: tuple, *tensors: Tensor) -> None:
    """`make(*facts, device)` is a launch that is no product. The tensors are its first buffers."""
    index, addresses = tensors[0].get_device(), [each.data_ptr() for each in tensors]
    with torch.cuda.device(index):
        _bind_pass(index, make, facts)(addresses, 1.0, 0.0, private_torch.current_stream(index))


@lru_cache(maxsize=4096)
def _bind_pass(index: int, make: Callable[..., Step], facts: tuple) -> Launcher:
    return make(*facts, describe(index)).bind()


class Call:
    def __init__(self, plan: Plan, launch: Launcher, example: Tensors) -> None:
        problem = plan.problem
        given = {BUFFERS.index(name): tensor for name, tensor in example.items()}
        self.pick, self.matches = itemgetter(*given), guard(*given.values())
        self.misalignments = [(at, x.data_ptr() % VECTOR_BYTES) for at, x in given.items()]
        spans = {at: Footprint.of(each).span for at, each in given.items()}
        self.absent: list[int] = []
        self.has_gradients = any(each.requires_grad for each in given.values())
        # For each input, the distances from it to C between which the two may share memory.
        self.meetings = [(at, -spans.get(AT_C, 0), x) for at, x in spans.items() if at != AT_C]
        self.output = problem.c.dtype
        self.is_exact = self.output == INT32
        shape, program = problem.result_shape, problem.epilogue.program
        strides = tuple(math.prod(max(x, 1) for x in shape[at + 1 :]) for at in range(len(shape)))
        self.new_c = (shape, strides, self.output.torch)
        self.returns_tuple = bool(program and program.returns_tuple)
        self.others = [(BUFFERS.index(x.buffer), x.dtype.torch) for x in problem.epilogue.outputs]
        self.device_index = example["A"].get_device()
        self.workspace_bytes = plan.workspace_bytes
        self.launch, self.carveout = launch, private_torch.sm_carveout()

    def attempt(self, tensors: tuple, alpha: complex, beta: complex, numbers: Sequence = ()) -> Any:
        """Launch and return C, unless `tensors` (ordered as `ARRAYS`) differ from the example."""
        if not self.matches(*self.pick(tensors)) or private_torch.sm_carveout() != self.carveout:
            return None
        addresses = NO_ADDRESSES.copy()
        for at, misalignment in self.misalignments:
            address = tensors[at].data_ptr()
            if address % VECTOR_BYTES != misalignment:
                return None
            if address < LARGEST_OFFSET and not is_readable(tensors[at]):
                return None
            addresses[at] = address
        if private_torch.current_device() != self.device_index:
            with torch.cuda.device(self.device_index):
                return self.attempt(tensors, alpha, beta, numbers)
        if self.is_exact:
            check_coefficients(self.output, alpha, beta)
        if self.workspace_bytes:
            # Freed on return: torch's allocator reuses it only later in this stream or graph.
            workspace = private_torch.empty_on_gpu((self.workspace_bytes,), (1,), torch.uint8)
            addresses[AT_WORKSPACE] = workspace.data_ptr()
        if (c := tensors[AT_C]) is None:
            c = private_torch.empty_on_gpu(*self.new_c)
            addresses[AT_C] = c.data_ptr()
        else:
            for buffer, least, most in self.meetings:
                if least < addresses[AT_C] - addresses[buffer] < most:
                    check_no_overlap(as_tensors(*tensors))
            private_torch.increment_versions((c,))  # as any in-place operation does
        if numbers:
            addresses += numbers
        if self.returns_tuple:
            c = (c, *(self._new_result(addresses, *each) for each in self.others))
        self.launch(addresses, alpha, beta, private_torch.current_stream(self.device_index))
        return c

    def _new_result(self, addresses: list[int], at: int, dtype: torch.dtype) -> Tensor:
        result = private_torch.empty_on_gpu(*self.new_c[:2], dtype)
        addresses[at] = result.data_ptr()
        return result
