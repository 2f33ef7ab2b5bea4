"""`grouped_mm`, and `enable`'s route for PyTorch's own, against a loop over the groups.

tests/host and tests/gpu each derive a class from this one, and supply the fixture `device`.
"""

from itertools import accumulate, pairwise

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from same_as_stock import outcome, whole_numbers
from torch.testing import assert_close

import simplegemm
from simplegemm import grouped_mm
from simplegemm.torch_ops.routing.ledger import LEDGER

FORMS = {"m": (2, 3), "n": (3, 2), "k": (2, 2), "batch": (3, 3)}  # by what the groups cut
each_form = pytest.mark.parametrize("form", FORMS)


def operands(device, form, sizes, transposed=(False, True), m=8, n=16, k=24):
    """Small whole numbers, so that a product in fp32 is exact."""
    lengths = {"m": m, "n": n, "k": k, form: sum(sizes)}
    matrices = []
    for axes, rank, is_transposed in zip(("mk", "kn"), FORMS[form], transposed, strict=True):
        shape = [lengths[axis] for axis in (axes[::-1] if is_transposed else axes)]
        matrix = whole_numbers(device, *[len(sizes)] * (rank - 2), *shape, dtype=torch.bfloat16)
        matrices.append((matrix.mT if is_transposed else matrix).requires_grad_())
    ends = torch.tensor([*accumulate(sizes)], dtype=torch.int32, device=device)
    return *matrices, None if form == "batch" else ends


def looped(a, b, offs, bias=None):
    a, b = a.double(), b.double()
    if offs is None:
        return a @ b + (0 if bias is None else bias)
    spans = list(enumerate(slice(*each) for each in pairwise([0, *offs.tolist()])))
    if b.ndim == 3:
        rows = b.new_zeros(len(b), 1) + (0 if bias is None else bias)
        return torch.cat([a[span] @ b[at] + rows[at] for at, span in spans])
    if a.ndim == 3:
        result = torch.cat([a[at] @ b[:, span] for at, span in spans], 1)
    else:
        result = torch.stack([a[:, span] @ b[span] for _, span in spans])
    return result + (0 if bias is None else bias)


def with_gradients(function, a, b, offs, **options):
    result = function(a, b, offs=offs, **options).to(a.dtype)
    grad = (torch.arange(result.numel()) % 5 - 2).view(result.shape).to(result)
    return result, *torch.autograd.grad(result, (a, b, *options.values()), grad)


def grouped_calls(reason):
    tallies = LEDGER.tallies.values()
    return sum(x.calls for x in tallies if (x.operator, x.reason) == ("_grouped_mm", reason))


class GroupedProducts:
    @each_form
    @settings(max_examples=12, suppress_health_check=list(HealthCheck))
    @given(
        sizes=st.lists(st.integers(0, 19), min_size=1, max_size=4),
        transposed=st.tuples(st.booleans(), st.booleans()),
        n=st.sampled_from([0, 5, 16]),
    )
    def test_any_groups_and_layouts_forward_and_backward(self, device, form, sizes, transposed, n):
        given = operands(device, form, sizes, transposed, n=n)
        found, expected = with_gradients(grouped_mm, *given), with_gradients(looped, *given)
        assert_close(found, expected, rtol=0, atol=0)

    @pytest.mark.parametrize(
        ("form", "shape"), [("m", (16,)), ("m", (3, 16)), ("n", (8, 1)), ("k", (3, 1, 16))]
    )
    def test_a_bias_and_its_gradient(self, device, form, shape):
        given = operands(device, form, (5, 0, 3))
        bias = whole_numbers(device, *shape, dtype=torch.bfloat16).requires_grad_()
        found, expected = (with_gradients(each, *given, bias=bias) for each in (grouped_mm, looped))
        assert_close(found, expected, rtol=0, atol=0)

    @each_form
    def test_types_strides_and_values_are_pytorchs(self, device, form):
        a, b, offs = operands(device, form, (8, 0, 16), n=12)
        expected = torch._grouped_mm(a, b, offs)
        assert_close(grouped_mm(a, b, offs=offs), expected, rtol=0, atol=0, check_stride=True)
        wide = grouped_mm(a, b, offs=offs, out_dtype=torch.float32)
        assert_close(wide, expected.float(), rtol=0, atol=0)
        assert torch.autograd.grad(wide.sum(), b)[0].stride() == b.stride()

    def test_rows_past_the_last_end_reach_no_weight_gradient(self, device):
        a, b, offs = operands(device, "m", (5, 0, 3))
        longer = torch.cat([a, torch.full_like(a, torch.nan)])
        grad = torch.cat([torch.ones(8, 16), torch.full((8, 16), torch.nan)]).to(a)
        (found,) = torch.autograd.grad(grouped_mm(longer, b, offs=offs), b, grad)
        assert torch.equal(found, torch.autograd.grad(looped(a, b, offs).sum(), b)[0])
        assert not found[1].any()

    @each_form
    def test_enable_takes_pytorchs_own_calls(self, device, form):
        given = operands(device, form, (8, 0, 16))
        expected = with_gradients(torch._grouped_mm, *given)
        for _ in ("first call", "repeated call"):
            with simplegemm.enable():
                found = with_gradients(torch._grouped_mm, *given)
            assert_close(found, expected, rtol=0, atol=0, check_stride=True)
            assert grouped_calls(None) == 3

    def test_a_call_that_pytorch_refuses_ends_as_it_did(self, device):
        a, b, offs = operands(device, "m", (8, 0, 16))
        for arguments in (
            (a, b),
            (a, b, offs.long()),
            (a, b, offs[:2]),
            (a, b, offs, a[0, :16]),
            (a, b, offs, None, torch.float32),
            (a.double(), b.double(), offs),
            (a[:, :23].contiguous(), b[:, :23], offs),
        ):
            expected = outcome(lambda given=arguments: torch._grouped_mm(*given))
            with simplegemm.enable():
                assert outcome(lambda given=arguments: torch._grouped_mm(*given)) == expected
            assert not grouped_calls(None)
