"""Measures `simplegemm.enable()` and `linear` call by call, against stock PyTorch.

python bench/routing.py host slowed invariant unfolded --json bench/calls.json
python bench/routing.py kinds --json bench/routing.json
"""

import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import typer
from torch import Tensor
from torch._inductor.select_algorithm import extern_kernels
from torch.nn import functional

import simplegemm
from simplegemm.benchmark import populations, timing
from simplegemm.benchmark.cases import Case
from simplegemm.cli.info import versions
from simplegemm.cli.prepare import compile_plans
from simplegemm.core import device
from simplegemm.core.documents import Format
from simplegemm.core.dtypes import BF16, C64, FP32, FP64
from simplegemm.core.plans import Plan
from simplegemm.torch_ops.routing import policy
from simplegemm.torch_ops.routing.ledger import LEDGER

FORMAT = Format("simplegemm-routing", 1)
SEED, SHAPES_DRAWN = 17, 16  # of each population
REST_SECONDS = 0.005
EVICTING_BYTES = 2**22  # more than a core's own caches hold

Row = dict[str, Any]


def random(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def row(name: object, stock: float, ours: float, **others: Any) -> Row:
    times = {"stock_us": stock, "our_us": ours, "ratio": stock / ours}
    return {"name": str(name), **{key: round(value, 3) for key, value in times.items()}, **others}


def compile_at_once(plans: Iterable[Plan]) -> None:
    compile_plans(plans, device.describe(torch.cuda.current_device()).target)


def back_to_back(work: timing.Work) -> float:
    return timing.host_time(work, rounds=5)


def host(clock: Callable[[timing.Work], float] = back_to_back) -> Iterator[Row]:
    """The time for which a repeated call keeps the CPU busy."""
    x, w, bias, out = random(256, 512), random(512, 512), random(512), random(256, 512)
    token, layer, heads = random(1, 4096), random(4096, 4096), random(8, 128, 128)
    plan = simplegemm.plan
    compile_at_once([plan(x, w), plan(x, w, bias=bias), plan(token, layer), plan(heads, heads)])
    whole, columns = torch.ones(256, 512, device="cuda", dtype=torch.float32), w.T
    works = {
        "mm": partial(torch.mm, x, w.T),
        "mm with out": partial(torch.mm, x, w.T, out=out),
        "mm in compiled code": lambda: extern_kernels.mm(x, columns, out=out),
        "bmm": partial(torch.bmm, heads, heads.mT),
        "linear with a bias": partial(functional.linear, x, w, bias),
        "linear of one token": partial(functional.linear, token, layer),
        "mm in fp32": partial(torch.mm, whole, whole.T),
        "mm left with PyTorch": partial(torch.mm, x[:, :0], w[:0]),
    }
    for name, work in works.items():
        times: tuple[list, list] = [], []
        for is_enabled in (False, True, True, False) * 3:
            with simplegemm.enable() if is_enabled else nullcontext():
                times[is_enabled].append(clock(work))
        yield row(name, *map(statistics.median, times), routed=None in LEDGER.calls_by_reason())


def slowed() -> Iterator[Row]:
    """As `host`, but a call finds the CPU's caches full of other data, as amid a model's code."""
    other_data = np.zeros(EVICTING_BYTES, np.uint8)

    def once(work: timing.Work) -> float:
        other_data[::64] += 1
        start = time.perf_counter()
        work()
        return 1e6 * (time.perf_counter() - start)

    return host(lambda work: statistics.median(once(work) for _ in range(25)))


def odd_cases() -> list[Case]:
    lora = [(2048, 16, 4096, "kk"), (2048, 4096, 16, "kk"), (2048, 14336, 16, "kk")]
    lora += [(2048, 16, 14336, "kn"), (2048, 4096, 16, "kn"), (16, 4096, 2048, "mn")]
    lora += [(14336, 16, 2048, "mn"), (2048, 64, 4096, "kk"), (2048, 4096, 64, "kk")]
    cases = [Case(BF16, m, n, k, layout=layout) for m, n, k, layout in lora]
    attention = [(512, 1, 512, 128, "kk"), (512, 1, 128, 512, "kn"), (32, 1, 2048, 128, "kk")]
    attention += [(96, 1024, 1024, 64, "kk"), (96, 1024, 64, 1024, "kn"), (384, 197, 197, 64, "kk")]
    attention += [(384, 197, 64, 197, "kn"), (4096, 49, 49, 32, "kk"), (4096, 64, 64, 64, "kk")]
    cases += [Case(BF16, m, n, k, batch, layout) for batch, m, n, k, layout in attention]
    for dtype in (BF16, FP32):
        cases += [Case(dtype, size, size, size, 20000, "kn") for size in (3, 16, 32, 64)]
        cases += [Case(dtype, size, size, size, 1, "kn") for size in (8, 64, 256)]
        cases += [Case(dtype, 10**6, size, size) for size in (3, 16, 64)]
        cases += [Case(dtype, size, size, 10**6, 1, "mn") for size in (3, 64)]
        cases += [Case(dtype, rows, 4096, 4096, 1, "kn") for rows in (1, 4)]
        cases += [Case(dtype, rows, 3072, 768) for rows in (1, 16, 32, 128)]
        cases += [Case(dtype, 4096, 1, 4096), Case(dtype, 16, 2, 1024), Case(dtype, 256, 10, 512)]
        cases += [Case(dtype, 4096, 4096, 1), Case(dtype, 1, 50257, 768, 1, "kn")]
    cases += [Case(FP32, 64, 2048, 1), Case(FP32, 64, 1, 1, 16), Case(FP32, 1, 1, 128, 10**5)]
    for dtype in (FP64, C64):
        cases += [Case(dtype, rows, 2048, 2048) for rows in (1, 16, 64)]
        cases += [Case(dtype, 8, 8, 8, 20000), Case(dtype, 256, 256, 256)]
    return cases


def kinds() -> Iterator[Row]:
    """Products unlike a linear layer's, on our kernels. They decide what `enable` leaves alone."""
    cases = odd_cases()
    compile_at_once(case.plan() for case in cases)
    gpu = device.describe(torch.cuda.current_device())
    for case in cases:
        data = case.operands()
        times = timing.flushed([case.peer(data), case.ours(data)], 2, REST_SECONDS)
        yield row(case, *times, routed=policy.why_not(case.problem(), gpu) is None)


def invariant() -> Iterator[Row]:
    """`batch_invariant=True` against stock cuBLAS, on shapes drawn from real models."""
    options = {"batch_invariant": True}
    drawn = [populations.draw(name, SEED, SHAPES_DRAWN) for name in ("decode", "serve", "train")]
    operands = (case.operands()[:3] for cases in drawn for case in cases)
    compile_at_once([simplegemm.plan(*each, **options) for each in operands])
    for cases in drawn:
        rows = []
        for case in cases:
            data = case.operands()
            ours = partial(simplegemm.gemm, *data[:3], **options)
            rows.append(row(case, *timing.flushed([case.peer(data), ours], 4, REST_SECONDS)))
        yield from rows
        means = (statistics.geometric_mean(r[key] for r in rows) for key in ("stock_us", "our_us"))
        yield row(f"geometric mean of {cases[0].group}", *means)


def unfolded() -> Iterator[Row]:
    """`simplegemm.linear` against `F.linear`, where the input's rows are not evenly spaced."""
    weight = random(4096, 4096).requires_grad_()
    inputs = {
        "x[4, 512, 4096].transpose(0, 1)": random(4, 512, 4096).transpose(0, 1),
        "x[256, 9, 4096][:, 1:]": random(256, 9, 4096)[:, 1:],
    }
    for name, x in inputs.items():
        works = [partial(linear, x, weight) for linear in (functional.linear, simplegemm.linear)]
        yield row(name, *timing.flushed(works))


PARTS: dict[str, Callable[[], Iterator[Row]]] = {
    part.__name__: part for part in (host, slowed, kinds, invariant, unfolded)
}


def main(
    parts: Annotated[list[str], typer.Argument(help=" ".join(PARTS))], json: Path | None = None
) -> None:
    if unknown := {*parts} - {*PARTS}:
        raise SystemExit(f"{', '.join(unknown)} is unknown; see --help")
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU")
    results: dict[str, Any] = {"gpu": torch.cuda.get_device_name(), "versions": versions()}
    for part in parts:
        print(f"{part:<52}{'stock, us':>10}{'ours':>10}{'ratio':>8}")
        for each in PARTS[part]():
            results.setdefault(part, []).append(each)
            figures = "{name:<52}{stock_us:10.1f}{our_us:10.1f}{ratio:8.2f}".format_map(each)
            print(figures + "  left with PyTorch" * (each.get("routed") is False), flush=True)
        if json:
            FORMAT.write(json, results)


if __name__ == "__main__":
    typer.run(main)
