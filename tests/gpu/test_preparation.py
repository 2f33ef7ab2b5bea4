"""The copies and the fp16x3 split, each on its own."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from simplegemm import configs
from simplegemm.core.device import describe
from simplegemm.core.dtypes import FP16, FP32, FP64, INT8
from simplegemm.core.roles import BUFFERS
from simplegemm.core.workspace import Workspace
from simplegemm.frontend import operands
from simplegemm.nvidia.launch import Context
from simplegemm.nvidia.lowerings import fp16x3
from simplegemm.nvidia.lowerings.repack import Repack, launches

from .harness import POISON_BYTE, embedded, random

pytestmark = pytest.mark.skipif(bool(torch.version.hip), reason="NVIDIA's kernels")

sizes = st.one_of(st.integers(1, 70), st.sampled_from([128, 257, 1040, 4100]))
batches = st.sampled_from([(), (3,), (2, 2)])
placements = st.fixed_dictionaries(
    {
        "offset": st.sampled_from([0, 0, 1, 3]),
        "pad": st.sampled_from([0, 0, 1, 16]),
        "step": st.sampled_from([1, 1, 1, 2]),
        "row_major": st.booleans(),
    }
)


def run(launches, workspace, **tensors):
    memory = torch.full((workspace.size + 256,), POISON_BYTE, dtype=torch.uint8, device="cuda")
    tensors["workspace"] = memory
    addresses = [tensors.get(buffer.lower(), memory).data_ptr() for buffer in BUFFERS]
    for launch in launches:
        launch.bind()(addresses, 1.0, 0.0, torch.cuda.current_stream().cuda_stream)
    assert (memory[workspace.size :] == POISON_BYTE).all()
    return memory


def view(memory, matrix, batch):
    strides = (*matrix.batch_strides, *matrix.strides)
    start = matrix.offset // matrix.dtype.size
    return memory.view(matrix.dtype.torch).as_strided((*batch, *matrix.shape), strides, start)


@pytest.mark.parametrize("config", [configs.Sm80(), configs.Sm75()], ids=str)
@pytest.mark.parametrize("dtype", [INT8, FP16, FP32, FP64], ids=str)
@settings(max_examples=60, deadline=None, derandomize=True)
@given(sizes, sizes, batches, placements, placements, st.booleans())
def test_copies_hold_the_same_elements(config, dtype, rows, k, batch, first, second, row_major):
    a = embedded(random(*batch, rows, k, dtype=dtype), **first)
    b = embedded(random(19, k, dtype=dtype), **second)
    problem, workspace = operands.describe(a, b, None), Workspace()
    copies = [Repack.of(each, row_major, batch, workspace) for each in (problem.a, problem.b)]
    config = config if torch.cuda.get_device_capability() >= config.CAPABILITY else configs.Sm75()
    memory = run(launches(copies, Context(config, describe(0), workspace)), workspace, a=a, b=b)
    for tensor, (_, copy, _) in zip((a, b), copies, strict=True):
        assert copy.is_aligned and copy.is_row_major == row_major
        assert torch.equal(view(memory, copy, batch), tensor.expand(*batch, -1, -1))


def split(a, scale=None):
    """The high halves, the residuals and the scales, in float64."""
    if torch.cuda.get_device_capability() < configs.Sm80.CAPABILITY:
        pytest.skip("fp16x3 needs Sm80")
    problem, workspace = operands.describe(a, a, None, None, scale), Workspace()
    _, (step, _) = fp16x3._halved(problem, workspace)
    given = {} if scale is None else {"scale_a": scale}
    memory = run(
        [fp16x3._launch(step, Context(configs.Sm80(), describe(0), workspace))],
        workspace,
        a=a,
        **given,
    )
    halves = view(memory, step.halves, problem.batch).double().unflatten(-1, (-1, 2, 16))
    high, residual = (each.flatten(-2) for each in halves.unbind(-2))
    k = a.shape[-1]
    assert not high[..., k:].any() and not residual[..., k:].any()
    return (
        high[..., :k],
        residual[..., :k],
        view(memory, step.scales, problem.batch)[..., :1].double(),
    )


@settings(max_examples=120, deadline=None, derandomize=True)
@given(sizes, sizes, batches, placements, st.booleans())
def test_halves_keep_22_bits_of_rows_of_any_size(rows, k, batch, placement, is_scaled):
    magnitudes = 10 ** torch.empty(*batch, rows, 1, device="cuda").uniform_(-25, 25)
    a = embedded(random(*batch, rows, k, dtype=FP32) * magnitudes, **placement)
    given = 2.0 ** torch.randint(-9, 9, (rows, 1), device="cuda") if is_scaled else None
    high, residual, scales = split(a, given)
    largest = (high + residual).abs().amax(-1)
    assert ((largest >= 2**14) & (largest <= 2**15)).all()
    exact = a.double() * (given if is_scaled else 1)
    error = ((high + residual) * scales - exact).abs()
    assert (error <= 2**-22 * exact.abs() + 2**-24 * scales).all()


@pytest.mark.parametrize("row_major", [True, False])
def test_special_values_split_as_the_products_need(row_major):
    inf, nan, least, most = math.inf, math.nan, 2**-149, torch.finfo(torch.float32).max
    rows = [[0, 0, 0], [least, -3 * least, 2**-127], [inf, -inf, 3], [nan, 0, 3], [most, -least, 0]]
    a = embedded(torch.tensor(rows, device="cuda"), row_major=row_major)
    high, residual, scales = split(a)
    rebuilt = (high + residual) * scales
    torch.testing.assert_close(rebuilt[:4], a[:4].double(), rtol=0, atol=0, equal_nan=True)
    assert high[2, :2].tolist() == [1, -1] and residual[2, :2].tolist() == [inf, -inf]
    assert high[4].tolist() == [2**15, -(2**-24), 0] and rebuilt[4, 0] == most
