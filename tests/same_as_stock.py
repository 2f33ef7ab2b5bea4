"""PyTorch behaves as it did, whichever way its products reach our kernels.

tests/host and tests/gpu each derive a class from this one, and supply the fixture `device`.
"""

import os
import warnings
from functools import partial

import pytest
import stock_programs
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.nn import functional
from torch.testing import assert_close

import simplegemm
from simplegemm.benchmark.check import check, poison
from simplegemm.torch_ops.routing.ledger import LEDGER
from simplegemm.torch_ops.routing.operators import OPERATORS

HALF, SINGLE = torch.bfloat16, torch.float32


def ours():
    """How many products our kernels have run since `enable`, if PyTorch's have run none."""
    counts = LEDGER.calls_by_reason()
    assert set(counts) <= {None}, str(LEDGER)
    return counts[None]


def whole_numbers(device, *shape, dtype=SINGLE):
    """Every order of summation gives the same product of these."""
    return torch.randint(-2, 3, shape, device=device).to(dtype)


def operator_calls(device):
    """A call of each routed operator, as its name, arguments and keywords."""
    new = partial(whole_numbers, device, dtype=HALF)
    for product, with_addend, batch in (("mm", "addmm", ()), ("bmm", "baddbmm", (2,))):
        a, b, shape = new(*batch, 24, 32), new(*batch, 16, 32).mT, (*batch, 24, 16)
        for name, before, terms in ((product, (), {}), (with_addend, (new(*shape),), {"beta": 2})):
            wide = (*[each.float() for each in before], a, b, SINGLE)
            yield name, (*before, a, b), terms
            yield f"{name}.out", (*before, a, b), terms | {"out": new(*shape)}
            yield f"{name}.dtype", wide, terms
            yield f"{name}.dtype_out", wide, terms | {"out": new(*shape, dtype=SINGLE)}
        yield f"{with_addend}_", (new(*shape), a, b), {"alpha": -2}
    a, b, out = a[0], b[0], new(24, 16)
    yield "_addmm_activation", (new(16), a, b), {}
    yield "_addmm_activation.out", (new(16), a, b), {"out": out}
    yield "_int_mm", (a.char(), b.char()), {}
    yield "_int_mm.out", (a.char(), b.char()), {"out": out.int()}
    a, b = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn)
    both, rows, columns = (2 ** new(*shape).float() for shape in ((), (24, 1), (1, 16)))
    yield "_scaled_mm", (a, b, both, both, new(16), None, HALF), {}
    yield "_scaled_mm.out", (a, b, rows, columns, None, None, HALF), {"out": out}


def operator(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def outcome(call):
    """Its result or its error, and its warnings' kinds."""
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            result = call()
        except (RuntimeError, ValueError, IndexError) as error:
            return type(error), str(error).partition("\n")[0]
    kinds = {each.category for each in caught}
    return result.dtype, result.stride(), result.tolist(), kinds


def odd_calls(new):
    """Most are errors."""

    def fp8(*shape):
        return new(*shape, dtype=torch.float8_e4m3fn)

    def scaled(a, b, scale, **others):
        return torch._scaled_mm(a, b, scale, new(), **{"out_dtype": HALF, **others})

    return {
        "inner sizes": lambda: torch.mm(new(4, 5), new(4, 5)),
        "batch sizes": lambda: torch.bmm(new(1, 4, 5), new(2, 5, 3)),
        "rank": lambda: torch.mm(new(2, 4, 5), new(2, 5, 3)),
        "mixed types": lambda: torch.mm(new(4, 5), new(5, 3).double()),
        "integers": lambda: torch.mm(new(4, 5).char(), new(5, 3).char()),
        "mixed devices": lambda: torch.mm(new(4, 5), new(5, 3).cpu()),
        "out's type": lambda: torch.mm(new(4, 5).half(), new(5, 3).half(), out=new(4, 3)),
        "an empty out": lambda: torch.mm(new(4, 5), new(5, 3), out=new(0)),
        "out's shape": lambda: torch.mm(new(4, 5), new(5, 3), out=new(2, 2)),
        "a transposed out": lambda: torch.mm(new(4, 5), new(5, 3), out=new(3, 4).T),
        "a narrowing out_dtype": lambda: torch.mm(new(4, 5), new(5, 3), out_dtype=HALF),
        "the addend's shape": lambda: torch.addmm(new(4), new(4, 5), new(5, 3)),
        "an ignored addend's shape": lambda: torch.addmm(new(4), new(4, 5), new(5, 3), beta=0),
        "the addend's type": lambda: torch.addmm(new(3).half(), new(4, 5), new(5, 3)),
        "a complex alpha": lambda: torch.addmm(new(3), new(4, 5), new(5, 3), alpha=1j),
        "in place on a vector": lambda: new(3).addmm_(new(4, 5), new(5, 3)),
        "no rows": lambda: torch.mm(new(0, 5), new(5, 3)),
        "no sum": lambda: torch.addmm(new(3), new(4, 0), new(0, 3), beta=2),
        "one tensor twice": lambda: (a := new(4, 4)) @ a,
        "one column": lambda: torch.mm(new(5, 4).T, new(5, 1)),
        "a zero tensor": lambda: torch.mm(
            a := new(4, 5), torch._efficientzerotensor((5, 3), device=a.device)
        ).clone(),
        "a negated view": lambda: torch.mm(torch._neg_view(new(4, 5)), new(5, 3)),
        "a vector": lambda: new(4, 5) @ new(5),
        "a vector's size": lambda: torch.mv(new(4, 5), new(4)),
        "a dot product's sizes": lambda: torch.dot(new(4), new(5)),
        "a dot product's rank": lambda: torch.dot(new(1, 4), new(4)),
        "a dot product's types": lambda: torch.dot(new(4), new(4).double()),
        "an empty dot product": lambda: torch.dot(new(0), new(0)),
        "a vector's empty out": lambda: torch.mv(new(4, 5), new(5), out=new(0)),
        "an added vector's size": lambda: torch.addmv(new(3), new(4, 5), new(5)),
        "an added column": lambda: torch.addmv(new(4, 1), new(4, 5), new(5)),
        "in place on one number": lambda: new(1).addmv_(new(4, 5), new(5)),
        "a layer's size": lambda: functional.linear(new(2, 4, 5), new(3, 4), new(3)),
        "few int8 rows": lambda: torch._int_mm(new(16, 32).char(), new(16, 32).char().T),
        "odd fp8 sizes": lambda: scaled(fp8(16, 24), fp8(16, 24).T, new()),
        "an fp8 layout": lambda: scaled(fp8(16, 32), fp8(32, 16), new()),
        "mixed scales": lambda: scaled(fp8(16, 32), fp8(16, 32).T, new(16, 1)),
        "a scale's type": lambda: scaled(fp8(16, 32), fp8(16, 32).T, new().half()),
        "an fp32 bias": lambda: scaled(fp8(16, 32), fp8(16, 32).T, new(), bias=new(16)),
    }


def op_info(name):
    from torch.testing._internal.common_methods_invocations import op_db

    return next(each for each in op_db if each.name == name)


def with_gradients(function, sample):
    inputs = [each for each in (sample.input, *sample.args) if isinstance(each, torch.Tensor)]
    result = function(sample.input, *sample.args, **sample.kwargs)
    grad = torch.linspace(-1, 1, result.numel()).view(result.shape).to(result)
    return result, torch.autograd.grad(result, inputs, grad)


class SameAsStock:
    @pytest.mark.filterwarnings("ignore::DeprecationWarning")
    @pytest.mark.parametrize("route", ["switch_layers", "enable", "batch_invariant"])
    @pytest.mark.parametrize("program", stock_programs.PROGRAMS, ids=lambda each: each.__name__)
    def test_a_stock_program(self, device, program, route):
        if (device, route) == ("cpu", "switch_layers") and "autocast" in program.__name__:
            pytest.skip("`linear` reaches autocast's copy only on a GPU")
        expected = stock_programs.run(program, device)
        if route == "switch_layers":
            found = stock_programs.run(program, device, simplegemm.switch_layers)
        else:
            with simplegemm.enable(batch_invariant=route == "batch_invariant"):
                found = stock_programs.run(program, device)
            assert ours()
        assert_close(found, expected)

    def test_every_operator_is_routed_and_gives_the_stock_result(self, device):
        assert {name for name, *_ in operator_calls(device)} == set(OPERATORS)
        for seed in range(2):  # The second time, each route is remembered.
            torch.manual_seed(seed)
            for name, arguments, keywords in operator_calls(device):
                if not torch._C._dispatch_has_kernel_for_dispatch_key(
                    f"aten::{name}", device.upper()
                ):
                    continue
                expected = operator(name)(arguments[0].clone(), *arguments[1:], **keywords).clone()
                destination = arguments[0] if name.endswith("_") else keywords.get("out")
                if "out" in keywords:
                    poison(destination)
                with simplegemm.enable():
                    found = operator(name)(*arguments, **keywords)
                assert ours() == 1, name
                assert destination is None or found is destination, name
                named = f"{name}: {{}}".format
                assert_close(found, expected, rtol=0, atol=0, check_stride=True, msg=named)

    @pytest.mark.parametrize("name", list(odd_calls(None)))
    def test_an_odd_call_ends_as_it_did(self, device, name):
        call = odd_calls(partial(whole_numbers, device))[name]
        expected = outcome(call)
        with simplegemm.enable():
            assert [outcome(call), outcome(call)] == [expected, expected]

    @settings(max_examples=60, suppress_health_check=list(HealthCheck))
    @given(data=st.data())
    def test_any_addend_and_coefficients_against_float64(self, device, data):
        batch, shape = data.draw(st.sampled_from([(), (3,)])), (5, 7)
        addend_shape = data.draw(st.sampled_from([(), (1,), (7,), (1, 7), (5, 1), batch + shape]))
        a, b = torch.randn(*batch, 5, 9, device=device), torch.randn(*batch, 7, 9, device=device)
        addend = torch.randn(addend_shape, device=device)
        if data.draw(st.booleans()):
            addend = addend.expand(*batch, *shape)
        alpha, beta = (data.draw(st.sampled_from([0, 1, 1.0, -0.5, True])) for _ in "ab")
        old_c = addend.expand(*batch, *shape).clone()
        place = data.draw(st.sampled_from(["new", "out", "in place"]))
        out = None if place == "new" else poison(old_c.clone())
        if place == "in place":
            addend = out.copy_(old_c)
        elif not beta:
            addend = poison(addend.clone())
        with simplegemm.enable():
            multiply = torch.baddbmm if batch else torch.addmm
            c = multiply(addend, a, b.mT, alpha=alpha, beta=beta, out=out)
        assert ours() == 1
        check(c, a, b, alpha=alpha, beta=beta, old_c=old_c)

    def test_an_out_that_is_an_input_is_left_with_pytorch(self, device):
        a, b, out = (whole_numbers(device, 8, 8) for _ in range(3))
        with simplegemm.enable():
            for destination in (a, out, a, out):
                torch.mm(a, b, out=destination)
        assert LEDGER.calls_by_reason()[None] == 2
        assert "shares memory with A" in str(LEDGER)

    @pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
    @pytest.mark.parametrize("name", ["mm", "addmm", "bmm", "baddbmm", "matmul", "addbmm"])
    def test_pytorchs_own_samples_under_enable(self, device, name, dtype):
        pytest.importorskip("expecttest")
        info = op_info(name)
        for sample in info.sample_inputs(device, dtype, requires_grad=True):
            expected = with_gradients(info.op, sample)
            with simplegemm.enable():
                assert_close(with_gradients(info.op, sample), expected, check_stride=True)
            counts = LEDGER.calls_by_reason()
            assert set(counts) <= {None, "it is empty"}

    @pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
    @pytest.mark.parametrize("name", ["mv", "addmv", "dot"])
    def test_vectors_are_routed_too(self, device, name, dtype):
        self.test_pytorchs_own_samples_under_enable(device, name, dtype)
        vector, matrix = (whole_numbers(device, *shape, dtype=dtype) for shape in ((6,), (6, 6)))
        operands = {"mv": (matrix, vector), "addmv": (-vector, matrix, vector)}
        call = partial(getattr(torch, name), *operands.get(name, (vector, -vector)))
        expected = call()
        with simplegemm.enable():
            results = call(), call(out=(out := poison(expected.clone())))
        assert ours() == 2 and results[1] is out
        assert_close(results, (expected, expected), rtol=0, atol=0, check_stride=True)

    @pytest.mark.parametrize("route", ["enable", "functions"])
    @pytest.mark.parametrize("name", ["matmul", "nn.functional.linear"])
    def test_pytorchs_own_samples_pass_every_gradient_check(self, device, name, route):
        pytest.importorskip("expecttest")
        info = op_info(name)
        function = info.op if route == "enable" else getattr(simplegemm, name.split(".")[-1])
        options = {"check_batched_grad": True, "check_forward_ad": True}
        # Stock PyTorch's own rule for a vector fails this one.
        options["check_batched_forward_grad"] = route != "enable" or info.check_batched_forward_grad
        for sample in info.sample_inputs(device, torch.float64, requires_grad=True):
            expected = with_gradients(info.op, sample)
            if route == "enable":
                simplegemm.enable()
            assert_close(with_gradients(function, sample), expected)
            inputs = (sample.input, *sample.args)
            assert torch.autograd.gradcheck(function, inputs, fast_mode=True, **options)
            simplegemm.disable()

    def test_a_bias_is_added_alike_to_one_last_token_and_to_several(self, device):
        x, weight, bias = (
            torch.randn(shape, device=device, dtype=HALF) for shape in ((4, 3, 64), (48, 64), (48,))
        )
        for mode in (torch.enable_grad, torch.inference_mode):
            with simplegemm.enable(batch_invariant=True), mode():
                alone, among = (functional.linear(y[:, -1:], weight, bias) for y in (x[:1], x))
                weight @ x[0, 0]
            assert ours() == 3
            assert torch.equal(alone, among[:1])

    @pytest.mark.parametrize("route", ["enable", "switch_layers"])
    def test_a_published_checkpoint_gives_the_same_greedy_text_in_fp32(self, device, route):
        if not (name := os.environ.get("SIMPLEGEMM_TEST_MODEL")):
            pytest.skip("set SIMPLEGEMM_TEST_MODEL to a folder, or to openai-community/gpt2, say")
        from transformers import AutoModelForCausalLM, AutoTokenizer

        model = AutoModelForCausalLM.from_pretrained(name, dtype=SINGLE).to(device)
        tokenizer = AutoTokenizer.from_pretrained(name)
        prompt = tokenizer("The capital of France is", return_tensors="pt").to(device)

        def text():
            tokens = model.generate(**prompt, max_new_tokens=32, do_sample=False)
            return tokenizer.decode(tokens[0])

        expected = text()
        if route == "switch_layers":
            assert "simplegemm." in str(simplegemm.switch_layers(model))
            assert text() == expected
        else:
            with simplegemm.enable():
                assert text() == expected
            assert ours()
        print(expected)
