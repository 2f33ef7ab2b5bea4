"""The custom ops, autograd and layers. Products take the reference path, mostly in float64."""

import copy
import pickle
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import simplegemm
from simplegemm import gemm, linear, matmul, switch_layers
from simplegemm.configs import Sm90
from simplegemm.torch_ops import product

pytestmark = [
    pytest.mark.filterwarnings("ignore:simplegemm found no GPU"),
    pytest.mark.xdist_group("pytorch"),  # one worker pays for importing the compiler
]


def leaf(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def assert_same_with_gradients(ours, stock, *inputs):
    got, expected = ours(*inputs), stock(*inputs)
    assert_close(got, expected)
    grad = torch.randn_like(expected)
    assert_close(*(torch.autograd.grad(each, inputs, grad) for each in (got, expected)))


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")


batches = st.sampled_from([None, (), (1,), (3,), (2, 1), (2, 3)])  # None: a vector
sizes = st.integers(0, 4)


@settings(max_examples=150)
@given(batches, batches, sizes, sizes, sizes, st.sampled_from([torch.float64, torch.complex128]))
def test_matmul_and_its_gradients_match_pytorch(a_batch, b_batch, m, n, k, dtype):
    a = leaf(*((k,) if a_batch is None else (*a_batch, m, k)), dtype=dtype)
    b = leaf(*((k,) if b_batch is None else (*b_batch, k, n)), dtype=dtype)
    assert_same_with_gradients(matmul, torch.matmul, a, b)


@pytest.mark.parametrize("x", [(5,), (4, 5), (2, 4, 5), (0, 5)])
@pytest.mark.parametrize("others", [[(3, 5)], [(3, 5), (3,)], [(3, 5), (1,)], [(5,)]], ids=str)
def test_linear_and_its_gradients_match_pytorch(x, others):
    assert_same_with_gradients(linear, nn.functional.linear, *(leaf(*s) for s in (x, *others)))


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_gradient_has_its_operand_s_layout_so_it_is_not_copied(is_transposed):
    weight = leaf(5, 3).mT if is_transposed else leaf(3, 5)
    (grad,) = torch.autograd.grad(linear(leaf(2, 4, 5), weight).sum(), weight)
    assert grad.stride() == weight.stride()


def test_a_frozen_layer_does_not_keep_its_input_and_its_output_can_change_in_place():
    x, weight = leaf(2, 4, 5), leaf(3, 5).detach()
    hidden = x * 1
    y = linear(hidden, weight).relu_()
    hidden.zero_()
    y.sum().backward()
    assert_close(x.grad, (y > 0).double() @ weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_autocast_gives_the_types_that_pytorch_does(dtype):
    inputs = [leaf(*shape, dtype=dtype) for shape in ((4, 5), (3, 5), (3,))]
    with torch.autocast("cpu", torch.bfloat16):
        y = linear(*inputs)
        assert y.dtype == nn.functional.linear(*inputs).dtype
        assert matmul(inputs[0], inputs[1][0]).dtype == y.dtype
    assert {grad.dtype for grad in torch.autograd.grad(y.sum(), inputs)} == {dtype}


@pytest.mark.parametrize(
    ("function", "arguments", "error", "words"),
    [
        (matmul, (leaf(4, 5), leaf(3, 5)), ValueError, "B as K x N"),
        (matmul, (leaf(), leaf(3, 5)), ValueError, "A has no dimensions"),
        (matmul, (leaf(4, 5), [1.0]), TypeError, "B is a list"),
        (linear, (leaf(4, 5), leaf(5, 3)), ValueError, "weight as N x K"),
        (linear, (leaf(4, 5), leaf(3, 5), leaf(4)), ValueError, "bias has shape"),
        (linear, (leaf(4, 5), leaf(3, 5), 1.0), TypeError, "bias is a float"),
        (linear, (leaf(4, 5).to("meta"), leaf(3, 5)), ValueError, "is on meta"),
        (partial(linear, precision="tf16"), (leaf(4, 5),) * 2, ValueError, "precision is 'tf16'"),
        (partial(switch_layers, precision=32), (nn.Linear(1, 1),), ValueError, "precision is 32"),
        (switch_layers, (linear,), TypeError, "model is a function"),
    ],
)
def test_bad_arguments_are_named(function, arguments, error, words):
    with pytest.raises(error, match=words):
        function(*arguments)


def test_both_ops_pass_opcheck_with_every_argument():
    a, b, bias, scale = (torch.randn(shape) for shape in ((2, 4, 5), (3, 5), (3,), (4, 1)))
    arguments = (a.half(), b.half(), torch.float32, bias, scale, None, "relu", None, "Sm80", 2.0)
    torch.library.opcheck(torch.ops.simplegemm.gemm.default, arguments)
    c = torch.randn(2, 4, 3)
    torch.library.opcheck(torch.ops.simplegemm.gemm_into.default, (c, *arguments, 0.5))


def test_a_compiled_call_writes_c_and_serves_new_sizes():
    def multiply_and_add(a, b, c, bias):
        config = Sm90(tile=(128, 128, 64))
        gemm(a, b, c, alpha=2, beta=0.5, bias=bias, activation="relu", config=config)
        return c + 1 + gemm(a, b, out_dtype=torch.float32)

    function = compiled(multiply_and_add)
    for stance, (m, n, k) in (("default", (4, 3, 5)), ("fail_on_recompile", (7, 9, 8))):
        a, b, c, bias = (torch.randn(shape).half() for shape in ((m, k), (n, k), (m, n), (n,)))
        twin = c.clone()
        with torch.compiler.set_stance(stance):
            result = function(a, b, c, bias)
        assert torch.equal(result, multiply_and_add(a, b, twin, bias))
        assert torch.equal(c, twin)


def test_gemm_records_no_gradient_compiled_or_not():
    for function in (gemm, compiled(gemm)):
        assert not function(leaf(4, 5), leaf(3, 5)).requires_grad


def test_compiled_gradients_match_pytorch():
    def with_(linear, matmul):
        return lambda x, w, bias, v: matmul(linear(x, w, bias), v) + linear(w, w).sum()

    ours, stock = compiled(with_(linear, matmul)), with_(nn.functional.linear, torch.matmul)
    assert_same_with_gradients(ours, stock, leaf(2, 4, 5), leaf(3, 5), leaf(3), leaf(3))


def test_tracers_record_the_op():
    x = torch.randn(4, 5)
    layer = switch_layers(nn.Linear(5, 3))
    for traced in (make_fx(layer)(x), torch.export.export(layer, (x,)).module()):
        assert torch.ops.simplegemm.gemm.default in {node.target for node in traced.graph.nodes}
        assert torch.equal(traced(2 * x), layer(2 * x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_torch_jit_records_the_op_and_not_its_result():
    a, b = torch.randn(4, 5), torch.randn(3, 5)
    traced = torch.jit.trace(lambda a, b: gemm(a, b), (a, b))
    assert "simplegemm::gemm" in str(traced.graph)
    assert torch.equal(traced(2 * a, b), gemm(2 * a, b))


def test_every_kind_of_derivative_is_right():
    kinds = {"check_forward_ad": True, "check_batched_grad": True}
    inputs = leaf(2, 2, 3), leaf(2, 3), leaf(2)
    assert torch.autograd.gradcheck(linear, inputs, check_batched_forward_grad=True, **kinds)
    assert torch.autograd.gradgradcheck(linear, inputs, check_fwd_over_rev=True)
    x = torch.randn(3, 3, dtype=torch.float64)
    for outer in (torch.func.jacfwd, torch.func.jacrev):
        for inner in (torch.func.jacfwd, torch.func.jacrev):
            assert_close(*(outer(inner(lambda x, f=f: f(x, x)))(x) for f in (matmul, torch.matmul)))


@pytest.mark.parametrize("axes", [(0, None, None), (None, 1, None), (None, None, 1), (2, 0, 0)])
def test_vmap_takes_any_operand_along_any_axis(axes):
    shapes = [[2, 4, 5], [3, 5], [3]]
    for shape, axis in zip(shapes, axes, strict=True):
        if axis is not None:
            shape.insert(axis, 6)
    ours, stock = (torch.vmap(each, axes) for each in (linear, nn.functional.linear))
    assert_same_with_gradients(ours, stock, *(leaf(*shape) for shape in shapes))


def test_transforms_and_vmap_of_the_op_work_when_compiled():
    def gradients(linear):
        return torch.vmap(torch.func.grad(lambda w, x: linear(x, w).square().sum()), (None, 0))

    inputs = torch.randn(3, 5), torch.randn(6, 4, 5)
    assert_close(compiled(gradients(linear))(*inputs), gradients(nn.functional.linear)(*inputs))
    with_relu = torch.vmap(partial(torch.ops.simplegemm.gemm, activation="relu"), (None, 0))
    assert_close(with_relu(*inputs), (inputs[0] @ inputs[1].mT).relu())


@pytest.fixture
def products(monkeypatch):
    """The arguments of each product that `linear` and `matmul` run."""
    calls = []

    def recorded(a, b, **options):
        calls.append((a, b, options))
        return gemm(a, b, **options)

    monkeypatch.setattr(product, "gemm", recorded)
    return calls


@pytest.mark.parametrize("view", [lambda x: x.transpose(0, 1), lambda x: x[:, 1:]])
def test_thin_matrices_that_share_a_weight_run_as_one(products, view):
    x, weight = leaf(4, 9, 5), leaf(3, 5)
    ours, stock = (lambda x, w, f=f: view(f(view(x), w)) for f in (linear, nn.functional.linear))
    assert_same_with_gradients(ours, stock, x, weight)
    assert_same_with_gradients(matmul, torch.matmul, weight, view(x).mT)
    for a, b, _ in products:
        a.view(-1, a.shape[-1])  # raises unless the rows are evenly spaced
        assert b.ndim == 2


@pytest.mark.parametrize("x", [leaf(4, 9, 8)[..., :5], leaf(2, 1025, 5)[:, 1:]])
def test_an_input_that_runs_well_in_place_is_not_copied(products, x):
    linear(x, leaf(3, 5))
    assert products[0][0] is x


@pytest.mark.parametrize("batches", [((6,), (1,)), ((1,), (6,)), ((2, 1), (1, 3)), ((2, 3), (3,))])
def test_a_broadcast_operand_s_gradient_is_made_once(products, batches):
    a, b = leaf(*batches[0], 200, 5), leaf(*batches[1], 5, 300)
    matmul(a, b).sum().backward()
    assert [gemm(x.detach(), y.detach()).numel() for x, y, _ in products[1:]] == [
        a.numel(),
        b.numel(),
    ]


def test_precision_reaches_both_passes_of_the_types_that_offer_it(products):
    layer = switch_layers(nn.Linear(5, 3), precision="tf32")
    layer(leaf(4, 5, dtype=torch.float32)).sum().backward()
    layer.bfloat16()(leaf(4, 5, dtype=torch.bfloat16))
    assert [options["precision"] for *_, options in products] == ["tf32"] * 3 + [None]


def test_a_switched_model_shows_it_when_printed():
    model = switch_layers(nn.Sequential(nn.Linear(5, 3)))
    assert "(0): simplegemm.Linear(in_features=5, out_features=3, bias=True)\n" in str(model)
    assert "bias=True, precision='tf32')" in str(switch_layers(model, precision="tf32"))


def test_a_model_pickled_by_release_0_1_runs():
    pytest.importorskip("transformers")
    saved = torch.load(Path(__file__).parents[1] / "data/switched-0.1.0.pt", weights_only=False)
    assert_close(saved["model"](saved["input"]), saved["output"])
    assert all(is_ours(layer(leaf(2, 4))) for layer in saved["model"])


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_switching_keeps_parameters_hooks_and_subclasses():
    model = nn.Sequential(nn.Linear(5, 4), nn.Sequential(nn.Linear(4, 4, False)), Doubled(4, 3))
    model.double()[0].register_forward_hook(lambda layer, x, y: y + 1)
    x = leaf(2, 5)
    before, state = model(x), model.state_dict(keep_vars=True)
    assert switch_layers(model) is model
    assert model.state_dict(keep_vars=True) == state  # the very same tensors
    assert_close(model(x), before)
    assert [is_ours(layer(leaf(layer.in_features, 1).mT)) for layer in linears(model)] == [1, 1, 0]


def linears(model):
    return [layer for layer in model.modules() if isinstance(layer, nn.Linear)]


def is_ours(result):
    """Whether one of the last two steps that made it is our product."""
    steps = [result.grad_fn, result.grad_fn.next_functions[0][0]]
    return any("_Product" in step.name() for step in steps)


def test_a_switched_gpt2_matches_stock_and_can_be_pickled():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=13, n_embd=8, n_layer=1, n_head=2)
    stock = transformers.GPT2LMHeadModel(config).double().eval()
    ours = pickle.loads(pickle.dumps(simplegemm.switch_layers(copy.deepcopy(stock))))
    assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert is_ours(ours.transformer.h[0].mlp.c_fc(leaf(2, 8)))
    tokens = torch.randint(13, (2, 6))
    for model in (stock, ours):
        model(tokens).logits.square().sum().backward()
    assert_close(*([each.grad for each in model.parameters()] for model in (ours, stock)))


def test_a_config_s_first_use_causes_no_recompile():
    config, a = Sm90(), torch.randn(4, 8)
    run = compiled(lambda a: gemm(a, a, config=config))
    run(a)
    repr(config)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(run(a), a @ a.T)
