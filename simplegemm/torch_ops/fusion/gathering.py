"""The experts' gated product, with its tokens gathered as the kernel loads them."""

from functools import lru_cache, partial

import torch
from torch import Tensor

from ...core import private_torch
from ...core.device import describe
from ...core.operand import VECTOR_BYTES
from ...core.plans import Launcher
from ...core.roles import BUFFERS, INPUTS, WORKSPACE
from ...frontend import fused, tracing
from ...frontend.operands import Options
from ...frontend.storage import check_storage
from ...nvidia import make_plan
from ...nvidia.gathering import LIST, gathering
from .gates import weighted
from .slots import runs_own_kernel

HALF_TYPES = (torch.float16, torch.bfloat16)


def gathered_hidden(
    x: Tensor, tokens: Tensor, gate_and_up: Tensor, ends: Tensor, weights: Tensor, activation: str
) -> Tensor | None:
    """None where a sorted copy of the tokens is faster. It records no gradient."""
    given = (x, gate_and_up, weights)
    if not (runs_own_kernel(x, tokens) and all(_is_dense(each, x) for each in given)):
        return None
    count, height, k = gate_and_up.shape
    if not (x.dtype == gate_and_up.dtype in HALF_TYPES and x.shape[1] == k and height % 2 == 0):
        return None
    index, sizes = x.get_device(), (len(tokens), count, height // 2, k)
    with torch.cuda.device(index):
        carveout = private_torch.sm_carveout()
        if carveout or not (bound := _bind(index, sizes, x.dtype, weights.dtype, activation)):
            return None
        check_storage("gate_up_proj", gate_and_up)
        (launch, workspace_bytes), (gate, up) = bound, gate_and_up.chunk(2, 1)
        hidden = x.new_empty((len(tokens), height // 2))
        arrays = {"A": x, "B": up, "C": hidden, "gate": gate, "groups": ends, INPUTS[0]: weights}
        arrays[LIST], arrays[WORKSPACE] = tokens, x.new_empty(workspace_bytes // 2)
        addresses = [arrays[name].data_ptr() if name in arrays else 0 for name in BUFFERS]
        launch(addresses, 1.0, 0.0, private_torch.current_stream(index))
    return hidden


def _is_dense(tensor: Tensor, beside: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_neg()
    is_plain = is_plain and tensor.device == beside.device and tensor.is_contiguous()
    return is_plain and tensor.data_ptr() % VECTOR_BYTES == 0


@lru_cache(maxsize=4096)
def _bind(
    index: int, sizes: tuple, dtype: torch.dtype, weight_dtype: torch.dtype, activation: str
) -> tuple[Launcher, int] | None:
    """From the product that a sorted copy would take."""
    (rows, count, n, k), new = sizes, partial(torch.empty, dtype=dtype, device="meta")
    (gate, up), weights = new(count, 2 * n, k).chunk(2, 1), new(rows, 1, dtype=weight_dtype)
    tensors = {"A": new(rows, k), "B": up, "gate": gate, INPUTS[0]: weights}
    program = tracing.program_of(weighted, tracing.separate((weights,))[2], activation, True, False)
    options = Options(program=program)
    problem = fused.describe(tensors | {"groups": new(count, dtype=torch.int32)}, options)
    made = gathering(make_plan(problem, describe(index), None), describe(index))
    return None if made is None else (made.bind(), made.workspace_bytes)
