"""How long compiles stall a program that starts on an empty kernel cache.

    python bench/cold_start.py rows    # M from 1 to 4096, at N = K = 4096
    python bench/cold_start.py model   # a training step and a decode step, under enable()

The work runs twice, planned afresh each time. The stall is the first time less the second.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

import simplegemm
from simplegemm.frontend.api import forget_plans
from simplegemm.jit.kernels import cores

HIDDEN, KEYS, MLP, VOCABULARY = 4096, 1024, 14336, 128256  # Llama 3 8B's
TOKENS = 2048
BF16 = {"device": "cuda", "dtype": torch.bfloat16}

Work = Callable[[], list[Tensor]]


def rows() -> Work:
    x, weight = (torch.randn(4096, 4096, **BF16) for _ in range(2))
    return lambda: [simplegemm.gemm(x[:m], weight)[-1].clone() for m in range(1, 4097)]


def model() -> Work:
    """The products of one block and the head. Further blocks would need no other kernel."""
    widths = [(HIDDEN, HIDDEN), (HIDDEN, KEYS), (HIDDEN, MLP), (MLP, HIDDEN), (HIDDEN, VOCABULARY)]
    layers = [nn.Linear(*each, bias=False, **BF16) for each in widths]
    inputs = [torch.randn(TOKENS, width, requires_grad=True, **BF16) for width, _ in widths]
    frequencies, positions = torch.rand(1, 64, 1).cuda(), torch.rand(1, 1, TOKENS).cuda()

    def step() -> list[Tensor]:
        with simplegemm.enable():
            angles = frequencies @ positions  # of the rotary embedding
            outputs = [layer(x) for layer, x in zip(layers, inputs, strict=True)]
            leaves = [*inputs, *(layer.weight for layer in layers)]
            gradients = torch.autograd.grad(outputs, leaves, outputs)
            decoded = [layer(x[:1]) for layer, x in zip(layers, inputs, strict=True)]
        return [angles, *gradients, *decoded]

    return step


def timed(work: Work) -> tuple[float, list[Tensor]]:
    forget_plans()
    start, results = time.perf_counter(), work()
    torch.cuda.synchronize()
    return time.perf_counter() - start, results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("work", choices=["rows", "model"])
    work = {"rows": rows, "model": model}[parser.parse_args().work]()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        os.environ["SIMPLEGEMM_CACHE_DIR"] = cache
        (cold, first), (warm, second) = timed(work), timed(work)
        compiled = len(list(Path(cache).rglob("*.o")))
    print(f"{torch.cuda.get_device_name()}, {cores()} cores: {compiled} kernels compiled")
    print(f"cold {cold:.1f} s, warm {warm:.1f} s, stalled {cold - warm:.1f} s")
    if not all(map(torch.equal, first, second)):
        raise SystemExit("the bits differ between the cold run and the warm one")


if __name__ == "__main__":
    main()
