"""The errors and the speed of precision="ozaki", beside native fp64.

python bench/ozaki.py errors --json bench/ozaki_errors.json [--emulate sm_90a]
python bench/ozaki.py speed --json bench/ozaki_speed.json
python bench/ozaki.py sizes --json bench/ozaki_sizes.json
python bench/ozaki.py cholesky --json bench/ozaki_cholesky.json
"""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from torch import Tensor

import simplegemm
from simplegemm import configs
from simplegemm.benchmark import exact, timing
from simplegemm.benchmark.cases import Case
from simplegemm.cli.info import versions
from simplegemm.cli.output import check_outputs, print_table
from simplegemm.cli.prepare import compile_plans
from simplegemm.core.device import describe
from simplegemm.core.documents import Format
from simplegemm.core.dtypes import C128, FP64

FORMAT = Format("simplegemm-ozaki", 1)
SAMPLED_ROWS = 64  # an element's error does not depend on M or N
# Batch, M, N and K, on both sides of the size at which emulation starts to gain.
REAL_SIZES = (
    *((1, size, size, size) for size in (1024, 1400, 1664, 2048, 3001)),
    *((1, 8192, 8192, k) for k in (512, 768, 1024)),
    *((1, m, 8192, 8192) for m in (512, 768, 1024)),
    *((1, size, size, 40000) for size in (1024, 1536)),
    *((8, size, size, size) for size in (1024, 1536, 2048)),
)
COMPLEX_SIZES = (
    *((1, size, size, size) for size in (768, 1280, 4096)),
    *((1, 4096, 4096, k) for k in (256, 512)),
    *((1, m, 4096, 4096) for m in (256, 512)),
)
app = typer.Typer(add_completion=False)


def normal(*shape: int, dtype: torch.dtype = torch.float64) -> Tensor:
    return torch.randn(shape, dtype=dtype)


def uniform(*shape: int) -> Tensor:
    return torch.rand(shape, dtype=torch.float64)


def log_normal(sigma: float, *shape: int) -> Tensor:
    return normal(*shape).sign() * (sigma * normal(*shape)).exp()


def alternating(bits: float, rows: int, k: int) -> Tensor:
    sizes = 2.0 ** (bits * (torch.arange(k).double() % 2))
    return normal(rows, k).sign() * (1 + uniform(rows, k) / 10) * sizes


DATA: dict[str, tuple[Callable[..., Tensor], ...]] = {
    "normal": (normal, normal),
    "uniform from 0 to 1": (uniform, uniform),
    "log-normal, sigma 0.5": (partial(log_normal, 0.5),) * 2,
    "log-normal, sigma 1": (partial(log_normal, 1),) * 2,
    "log-normal, sigma 2": (partial(log_normal, 2),) * 2,
    "large entries meet small, at the guard's limit": tuple(
        partial(alternating, bits) for bits in (5.4, -5.4)
    ),
    "complex128, normal": (partial(normal, dtype=torch.complex128),) * 2,
}


def report(title: str, rows: list[dict[str, Any]], json: Path | None) -> None:
    gpu = describe(torch.cuda.current_device())
    lines = ([f"{x:.4g}" if isinstance(x, float) else x for x in row.values()] for row in rows)
    print_table(f"{title}: {gpu.name}", list(rows[0]), lines)
    if json:
        FORMAT.write(json, {"gpu": gpu.name, "versions": versions(), "title": title, "rows": rows})


def emulator(target: str) -> AbstractContextManager:
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from ptx.gpu import emulate

    return emulate(target)


def measure_errors(name: str, k: int) -> dict[str, Any]:
    torch.manual_seed(0)
    a, b = (draw(SAMPLED_ROWS, k).cuda() for draw in DATA[name])
    options = {"precision": "ozaki", "config": configs.for_device()}  # a config: however small
    ours = simplegemm.gemm(a, b, **options)
    # The kernel that a large product runs natively, which the guard's launch also uses.
    launches = simplegemm.plan(a, b, **options).steps
    fallback = next(each.spec.config for each in launches if "native" in str(each))
    native = simplegemm.gemm(a, b, config=replace(fallback, split_k=1))
    row: dict[str, Any] = {"data": name, "k": k, "ran_natively": torch.equal(ours, native)}
    for kind, measure in (("norm", exact.relative_error), ("element", exact.elementwise_error)):
        row[f"ozaki_{kind}"], row[f"native_{kind}"] = (measure(c, a, b) for c in (ours, native))
    return row


@app.command()
def errors(
    k: Annotated[list[int] | None, typer.Option(min=1, help="Default: 256 and 4096.")] = None,
    emulate: Annotated[str | None, typer.Option(help="A target for the PTX emulator.")] = None,
    json: Path | None = None,
) -> None:
    """Against products in double-double arithmetic."""
    check_outputs(None, json)
    with emulator(emulate) if emulate else nullcontext():
        rows = [measure_errors(name, each) for each in k or (256, 4096) for name in DATA]
        report("Errors", rows, json)


def native_of(case: Case) -> Case:
    return replace(case, precision=None, config=None)


def measure_speed(case: Case) -> dict[str, Any]:
    data, native = case.operands(), native_of(case)
    case.verify(data)
    ours, own, peer = timing.flushed([case.ours(data), native.ours(data), native.peer(data)])
    unasked = simplegemm.plan(data.a, data.b, precision="ozaki")
    return {"problem": str(native), "ozaki_us": ours, "native_us": own, "cublas_us": peer} | {
        "cublas_over_ozaki": peer / ours,
        "rule_emulates": "residues" in str(unasked),
    }


def report_speed(cases: list[Case], config: str | None, json: Path | None) -> None:
    """Each is emulated, even where the size rule would decline."""
    check_outputs(None, json)
    family = configs.parse(config) if config else configs.for_device()
    cases = [replace(case, precision="ozaki", config=family) for case in cases]
    plans = [each.plan() for each in (*cases, *map(native_of, cases))]
    compile_plans(plans, describe(torch.cuda.current_device()).target)
    report("Speed", list(map(measure_speed, cases)), json)


@app.command()
def speed(
    sizes: Annotated[list[int] | None, typer.Argument(help="Default: 4096 8192 16384.")] = None,
    config: Annotated[str | None, typer.Option(help="Of the int8 kernel.")] = None,
    json: Path | None = None,
) -> None:
    """Cubes against cuBLAS, flushed."""
    cubes = product(sizes or (4096, 8192, 16384), ("kk", "kn"))
    report_speed([Case(FP64, x, x, x, layout=layout) for x, layout in cubes], config, json)


@app.command()
def sizes(json: Path | None = None) -> None:
    """Square, thin, batched and complex products near the limit of the size rule."""
    kinds = (*product([FP64], REAL_SIZES), *product([C128], COMPLEX_SIZES))
    report_speed([Case(dtype, m, n, k, batch) for dtype, (batch, m, n, k) in kinds], None, json)


def factor(matrix: Tensor, block: int, subtract: Callable[[Tensor, Tensor, Tensor], Any]) -> Tensor:
    """Left-looking Cholesky. `subtract(A, B, C)` takes A @ B.T from C."""
    lower = matrix.clone()
    for start in range(0, len(lower), block):
        done, panel = lower[start:, :start], lower[start:, start : start + block]
        if start:
            subtract(done, done[:block], panel)
        corner = panel[:block].copy_(torch.linalg.cholesky_ex(panel[:block]).L)
        panel[block:] = torch.linalg.solve_triangular(
            corner.T, panel[block:], upper=True, left=False
        )
    return lower.tril_()


@app.command()
def cholesky(size: int = 32768, block: int = 4096, json: Path | None = None) -> None:
    """A blocked factorization, whose products alone differ. The residual is of sampled rows."""
    check_outputs(None, json)
    torch.manual_seed(0)
    matrix = torch.randn(size, size, dtype=torch.float64, device="cuda")
    matrix = (matrix @ matrix.T).div_(size)
    matrix.diagonal().add_(0.01)  # a condition number near 400
    sides = {
        "cuBLAS": lambda a, b, c: c.addmm_(a, b.T, alpha=-1),
        "native": partial(simplegemm.gemm, alpha=-1, beta=1),
        "ozaki": partial(simplegemm.gemm, alpha=-1, beta=1, precision="ozaki"),
    }
    works = [partial(factor, matrix, block, subtract) for subtract in sides.values()]
    sample, residuals = slice(None, None, max(1, size // SAMPLED_ROWS) | 1), []
    for work in works:
        rows = work()[sample].clone()
        residuals.append(exact.relative_error(matrix[sample, sample], rows, rows))
    times = timing.flushed(works, rounds=2)
    results = zip(sides, residuals, times, strict=True)
    table = [{"products": name, "residual": x, "ms": time / 1000} for name, x, time in results]
    report(f"Cholesky of {size} in blocks of {block}", table, json)


if __name__ == "__main__":
    app()
