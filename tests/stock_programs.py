"""Programs that stock PyTorch runs. Each must give the same under `switch_layers` and `enable`.

A program takes a function that switches a model, or leaves it as it is, and a device.
"""

import copy
from functools import partial

import pytest
import torch
from torch import func, nn
from torch._subclasses import FakeTensorMode
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

aten = torch.ops.aten


def mlp(switch, device):
    return switch(nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4)).to(device))


def gradients(model, loss):
    loss.backward()
    return [each.grad for each in model.parameters()]


def function_transforms(switch, device):
    model, x = mlp(switch, device), torch.randn(8, device=device)
    hessian = func.hessian(lambda x: model(x).square().sum())
    return func.jacrev(model)(x), func.jacfwd(model)(x), hessian(x)


def stacked_models(switch, device):
    models = [mlp(switch, device) for _ in range(3)]
    call = partial(func.functional_call, copy.deepcopy(models[0]).to("meta"))
    x = torch.randn(5, 8, device=device)
    return func.vmap(call, (0, None))(func.stack_module_state(models), x)


def tracing(switch, device):
    model, (x, other) = mlp(switch, device), torch.randn(2, 5, 8, device=device)
    whole = torch.fx.symbolic_trace(model)
    return whole(other), torch.fx.symbolic_trace(model[0])(other), torch.jit.trace(model, x)(other)


def an_exported_model_trains(switch, device):
    x = torch.randn(5, 8, device=device)
    exported = torch.export.export(mlp(switch, device), (x,)).module()
    return gradients(exported, exported(x).square().sum())


def a_gradient_with_no_memory(switch, device):
    model = mlp(switch, device)
    return gradients(model, model(torch.randn(5, 8, device=device)).sgn().sum())


def no_data(switch, device):
    mlp(switch, device)(torch.randn(5, 8, device=device))
    with torch.device("meta"):
        on_meta = mlp(switch, "meta")(torch.randn(5, 8))
    with FakeTensorMode(), torch.device(device):
        fake = switch(nn.Linear(8, 4))(torch.randn(3, 5, 8))
    return on_meta.shape, fake.shape


def counting(switch, device):
    model = mlp(switch, device)
    with FlopCounterMode(display=False) as counter:
        model(torch.randn(3, 5, 8, device=device)).sum().backward()
    return counter.get_total_flops()


class ProductCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += op in (aten.mm.default, aten.addmm.default, torch.ops.simplegemm.gemm.default)
        return op(*args, **kwargs or {})


def selective_checkpointing(switch, device):
    layers = [part for _ in range(4) for part in (nn.Linear(8, 8), nn.Tanh())]
    model = switch(nn.Sequential(*layers).to(device))
    saved = [aten.mm.default, aten.addmm.default]
    contexts = partial(checkpoint.create_selective_checkpoint_contexts, saved)
    x = torch.randn(5, 8, device=device, requires_grad=True)
    with ProductCounter() as counter:
        y = checkpoint.checkpoint(model, x, use_reentrant=False, context_fn=contexts)
        found = gradients(model, y.sum())
    assert counter.count == 12
    return found


def a_jagged_batch(switch, device):
    model, rows = mlp(switch, device), [torch.randn(n, 8, device=device) for n in (2, 5, 1)]
    y = model(torch.nested.nested_tensor(rows, layout=torch.jagged))
    return y.unbind(), gradients(model, y.values().sum())


class Int8Weight(torch.Tensor):
    """Like a quantization library's weight, it serves `linear` and no other product."""

    @staticmethod
    def __new__(cls, codes):
        return cls._make_wrapper_subclass(cls, codes.shape, device=codes.device)

    def __init__(self, codes):
        self.codes = codes

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is nn.functional.linear:
            return function(args[0], args[1].codes / 128, *args[2:])
        return torch._C._disabled_torch_function_impl(function, types, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        assert op is aten.detach.default
        return cls(args[0].codes)


def a_weight_that_is_a_subclass(switch, device):
    model = mlp(switch, device)
    codes = (128 * model[0].weight).to(torch.int8)
    model[0].weight = nn.Parameter(Int8Weight(codes), requires_grad=False)
    return model(torch.randn(5, 8, device=device))


def layers_with_accelerate_hooks(switch, device):
    hooks = pytest.importorskip("accelerate.hooks")

    class Doubling(hooks.ModelHook):
        def post_forward(self, module, output):
            return 2 * output

    layer = hooks.add_hook_to_module(nn.Linear(8, 4).to(device), Doubling())
    return switch(layer)(torch.randn(5, 8, device=device))


def autocast_keeps_one_copy_of_a_weight(switch, device):
    layer, x = switch(nn.Linear(8, 16).to(device)), torch.randn(5, 8, device=device)
    saved = []
    with (
        torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None),
        torch.autocast(device, torch.bfloat16),
    ):
        outputs = [layer(x.requires_grad_()) for _ in range(50)]
    assert len({each.data_ptr() for each in saved if each.numel() == 8 * 16}) == 1
    return len(outputs)


def a_compiled_model_with_a_graph_break(switch, device):
    torch.compiler.reset()
    model, x = mlp(switch, device), torch.randn(5, 8, device=device)
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    def product_outside_any_graph(y):
        return y @ y.T

    outside = torch.compiler.disable(product_outside_any_graph, recursive=False)
    y = torch.compile(lambda x: outside(model(x)).sin(), backend=backend)(x)
    return gradients(model, y.sum()), len(graphs)


PROGRAMS = (
    function_transforms,
    stacked_models,
    tracing,
    an_exported_model_trains,
    a_gradient_with_no_memory,
    no_data,
    counting,
    selective_checkpointing,
    a_jagged_batch,
    a_weight_that_is_a_subclass,
    layers_with_accelerate_hooks,
    autocast_keeps_one_copy_of_a_weight,
    a_compiled_model_with_a_graph_break,
)


def run(program, device, switch=lambda model: model):
    torch.manual_seed(0)
    return program(switch, device)
