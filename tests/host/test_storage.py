"""No tensor without readable memory reaches a launch, on a first call or a repeated one."""

import pytest
import torch
from test_repeated_calls import OnGpu, recorder  # noqa: F401
from torch._subclasses import FakeTensorMode

import simplegemm
from simplegemm import gemm

pytestmark = pytest.mark.filterwarnings("ignore:.*reference path")
SHAPES = {"A": (4, 8), "B": (6, 8), "C": (4, 6), "bias": (6,), "scale_a": (4, 1), "scale_b": (6, 1)}


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *arguments):
        raise NotImplementedError


def arrays():
    return {name: torch.randn(shape) for name, shape in SHAPES.items()}


def view_of_flat_buffer(shape):
    """As FSDP keeps a weight. Once the buffer is freed, its address is the offset, and not 0."""
    return torch.zeros(100)[16 : 16 + torch.Size(shape).numel()].view(shape)


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("is_repeated", [False, True])
def test_a_freed_storage_is_refused_by_name(recorder, name, is_repeated):  # noqa: F811
    given = {key: view_of_flat_buffer(shape).as_subclass(OnGpu) for key, shape in SHAPES.items()}
    if is_repeated:
        gemm(**given)
    given[name].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=f"^{name} needs .* resized to 0"):
        gemm(**given)
    assert len(recorder.launched) == is_repeated


@pytest.mark.parametrize("view", [torch.detach, torch._neg_view])
def test_a_storage_one_element_short_is_refused(view):
    a = view(torch.zeros(4, 8))
    a.untyped_storage().resize_(124)
    with pytest.raises(ValueError, match="A needs 128 bytes, but its storage was resized to 124"):
        gemm(a, torch.zeros(6, 8))


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize(
    "hollow, words",
    [
        (lambda x: torch.Tensor._make_wrapper_subclass(Wrapper, x.shape), "Wrapper with no memory"),
        (lambda x: FakeTensorMode().from_tensor(x), "FakeTensor with no memory"),
        (torch._to_functional_tensor, "no memory of its own"),
        (lambda x: x.to("meta"), "on meta"),
        (lambda x: x.to_sparse(), "sparse"),
    ],
)
def test_a_tensor_that_only_describes_data_is_refused_by_name(name, hollow, words):
    given = {key: each.numpy() for key, each in arrays().items()}  # so no subclass gets the call
    given[name] = hollow(arrays()[name])
    for function in (gemm, simplegemm.plan):
        with pytest.raises((TypeError, ValueError), match=f"^{name} .*{words}"):
            function(**given)


@pytest.mark.parametrize("name", [name for name in SHAPES if name != "C"])
def test_a_zero_tensor_is_launched_as_real_zeros(recorder, name):  # noqa: F811
    given = {key: each.as_subclass(OnGpu) for key, each in arrays().items()}
    gemm(**given)
    gemm(**given | {name: torch._efficientzerotensor(SHAPES[name]).as_subclass(OnGpu)})
    first, second = (sum(map(bool, addresses)) for _, addresses, *_ in recorder.launched)
    assert first == second == len(SHAPES)


def test_a_zero_tensor_cannot_be_c():
    with pytest.raises(ValueError, match="C is an immutable zero tensor"):
        gemm(torch.ones(4, 8), torch.ones(6, 8), torch._efficientzerotensor(4, 6))
