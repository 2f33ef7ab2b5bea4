"""`switch_layers(fuse=True)` against stock modules. Products take the reference path."""

import copy
import pickle
from functools import partial

import pytest
import torch
from fused_modules import EXPERTS, SIZES, inputs_for, part, step
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import func, nn
from torch.testing import assert_close
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import simplegemm
from simplegemm import switch_layers
from simplegemm.torch_ops.fusion import gated

transformers = pytest.importorskip("transformers")
pytestmark = [
    pytest.mark.filterwarnings("ignore:simplegemm found no GPU"),
    pytest.mark.xdist_group("pytorch"),  # one worker pays for importing the compiler
]

llama = partial(part, "llama", "LlamaMLP")
phi = partial(part, "phi3", "Phi3MLP")
experts = partial(part, "qwen3_moe", "Qwen3MoeExperts")
each_kind = pytest.mark.parametrize("make", [llama, phi, experts], ids=["llama", "phi", "experts"])


@pytest.fixture(autouse=True)
def gates(monkeypatch):
    """The options of each gated product."""
    calls, run = [], gated._gate_and_up
    monkeypatch.setattr(gated, "_gate_and_up", lambda *given: calls.append(given) or run(*given))
    torch.manual_seed(0)
    return calls


def pair(stock):
    return switch_layers(copy.deepcopy(stock.double()), fuse=True), stock


@pytest.mark.parametrize(
    "family", ["llama", "mistral", "qwen2", "gemma2", "phi3", "mixtral", "qwen3_moe"]
)
def test_a_whole_model_keeps_its_state_logits_and_gradients(family, gates, capsys):
    sizes = {"num_hidden_layers": 2, "num_key_value_heads": 1, "head_dim": 8, "vocab_size": 11}
    sizes |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    options = {"experts_implementation": "eager", "pad_token_id": 0, "initializer_range": 0.3}
    config = transformers.AutoConfig.for_model(family, **SIZES, **sizes, **options)
    stock = transformers.AutoModelForCausalLM.from_config(config).double()
    state = (ours := copy.deepcopy(stock)).state_dict(keep_vars=True)
    assert switch_layers(ours, fuse=True).state_dict(keep_vars=True) == state  # the same tensors
    assert capsys.readouterr().err.startswith("simplegemm fused 2 ") and "fused=True" in str(ours)
    tokens = torch.randint(11, (2, 6))
    found, expected = (
        torch.autograd.grad(model(tokens, labels=tokens).loss, list(model.parameters()))
        for model in (ours, stock)
    )
    assert_close(found, expected, rtol=1e-5, atol=1e-6)  # Norms and the loss work in fp32.
    with torch.inference_mode():
        assert_close(ours(tokens).logits, stock(tokens).logits, rtol=1e-5, atol=1e-6)
    assert len(gates) == 4


@each_kind
@pytest.mark.parametrize("name", ["silu", "swish", "gelu", "gelu_pytorch_tanh", "gelu_new", "relu"])
def test_every_activation_and_its_derivative(make, name, gates):
    ours, stock = pair(make(hidden_act=name, mlp_bias=True))
    inputs = inputs_for(stock)
    assert_close(step(ours, inputs), step(stock, inputs))
    with torch.no_grad():
        assert_close(ours(*inputs), stock(*inputs))
    assert len(gates) == 2


@each_kind
@settings(max_examples=12)
@given(tokens=st.integers(1, 9), data=st.data())
def test_any_tensors_may_be_frozen(make, tokens, data):
    stock = make(mlp_bias=True)
    if make is phi:
        stock.gate_up_proj.bias = nn.Parameter(torch.randn(stock.gate_up_proj.out_features))
    inputs = inputs_for(stock.double(), tokens)
    leaves = [each for each in (*inputs, *stock.parameters()) if each.requires_grad]
    for index in data.draw(st.sets(st.sampled_from(range(len(leaves))), max_size=len(leaves) - 1)):
        leaves[index].requires_grad_(False)
    assert_close(*(step(module, inputs) for module in pair(stock)))


@pytest.mark.parametrize("shape", [(16,), (0, 16), (2, 3, 16)])
def test_an_input_of_any_shape_by_keyword_and_a_result_changed_in_place(shape):
    x = torch.randn(shape[::-1], dtype=torch.float64).permute(*range(len(shape))[::-1])
    modules = pair(llama())
    for module in modules:
        module(x=x).relu_().sum().backward()
    assert_close(*([each.grad for each in module.parameters()] for module in modules))


def test_an_idle_slot_adds_nothing():
    ours, stock = pair(experts())
    x, chosen, weights = (each.detach() for each in inputs_for(stock))
    chosen[::2, 0], weights[::2, 0] = EXPERTS, 0
    assert_close(step(ours, (x, chosen, weights)), step(stock, (x, chosen, weights)))


def test_training_keeps_half_of_the_hidden_values_that_stock_does():
    def hidden_values_kept(module):
        saved = {}
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.update({id(x): x}), print):
            module(*inputs_for(module))
        return len({each.data_ptr() for each in saved.values() if each.shape == (7, 24)})

    assert list(map(hidden_values_kept, pair(llama()))) == [2, 4]


@each_kind
def test_second_derivatives(make):
    def of_a_gradient_penalty(module):
        y = module(module(*inputs), *inputs[1:])  # Its weights are used twice.
        grads = torch.autograd.grad(y.sum(), list(module.parameters()), create_graph=True)
        return grads, torch.autograd.grad(sum(each.square().sum() for each in grads), inputs[::2])

    ours, stock = pair(make())
    inputs = inputs_for(stock)
    assert_close(of_a_gradient_penalty(ours), of_a_gradient_penalty(stock))


@each_kind
def test_autocast_gives_stock_types_and_is_as_near_to_fp32(make, gates):
    ours, stock = (module.float() for module in pair(make(mlp_bias=True)))
    inputs = inputs_for(stock, 200)
    exact = step(stock, inputs)
    with torch.autocast("cpu", torch.bfloat16):
        found, expected = step(ours, inputs), step(stock, inputs)
    assert gates[0][0].x.dtype == torch.bfloat16
    for got, rounded, wanted in zip(found, expected, exact, strict=True):
        assert got.dtype == rounded.dtype
        assert (got - wanted).norm() <= 1.5 * (rounded - wanted).norm() + 1e-6


@pytest.mark.parametrize("make", [llama, experts], ids=["llama", "experts"])
def test_a_compiled_module_is_fused_and_serves_new_sizes(make, monkeypatch):
    monkeypatch.undo()
    torch.compiler.reset()
    ours, stock = pair(make())
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.print_readable(print_output=False))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend=backend)
    for tokens in (7, 9):
        inputs = inputs_for(stock, tokens)
        assert_close(step(compiled, inputs), step(stock, inputs))
    with torch.no_grad():
        assert_close(compiled(*inputs), stock(*inputs))
    assert len(graphs) == 2 and all("simplegemm.fused_gemm" in each for each in graphs)


@each_kind
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_fused_and_has_its_own_weights(make, clone, gates):
    ours, stock = pair(make())
    twin, inputs = clone(ours), inputs_for(stock)
    for each in ours.parameters():
        nn.init.zeros_(each)
    assert_close(step(twin, inputs), step(stock, inputs))
    assert gates and isinstance(twin, type(stock)) and type(twin).__name__ == type(stock).__name__


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.weight, self.bias = base, base.weight, base.bias

    def forward(self, x):
        return self.base(x) + x[:, :1]


CHANGES = {
    "gate_proj has hooks": lambda m: m.gate_proj.register_forward_hook(lambda _, x, y: y + 1),
    "down_proj has hooks": lambda m: m.down_proj.register_forward_pre_hook(lambda _, x: x[0] + 1),
    "act_fn has hooks": lambda m: m.act_fn.register_full_backward_hook(lambda _, x, y: y),
    "up_proj has hooks": lambda m: setattr(
        m.up_proj, "forward", lambda x: 2 * x @ m.up_proj.weight.T
    ),
    "up_proj is adapted": lambda m: setattr(m, "up_proj", Adapted(m.up_proj)),
    "gate_proj is adapted": lambda m: nn.utils.parametrizations.weight_norm(m.gate_proj),
    "its activation is not": lambda m: setattr(m, "act_fn", nn.Tanh()),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_hooks_and_adapters_run_whether_they_came_before_or_after(reason, gates, capsys):
    (later, stock), x = pair(llama()), inputs_for(llama().double())
    earlier = copy.deepcopy(stock)
    for module in (later, earlier, stock):
        CHANGES[reason](module)
    switch_layers(nn.Sequential(earlier), fuse=True)
    assert f"left 1 LlamaMLP (0): {reason}" in capsys.readouterr().err
    assert type(earlier) is type(stock)
    assert_close([step(earlier, x), step(later, x)], [step(stock, x)] * 2)
    assert not gates


def test_a_lora_adapter_runs_and_once_merged_is_fused(gates):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False)
    ours, stock = pair(llama())
    inputs, adapted = inputs_for(stock), peft.get_peft_model(nn.Sequential(ours), config)
    y = adapted(*inputs)
    assert not gates and not torch.allclose(y, stock(*inputs))
    assert_close(adapted.merge_and_unload()(*inputs), y)
    assert gates


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = (nn.Linear(4, 4) for _ in range(3))
        self.act_fn = nn.SiLU()

    def forward(self, x):
        hidden = self.act_fn(self.gate_proj(x)) * self.up_proj(x)
        return self.down_proj(hidden + 1 if self.training else hidden)


class Swapped(Noisy):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.up_proj(x)) * self.gate_proj(x))


def test_a_module_that_computes_something_else_is_left_alone(capsys):
    kind = type(stock := experts())
    own_forward = type("Own", (kind,), {"forward": lambda *given: 2 * kind.forward(*given)})
    own_gate = type("Own", (kind,), {"_apply_gate": lambda self, x: x.chunk(2, -1)[0]})
    others = [own_forward(stock.config), own_gate(stock.config), Noisy().eval(), Swapped()]
    switch_layers(nn.ModuleList([*others, part("gpt_oss", "GptOssExperts")]), fuse=True)
    said = capsys.readouterr().err
    assert "fused no gated MLP" in said and "left 2 Own (0, ...): it does not compute" in said
    assert all(f"left 1 {name}" in said for name in ("Noisy", "Swapped", "GptOssExperts"))


def counting(module, x):
    with FlopCounterMode(display=False) as counter:
        module(x).sum().backward()
    return counter.get_total_flops()


def selective_checkpointing(module, x):
    saved = partial(checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    y = checkpoint.checkpoint(module, x, use_reentrant=False, context_fn=saved)
    return torch.autograd.grad(y.sum(), x)


def batch_invariance(module, x):
    with simplegemm.enable(batch_invariant=True):
        y = module(x)
    return y, y.grad_fn.name() == "MmBackward0"


UNFUSED_PROGRAMS = {
    "hessian": lambda module, x: func.hessian(lambda x: module(x).sum())(x[0]),
    "fx": lambda module, x: torch.fx.symbolic_trace(module)(x),
    "export": lambda module, x: step(torch.export.export(module, (x,)).module(), (x,)),
    "meta": lambda module, x: module.to("meta")(x.to("meta")).shape,
    "counting": counting,
    "selective checkpointing": selective_checkpointing,
    "batch invariance": batch_invariance,
}


@pytest.mark.parametrize("name", UNFUSED_PROGRAMS)
def test_a_program_that_must_see_each_layer_runs_unfused(name, gates):
    ours, stock = pair(llama())
    (x,) = inputs_for(stock)
    assert_close(UNFUSED_PROGRAMS[name](ours, x), UNFUSED_PROGRAMS[name](stock, x))
    assert not gates


@each_kind
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing_stays_fused(make, is_reentrant, gates):
    modules = pair(make())
    inputs = inputs_for(modules[1])
    for module in modules:
        checkpoint.checkpoint(module, *inputs, use_reentrant=is_reentrant).square().sum().backward()
    assert_close(*([each.grad for each in module.parameters()] for module in modules))
    assert len(gates) == 2


def test_fusing_again_changes_only_the_precision_and_bad_calls_are_named(gates):
    ours = switch_layers(switch_layers(llama(), fuse=True), fuse=True, precision="tf32")
    ours(*inputs_for(ours)), ours.bfloat16()(*inputs_for(ours))
    assert [precision for _, precision, *_ in gates] == ["tf32", None]
    with pytest.raises(TypeError, match="fuse is 'yes'"):
        switch_layers(ours, fuse="yes")
    with pytest.raises(ValueError, match="shape"):
        ours(torch.ones(3, 5, dtype=torch.bfloat16))
