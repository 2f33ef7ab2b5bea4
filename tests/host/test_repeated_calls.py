"""A remembered call serves only tensors that its plan is right for. Launches are recorded."""

from dataclasses import replace

import pytest
import torch

from simplegemm import gemm
from simplegemm.core import private_torch
from simplegemm.core.device import for_target
from simplegemm.core.plans import Plan
from simplegemm.core.roles import BUFFERS
from simplegemm.frontend import api, calls, eager


class OnGpu(torch.Tensor):
    is_cuda = True

    def get_device(self):
        return 0


class Recorder:
    def __init__(self):
        self.planned, self.launched = [], []

    def make_plan(self, problem, device_index, config):
        self.planned.append(problem)
        return Plan(problem, "recorder", None, "", steps=(self,))

    def bind(self):
        problem = self.planned[-1]
        return lambda addresses, *others: self.launched.append((problem, addresses, *others))


@pytest.fixture
def recorder(monkeypatch):
    recorder = Recorder()
    monkeypatch.setattr(calls, "make_plan", recorder.make_plan)
    monkeypatch.setattr(calls, "describe", lambda index: replace(for_target("sm_90"), name="H100"))
    monkeypatch.setattr(private_torch, "current_device", lambda: 0)
    monkeypatch.setattr(private_torch, "current_stream", lambda index: 5)
    api.forget_plans()
    yield recorder
    api.forget_plans()


def tensor(*shape, dtype=torch.complex64):
    return torch.zeros(shape, dtype=dtype).as_subclass(OnGpu)


def test_new_tensors_and_coefficients_reuse_the_plan(recorder, monkeypatch):
    for alpha in (1, 2.5, -3):
        shapes = ((4, 8), (6, 8), (4, 6), (6,), (4, 1), (6, 1))
        a, b, c, bias, scale_a, scale_b = (tensor(*each, dtype=torch.float32) for each in shapes)
        gemm(a, b, c, alpha=alpha, bias=bias, scale_a=scale_a, scale_b=scale_b)
        monkeypatch.setattr(eager, "run", None)  # only the first call may need it
        _, addresses, *others = recorder.launched[-1]
        assert others == [alpha, 0, 5] and type(others[0]) is float
        given = {"A": a, "B": b, "C": c, "bias": bias, "scale_a": scale_a, "scale_b": scale_b}
        assert all(
            addresses[BUFFERS.index(name)] == each.data_ptr() for name, each in given.items()
        )
        assert c._version == 1


CHANGES = {
    "transposed": lambda: tensor(8, 8).mT,
    "padded": lambda: tensor(8, 10)[:, :8],
    "misaligned": lambda: tensor(65)[1:].view(8, 8),
    "conjugated": lambda: tensor(8, 8).conj(),
}


@pytest.mark.parametrize("position", range(3), ids=list("ABC"))
@pytest.mark.parametrize("change", CHANGES)
def test_each_kind_of_tensor_keeps_a_plan_of_its_own(recorder, position, change):
    plain = [tensor(8, 8) for _ in range(3)]
    changed = [CHANGES[change]() if at == position else each for at, each in enumerate(plain)]
    for tensors in (plain, changed, plain, changed):
        gemm(*tensors)
    assert len(set(recorder.planned)) == 2
    assert [launch[0] for launch in recorder.launched] == 2 * recorder.planned


@pytest.mark.filterwarnings("ignore:.*(prototype|beta)")
@pytest.mark.parametrize(
    ("make_c", "words"),
    [
        (lambda a: tensor(8, 8), "C is torch.complex64"),
        (lambda a: a, "shares memory with A"),
        (lambda a: torch.zeros(8, 8).to_sparse_csr(), "sparse or nested"),
        (lambda a: torch.nested.nested_tensor([torch.zeros(8)] * 8), "sparse or nested"),
        (lambda a: tensor(8, 8, dtype=torch.float32).to("meta"), "C is on meta"),
        (lambda a: [[0.0] * 8] * 8, "C is a list"),
    ],
)
def test_a_bad_c_is_refused_after_a_good_one(recorder, make_c, words):
    a, b, c = (tensor(8, 8, dtype=torch.float32) for _ in range(3))
    gemm(a, b, c)
    with pytest.raises((TypeError, ValueError), match=words):
        gemm(a, b, make_c(a))
    assert len(recorder.launched) == 1


def test_coefficients_are_checked_every_time(recorder):
    real = [tensor(8, 8, dtype=torch.float32) for _ in range(3)]
    whole = [tensor(8, 8, dtype=dtype) for dtype in (torch.int8, torch.int8, torch.int32)]
    for tensors, bad, words in ((real, 1j, "a real number"), (whole, 0.5, "a whole number")):
        gemm(*tensors, alpha=2)
        with pytest.raises((TypeError, ValueError), match=words):
            gemm(*tensors, alpha=bad)


def test_one_tensor_can_be_both_operands(recorder):
    a, c = tensor(8, 8), tensor(8, 8)
    for b in (a, a, tensor(8, 8)):
        assert gemm(a, b, c) is c
    assert (len(recorder.planned), len(recorder.launched)) == (1, 3)
