"""Gates, epilogues and groups on the reference path: tracing, checks and torch.compile."""

from functools import partial

import numpy as np
import pytest
import torch
from fused_cases import ACTIVATIONS, check, check_groups, normal, random_expression
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from simplegemm import gemm
from simplegemm.frontend import tracing
from simplegemm.frontend.elementwise import FUNCTIONS

pytestmark = pytest.mark.filterwarnings("ignore:simplegemm found no GPU")
GAIN = 2.0


def here(tensor):
    return tensor


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def ends(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_gate_multiplies_its_activation_by_the_other_product(activation):
    gate, up = normal(2, 14, 16, scale=0.25).chunk(2, dim=1)
    biases = {"bias": normal(7), "gate_bias": normal(7)}
    check(here, normal(2, 5, 16), up, gate=gate, activation=activation, alpha=0.5, **biases)


def test_one_scale_serves_both_weights_but_scales_of_rows_do_not():
    a, b, gate = (normal(6, 16, dtype=torch.float8_e4m3fn) for _ in range(3))
    rows = torch.rand(6, 1)
    check(here, a, b, gate=gate, scale_b=torch.tensor(0.25))
    check(here, a, b, gate=gate, scale_a=rows, scale_b=rows.flip(0), scale_gate=rows * 2)
    with pytest.raises(ValueError, match="needs scale_gate"):
        gemm(a, b, gate=gate, scale_b=rows)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(0, 2**30))
def test_random_expressions_match_float64(seed):
    arguments = (normal(5, 7), normal(7, dtype=torch.float32), normal(5, 1), 0.75)
    function = random_expression(seed, len(arguments))
    a, b = normal(5, 16), normal(7, 16, scale=0.25)
    check(here, a, b, epilogue=function, epilogue_args=arguments, out_dtype=torch.float32)


ONE_ARGUMENT = [
    getattr(F, name, None) or getattr(torch, name)
    for name in (
        *("neg", "abs", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt"),
        *("reciprocal", "floor", "ceil", "round", "trunc", "sign", "square", "isnan", "isinf"),
        *("isfinite", "relu6", "celu", "hardtanh", "hardsigmoid", "softsign", "tanhshrink"),
        *("softshrink", "hardshrink", "ones_like", "logical_not", "softplus", "mish", "selu"),
    )
] + [
    *(torch.nn.GELU("tanh"), torch.nn.ELU(0.5), torch.nn.Threshold(0.5, -2), torch.nn.LogSigmoid()),
    *(torch.special.expit, torch.nn.Softplus(2, 3), torch.nn.LeakyReLU(0.2, inplace=True)),
    *(lambda x, p=p: x**p for p in (-2, -0.5, 0, 1, 3, 2.5, 20)),
    lambda x: torch.add(x, x.cos(), alpha=3).sub(1, alpha=2).clamp(max=2),
    lambda x: x.masked_fill((x < 0) | (x >= 2), 7).lerp(x.cos(), 0.25),
    lambda x: x.where(x > 0, x * x) + torch.where(x <= 1, 2.0, 3.0),
    lambda x: torch.max(x, x.sin()).addcmul(x, x, value=0.5),
    lambda x: torch.where(condition=~x.isnan() ^ (x > 1) & True, input=x, other=x.cos()),
    lambda x: F.elu(x, 0.5, False) + torch.logical_and(x, x.floor()),
    lambda x: np.float32(3) / x.half().float(),
]


@pytest.mark.parametrize("function", ONE_ARGUMENT)
def test_each_function_means_what_it_does_in_torch(function):
    x = torch.cat([torch.linspace(-7, 7, 57), torch.tensor([30, -30, torch.inf, torch.nan])])
    x = x[:, None]
    fused = gemm(x, torch.ones(1, 1), epilogue=function)
    torch.testing.assert_close(fused, function(x.clone()).float(), equal_nan=True)


MODULES = (
    "ReLU SiLU ELU CELU SELU LeakyReLU ReLU6 Hardtanh Mish Softplus Hardshrink Softshrink GELU"
)


@pytest.mark.parametrize("dynamic", [False, True])
def test_torchs_activations_mean_the_same_when_compiled(dynamic):
    """torch.compile passes `inplace` by position, and may make their constants symbolic."""
    modules = [getattr(torch.nn, name)() for name in MODULES.split()] + [torch.nn.Threshold(1, 2.0)]
    x, one = torch.linspace(-7, 7, 57)[:, None], torch.ones(1, 1)

    def each_of_them(x):
        return [gemm(x, one, epilogue=module) for module in modules]

    found = torch.compile(each_of_them, backend="eager", fullgraph=True, dynamic=dynamic)(x)
    torch.testing.assert_close(found, [module(x) for module in modules])


def test_with_fp64_operands_a_cast_to_their_type_loses_nothing():
    x, one = normal(9, 1, dtype=torch.float64), torch.ones(1, 1, dtype=torch.float64)
    for function in (
        lambda x, r: x + r.to(x.dtype),
        lambda x, r: (x + r.type_as(x)).to(r.dtype),
        lambda x, r: (x + r).half().double(),
    ):
        found = gemm(x, one, epilogue=function, epilogue_args=(x / 3,))
        torch.testing.assert_close(found, function(x, x / 3), rtol=0, atol=0)


def test_a_partial_function_may_take_the_gate():
    def function(x, *, gate, limit):
        return x * gate.clamp(max=limit)

    a = torch.full((1, 1), 2.0)
    assert gemm(a, a, gate=a, epilogue=partial(function, limit=3)) == 12


def test_every_name_is_torchs_own():
    operators = {"and", "or", "xor", "invert", "pos", "truediv"}
    homes = (torch, torch.Tensor, F, torch.special, torch._C._nn)
    assert {x for x in FUNCTIONS if not any(hasattr(home, x) for home in homes)} == operators


def test_a_tuple_gives_several_results_and_a_cast_gives_its_type():
    a, b, gate = normal(5, 16), normal(7, 16), normal(7, 16)
    results = check(here, a, b, gate=gate, epilogue=lambda x, *, gate: (F.silu(gate) * x, x, gate))
    assert [each.dtype for each in results] == [torch.bfloat16] * 3
    x, small = gemm(a, b, epilogue=lambda x: (x.float(), (x * 200).to(torch.float8_e4m3fn)))
    assert torch.equal(small.float(), (x * 200).clamp(-448, 448).to(small.dtype).float())
    assert small.dtype == torch.float8_e4m3fn and small.float().abs().max() == 448


def test_functions_of_one_body_share_a_program_whatever_their_arguments():
    programs = {
        tracing.program_of(function, [torch.float16, None], None, False)
        for function in (lambda x, r, g: r + g * x, lambda y, s, h: torch.add(s, h.mul(y)))
    }
    assert programs == {"x; input 0; number 0; mul 2 0; add 1 3; return 4"}


def test_a_changed_closure_global_or_attribute_is_never_stale(monkeypatch):
    def importing(x):
        from numpy import factor

        return x * factor

    a, activation = torch.ones(1, 1), torch.nn.LeakyReLU()
    for value in (2.0, 3.0):
        monkeypatch.setitem(globals(), "GAIN", value)
        activation.negative_slope = value
        assert gemm(a, a, epilogue=lambda x: x * value) == value  # noqa: B023
        assert gemm(a, a, epilogue=lambda x: x * GAIN) == value
        monkeypatch.setattr(np, "factor", value, raising=False)
        assert gemm(a, a, epilogue=importing) == value
        assert gemm(a, a, epilogue=lambda x, by=value: x * by) == value
        assert gemm(-a, a, epilogue=activation) == -value


def test_a_function_of_torch_alone_is_traced_once(monkeypatch):
    traced, trace = [], tracing._trace
    monkeypatch.setattr(tracing, "_trace", lambda *each: traced.append(each) or trace(*each))
    a = torch.ones(1, 1)
    for value in (2.0, 3.0):
        assert gemm(a, a, epilogue=lambda x, g: F.relu(x * g), epilogue_args=(value,)) == value
    assert len(traced) == 1


def endless(x):
    while True:
        x = x * x


A, B, OUTSIDE = normal(4, 8), normal(6, 8), torch.ones(6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epilogue": lambda x: x.sum()}, "`sum`"),
        ({"epilogue": lambda x: F.softmax(x, -1)}, "`softmax`"),
        ({"epilogue": lambda x: F.dropout(x)}, "`dropout`"),
        ({"epilogue": lambda x: x @ x}, "`matmul`"),
        ({"epilogue": lambda x: x.max()}, "reduction"),
        ({"epilogue": lambda x: torch.cat([x, x])}, "`cat`"),
        ({"epilogue": lambda x: x.mul_(2)}, "`mul_`"),
        ({"epilogue": lambda x: x if x > 0 else -x}, "torch.where"),
        ({"epilogue": lambda x: x * OUTSIDE}, "pass it in epilogue_args"),
        ({"epilogue": lambda x: OUTSIDE * x}, "pass it in epilogue_args"),
        ({"epilogue": lambda x: x.to(torch.int64)}, "casts to torch.int64"),
        ({"epilogue": lambda x, f: x * (f & 2), "epilogue_args": (OUTSIDE.int(),)}, "only bools"),
        ({"epilogue": lambda x: ~x}, "`~` on a number"),
        ({"epilogue": lambda x: x.div(2, rounding_mode="floor")}, "`div` with rounding_mode="),
        ({"epilogue": lambda x: torch.neg(x, out=x)}, "`neg` with out="),
        ({"epilogue": lambda x: x.round(1)}, "`round` with more arguments"),
        ({"epilogue": lambda x: x.max(dim=1)}, "reduction"),
        ({"B": normal(2, 6, 8), "scale_b": torch.ones(2, 1)}, r"is \(2, 1, 1\)"),
        ({"epilogue": lambda x: None}, "NoneType"),
        ({"epilogue": lambda x: (x,) * 5}, "returns 5 values"),
        ({"epilogue": endless}, "more than 256"),
        ({"epilogue": "relu"}, "pass a function"),
        ({"epilogue": lambda x: x.half(), "out_dtype": torch.float32}, "casts it to"),
        ({"epilogue": torch.add, "epilogue_args": OUTSIDE}, "pass a tuple"),
        ({"epilogue": torch.add, "epilogue_args": (torch.ones(4),)}, r"broadcast to \(4, 6\)"),
        ({"epilogue": torch.add, "epilogue_args": (OUTSIDE.long(),)}, "is torch.int64"),
        ({"epilogue": torch.add, "epilogue_args": (1j,)}, "is a complex"),
        ({"epilogue": torch.add, "epilogue_args": (OUTSIDE,) * 9}, "the limits are 8"),
        ({"epilogue_args": (1.0,)}, "epilogue is None"),
        ({"gate": B[:5]}, "it must be like B"),
        ({"gate": B, "activation": "swish"}, "activation is 'swish'"),
        ({"gate": B, "C": normal(4, 6), "beta": 1}, "takes no beta"),
        ({"gate": B, "gate_bias": OUTSIDE[:5]}, "gate_bias has shape"),
        ({"gate_bias": OUTSIDE}, "gate is None"),
        ({"groups": ends(8).long()}, "must be torch.int32"),
        ({"groups": ends()}, "one end for each"),
        ({"groups": ends(1, 4), "B": normal(3, 6, 8)}, "groups has 2 ends"),
        ({"groups": ends(1, 8), "C": normal(4, 6)}, "must be G x M x N"),
        ({"groups": ends(1, 8), "gate": B}, "both be G x N x K"),
    ],
)
def test_a_refusal_names_its_cause(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gemm(**{"A": A, "B": B} | options)


def test_c_may_not_share_memory_with_an_argument():
    c = normal(4, 6)
    with pytest.raises(ValueError, match="C shares memory with array 1 of epilogue_args"):
        gemm(A, B, c, epilogue=torch.add, epilogue_args=(c,))


def test_numpy_arrays_give_numpy_results():
    a, mask = np.eye(3, dtype=np.float32), np.array([True, False, True])
    kept, twice = gemm(a, a, epilogue=lambda x, m: (x * m, x + x), epilogue_args=(mask,))
    assert kept.tolist() == (a * mask).tolist() and twice.tolist() == (2 * a).tolist()


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.integers(-3, 14), min_size=1, max_size=5), st.booleans())
def test_groups_of_any_ends_match_float64(ends, rises):
    ends, count = sorted(ends) if rises else ends, len(ends)
    fused = {"epilogue": lambda x, w: x * w, "epilogue_args": (normal(12, 1),)}
    weights = {"gate": normal(count, 5, 8), "bias": normal(count, 5), "gate_bias": normal(5)}
    check_groups(here, normal(12, 8), normal(count, 5, 8), ends, **weights, **fused)
    check_groups(here, normal(4, 12), normal(5, 12), ends, beta=0.5)


def test_torch_compile_keeps_one_graph_and_sees_new_values():
    def block(a, up, gate, residual, gain, scale, groups):
        hidden, before = gemm(
            a,
            up,
            gate=gate,
            groups=groups,
            epilogue=lambda x, r, g, *, gate: (r + g * F.silu(gate) * x * scale, gate.float()),
            epilogue_args=(residual, gain),
        )
        c = torch.ones(2, 6, 8)
        gemm(hidden.mT, a.mT, c, beta=1, groups=groups)
        return hidden, before, c, gemm(a, up[0], gate=gate[0], activation="gelu")

    compiled = torch.compile(block, backend="aot_eager", fullgraph=True)
    for rows, gain, scale in ((4, 2.0, 1.0), (5, 3.0, 2.0), (7, 4.0, 3.0)):
        weights = normal(2, 6, 8), normal(2, 6, 8)
        given = (normal(rows, 8), *weights, normal(rows, 6), gain, scale, ends(1, rows))
        torch.testing.assert_close(compiled(*given), block(*given), rtol=0, atol=0)
