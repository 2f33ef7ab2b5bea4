"""`grouped_mm` on the reference path."""

import pytest
import torch
from grouped_products import GroupedProducts, each_form, looped, operands, with_gradients
from torch.testing import assert_close

import simplegemm
from simplegemm import grouped_mm
from simplegemm.core.device import for_target
from simplegemm.torch_ops.routing import enabling, grouped, policy

pytestmark = [
    pytest.mark.filterwarnings("ignore:simplegemm found no GPU"),
    pytest.mark.xdist_group("pytorch"),  # one worker pays for importing the compiler
]


@pytest.fixture
def device(monkeypatch):
    """`enable` stands under the CPU's grouped product, and leaves every other alone."""
    monkeypatch.setattr(enabling, "DISPATCH_KEY", "CPU")
    monkeypatch.setattr(enabling, "OPERATORS", ())
    monkeypatch.setattr(grouped, "describe", lambda index: for_target("sm_90"))
    monkeypatch.setattr(policy, "why_not", lambda problem, device: None)
    enabling.forget_routes()
    yield "cpu"
    simplegemm.disable()
    enabling.forget_routes()


class TestOnTheCpu(GroupedProducts):
    pass


@each_form
def test_second_derivatives(form):
    a, b, offs = operands("cpu", form, (2, 0, 1), m=2, n=3, k=2)
    inputs = a.double(), b.double()
    assert torch.autograd.gradgradcheck(
        lambda *x: grouped_mm(*x, offs=offs), inputs, fast_mode=True
    )


def test_a_compiled_call_serves_new_groups_and_sizes():
    torch.compiler.reset()
    compiled = torch.compile(grouped_mm, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, sizes in (("default", (5, 0, 6)), ("fail_on_recompile", (0, 9, 4))):
        given = operands("cpu", "m", sizes)
        with torch.compiler.set_stance(stance):
            assert_close(with_gradients(compiled, *given), with_gradients(looped, *given))


def test_tracers_transforms_and_meta_tensors():
    a, b, offs = operands("cpu", "m", (5, 0, 6))
    torch.library.opcheck(torch.ops.simplegemm.grouped_mm.default, (a, b, offs, None, None))
    traced = torch.fx.symbolic_trace(lambda a, b, offs: grouped_mm(a, b, offs=offs))
    assert_close(with_gradients(traced, a, b, offs), with_gradients(looped, a, b, offs))
    found, expected = (
        torch.func.grad(lambda b, f=f: f(a, b, offs=offs).sum())(b) for f in (grouped_mm, looped)
    )
    assert_close(found, expected)
    assert grouped_mm(a.to("meta"), b.to("meta"), offs=offs.to("meta")).shape == (11, 16)


A, B, OFFS = operands("cpu", "m", (5, 0, 6))


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"mat_a": [1.0]}, TypeError, "mat_a is a list"),
        ({"mat_b": B.mT}, ValueError, "K x N or G x K x N"),
        ({"mat_a": A[0]}, ValueError, r"mat_a has shape \(24,\)"),
        ({"mat_a": A.expand(3, -1, -1)}, ValueError, "nothing for it to cut"),
        ({"offs": None}, TypeError, "offs is None"),
        ({"offs": [5, 5, 11]}, TypeError, "offs is a list"),
        ({"offs": OFFS.long()}, TypeError, "offs is 1-D and torch.int64"),
        ({"offs": OFFS[:2]}, ValueError, "mat_b has 3 matrices, for 2 groups"),
        ({"offs": OFFS[:0]}, ValueError, "offs is empty"),
        ({"mat_a": A.double()}, TypeError, "mat_a is torch.float64 and mat_b"),
        ({"mat_a": A.char(), "mat_b": B.char()}, TypeError, "pass out_dtype"),
        ({"bias": 1.0}, TypeError, "bias is a float"),
        ({"bias": torch.ones(11, 16)}, ValueError, r"does not broadcast to \(3, 16\)"),
        ({"out_dtype": "fp32"}, TypeError, "out_dtype is 'fp32'"),
    ],
)
def test_bad_arguments_are_named(changes, error, words):
    with pytest.raises(error, match=words):
        grouped_mm(**{"mat_a": A, "mat_b": B, "offs": OFFS} | changes)
