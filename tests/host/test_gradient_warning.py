"""`gemm` records no gradients, and says so where one is wanted."""

import pytest
import torch

import simplegemm
from simplegemm import gemm

pytestmark = pytest.mark.filterwarnings("error:.*requires a gradient", "ignore:.*reference path")
SHAPES = {"A": (4, 8), "B": (6, 8), "C": (4, 6), "bias": (6,), "scale_a": (4, 1), "scale_b": (6, 1)}


@pytest.mark.parametrize("wanted", SHAPES)
def test_the_warning_names_linear_and_points_at_the_call(wanted):
    given = {name: torch.ones(size, requires_grad=name == wanted) for name, size in SHAPES.items()}
    with torch.no_grad():
        gemm(**given)
    with pytest.warns(UserWarning, match="requires a gradient.*simplegemm.linear") as caught:
        gemm(**given)
    assert caught[0].filename == __file__


def test_a_compiled_call_warns_without_a_graph_break():
    compiled = torch.compile(lambda a: gemm(a, a) + 1, fullgraph=True, backend="eager")
    with pytest.warns(UserWarning, match="requires a gradient"):
        assert (compiled(torch.ones(4, 8, requires_grad=True)) == 9).all()


def test_the_functions_that_record_gradients_do_not_warn():
    x, w = (torch.ones(8, 8, requires_grad=True) for _ in range(2))
    y = simplegemm.matmul(simplegemm.linear(x, w), w)
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    slope.sum().backward()
    assert (w.grad == 128).all()
