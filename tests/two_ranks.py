"""Runs sharded products on two ranks over gloo, and prints the name of each check that passes.

python tests/two_ranks.py DEVICE FOLDER
"""

import copy
import os
import sys
from itertools import product
from unittest import mock

import torch
from torch import distributed, multiprocessing, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

from simplegemm import enable, gemm, linear, matmul, switch_layers
from simplegemm.torch_ops.fusion import gated
from simplegemm.torch_ops.routing.ledger import LEDGER


def column_then_row_parallel_layers(mesh):
    stock = nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 16)).to(mesh.device_type)
    styles = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    ours = parallelize_module(switch_layers(copy.deepcopy(stock)), mesh, styles)
    x = torch.randn(2, 4, 8, device=mesh.device_type)
    with CommDebugMode() as traffic:
        y = ours(x)
    assert traffic.get_total_counts() == 1  # the all-reduce at the end
    assert_close(y + 0, expected := stock(x))
    y.sum().backward(), expected.sum().backward()
    for whole, shard in zip(stock.parameters(), ours.parameters(), strict=True):
        assert shard.grad.placements == shard.placements
        part = distribute_tensor(whole.grad, mesh, shard.placements, src_data_rank=None)
        assert_close(shard.grad.to_local(), part.to_local())


def shards_stay_where_they_are(mesh):
    a, b = torch.randn(4, 6, 8), torch.randn(4, 8, 10)
    rules = [
        (Shard(0), Shard(0), Shard(0)),
        (Shard(1), Replicate(), Shard(1)),
        (Replicate(), Shard(2), Shard(2)),
        (Shard(2), Shard(1), Partial()),
    ]
    for of_a, of_b, of_c in rules:
        c = matmul(distribute_tensor(a, mesh, [of_a]), distribute_tensor(b, mesh, [of_b]))
        assert c.placements == (of_c,)
        assert_close(c.full_tensor(), a @ b)


def every_placement_gives_the_whole_result(mesh):
    """No size divides evenly. A bias must be added once, and an activation see whole sums."""
    shapes = {"A": (3, 5, 7), "B": (9, 7), "bias": (9,), "scale_a": (5, 1), "scale_b": ()}
    whole = {name: torch.randn(shape) for name, shape in shapes.items()}
    choices = [Replicate(), Shard(0), Shard(1), Shard(2)]
    for of_a, of_b, activation in product(choices, choices[:3], (None, "relu")):
        placed = {"A": of_a, "B": of_b}
        parts = {
            name: distribute_tensor(tensor, mesh, [placed.get(name, Replicate())])
            for name, tensor in whole.items()
        }
        c = gemm(**parts, activation=activation)
        assert_close(c.full_tensor(), gemm(**whole, activation=activation))


def compiled(mesh):
    x, weight = torch.randn(4, 8), torch.randn(6, 8)
    parts = [distribute_tensor(each, mesh, [Shard(1)]).requires_grad_() for each in (x, weight)]
    y = torch.compile(linear, fullgraph=True, backend="aot_eager")(*parts).full_tensor()
    assert_close(y, x @ weight.T)
    y.sum().backward()
    assert_close(parts[1].grad.full_tensor(), x.sum(0).expand(6, 8))


def with_fsdp2(model, mesh):
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=mesh)
    return model


def with_ddp(model, mesh):
    return nn.parallel.DistributedDataParallel(model)


def train_on_half_of_the_batch(parallelize, mesh):
    """By both routes. On the CPU, `enable` has nothing to do."""
    stock = nn.Sequential(nn.Linear(256, 384), nn.Tanh(), nn.Linear(384, 256)).to(mesh.device_type)
    models = [
        parallelize(route(copy.deepcopy(stock)), mesh) for route in (switch_layers, nn.Module.train)
    ]
    x = torch.randn(2, 256, 256, device=mesh.device_type)
    stock(x).square().mean().backward()
    models[0](x[mesh.get_rank()]).square().mean().backward()
    with enable(batch_invariant=True):  # which routes every product, on any card
        models[1](x[mesh.get_rank()]).square().mean().backward()
    assert LEDGER.calls_by_reason()[None] == 5 * x.is_cuda
    for model in models:
        for whole, own in zip(stock.parameters(), model.parameters(), strict=True):
            if parallelize is with_fsdp2:
                whole, own = whole.grad.chunk(2)[mesh.get_rank()], own.grad.to_local()
            else:
                whole, own = whole.grad, own.grad
            assert (own - whole).norm() < 1e-5 * whole.norm()


class GatedMlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj = nn.Linear(64, 96), nn.Linear(64, 96)
        self.down_proj, self.act_fn = nn.Linear(96, 64), nn.SiLU()

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


def fsdp2_of_fused_mlps(mesh):
    """The first is fused and then sharded. The last has its block sharded, and is then fused."""
    stock = nn.Sequential(GatedMlp(), nn.Tanh(), nn.Sequential(GatedMlp())).to(mesh.device_type)
    ours = copy.deepcopy(stock)
    switch_layers(ours[0], fuse=True)
    switch_layers(with_fsdp2(ours, mesh), fuse=True)
    x = torch.randn(2, 40, 64, device=mesh.device_type)
    stock(x).square().mean().backward()
    with mock.patch.object(gated, "_gradients", wraps=gated._gradients) as fused_backward:
        ours(x[mesh.get_rank()]).square().mean().backward()
    assert fused_backward.call_count == 2
    for whole, own in zip(stock.parameters(), ours.parameters(), strict=True):
        half = whole.grad.chunk(2)[mesh.get_rank()]
        assert (own.grad.to_local() - half).norm() < 1e-5 * half.norm()


def ddp(mesh):
    train_on_half_of_the_batch(with_ddp, mesh)


def fsdp2(mesh):
    train_on_half_of_the_batch(with_fsdp2, mesh)
    fsdp2_of_fused_mlps(mesh)


CHECKS = {
    "cpu": (
        compiled,  # first, so that the rules are registered while it traces
        column_then_row_parallel_layers,
        shards_stay_where_they_are,
        every_placement_gives_the_whole_result,
        ddp,
        fsdp2,
    ),
    "cuda": (column_then_row_parallel_layers, ddp, fsdp2),  # The others need a real gather.
}


def run(rank, device, folder):
    store = distributed.FileStore(f"{folder}/store", 2)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    if device == "cuda":
        torch.cuda.set_device(0)
    mesh = init_device_mesh(device, (2,))
    for check in CHECKS[device]:
        torch.manual_seed(0)
        check(mesh)
        os.write(1, f"{check.__name__}\n".encode())
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    multiprocessing.start_processes(run, tuple(sys.argv[1:]), nprocs=2, start_method="fork")
