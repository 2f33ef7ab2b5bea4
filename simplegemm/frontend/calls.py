"""A plan made ready for tensors of one shape, stride and alignment: the path of a repeated call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# What torch.compile's own launch code uses. Either takes a quarter of the time of the public way.
from torch._C._dynamo.guards import TensorGuards, _empty_strided_cuda  # type: ignore[attr-defined]

from ..core.dtypes import INT32
from ..core.plans import Launcher, Plan
from ..core.problem import VECTOR_BYTES, Buffer
from .arrays import Tensors
from .operands import check_coefficients
from .overlap import Footprint, overlap

BUFFERS = (Buffer.A, Buffer.B, Buffer.C, Buffer.BIAS, Buffer.SCALE_A, Buffer.SCALE_B)
AT_C, AT_WORKSPACE = int(Buffer.C), int(Buffer.WORKSPACE)  # a list takes plain ints faster


def check_no_overlap(tensors: Tensors) -> None:
    if (c := tensors.c) is None:
        return
    for name, tensor in tensors.named():
        distance = tensor.data_ptr() - c.data_ptr()
        if name != "C" and overlap(Footprint.of(c), Footprint.of(tensor), distance):
            raise ValueError(f"C shares memory with {name}; pass another C, or a copy of {name}")


def _guard(tensor: Tensor) -> Callable[[Any], bool]:
    """Tests for the same class, type, device, shape, strides, and lazy conjugation or negation."""
    make: Any = TensorGuards  # its published signature lacks the tensors
    return make(tensor, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


class Call:
    def __init__(self, plan: Plan, launch: Launcher, example: Tensors) -> None:
        problem = plan.problem
        given = [(at, each) for at, each in enumerate(example) if each is not None]
        self.expected = [
            (at, _guard(each), each.data_ptr() % VECTOR_BYTES, int(BUFFERS[at]))
            for at, each in given
        ]
        spans = {int(BUFFERS[at]): Footprint.of(each).span for at, each in given}
        self.c_span = spans.pop(AT_C, 0)
        self.input_spans = list(spans.items())
        self.output = problem.c.dtype
        self.is_exact = self.output == INT32
        c = torch.empty((*problem.batch, problem.m, problem.n), device="meta")
        self.new_c = (tuple(c.shape), c.stride(), self.output.torch)
        self.device_index = example.a.get_device()
        self.workspace_bytes = plan.workspace_bytes
        self.launch = launch

    def attempt(self, tensors: tuple, alpha: complex, beta: complex) -> Tensor | None:
        """Launch and return C, unless `tensors` (ordered as `Tensors`) differ from the example."""
        addresses = [0, 0, 0, 0, 0, 0, 0]
        for at, matches, misalignment, buffer in self.expected:
            tensor = tensors[at]
            if not matches(tensor) or (address := tensor.data_ptr()) % VECTOR_BYTES != misalignment:
                return None
            addresses[buffer] = address
        if torch._C._cuda_getDevice() != self.device_index:
            with torch.cuda.device(self.device_index):
                return self.attempt(tensors, alpha, beta)
        if self.is_exact:
            check_coefficients(self.output, alpha, beta)
        if self.workspace_bytes:
            # Freed on return: torch's allocator reuses it only later in this stream or graph.
            workspace = _empty_strided_cuda((self.workspace_bytes,), (1,), torch.uint8)
            addresses[AT_WORKSPACE] = workspace.data_ptr()
        if (c := tensors[2]) is None:
            c = _empty_strided_cuda(*self.new_c)
            addresses[AT_C] = c.data_ptr()
        else:
            for buffer, span in self.input_spans:
                if -self.c_span < addresses[AT_C] - addresses[buffer] < span:
                    check_no_overlap(Tensors(*tensors))
            torch._C._increment_version((c,))  # as any in-place operation does
        self.launch(addresses, alpha, beta, torch._C._cuda_getCurrentRawStream(self.device_index))
        return c
