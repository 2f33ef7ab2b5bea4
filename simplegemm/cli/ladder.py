"""`simplegemm ladder`: check and time the teaching kernels, beside the library and cuBLAS."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Annotated, NamedTuple

import typer

from ..benchmark import metrics, timing
from ..benchmark.cases import Case, Operands
from ..benchmark.check import WrongResultError
from ..benchmark.peers import PEER
from ..core.device import Device, describe
from ..core.dtypes import FP32
from ..ladder import STEPS
from ..ladder.results import Ladder, Rung
from ..nvidia.launch import Launch
from .info import versions
from .options import GpuName, JsonPath, PlotPath, chosen, use_gpu
from .output import check_outputs, print_table, track
from .prepare import check_memory, compile_specs

DEFAULT_SIZES = [4096, 4096, 4096]
NUMBERS = [str(number) for number in range(1, len(STEPS) + 1)]
PRECISIONS = ("ieee", "fp16x3")
PEER_BAR, LONGEST_BAR = 16, 20  # in characters


class Contender(NamedTuple):
    kind: str
    name: str
    case: Case  # its precision tells the peak rate
    works: dict[str, timing.Work]  # by config


def ladder(
    sizes: Annotated[
        list[int] | None, typer.Argument(metavar="[M N K]", help="Default: 4096 4096 4096.")
    ] = None,
    steps: Annotated[
        list[str] | None,
        typer.Option(
            "--step", metavar="NAMES", help=f"Only some of 1 to {len(STEPS)}, ieee and fp16x3."
        ),
    ] = None,
    json: JsonPath = None,
    plot: PlotPath = None,
    device: GpuName = "cuda",
) -> None:
    """Check and time each step from a naive fp32 GEMM to cuBLAS speed."""
    if sizes and len(sizes) != 3:
        raise ValueError(f"the sizes are {' '.join(map(str, sizes))}; give M, N and K, or none")
    m, n, k = sizes or DEFAULT_SIZES
    case, names = Case(FP32, m, n, k), chosen("--step", steps, [*NUMBERS, *PRECISIONS])
    check_outputs(None, json, plot)
    gpu = describe(use_gpu(device))
    _prepare(case, names, gpu)
    data = case.operands()
    rungs = _measure(list(_contenders(case, data, names)), data)
    results = Ladder(gpu.name, PEER, versions(), str(case), rungs)
    _print(results)
    if json:
        results.save(json)
    if plot:
        results.plot(plot)


def _prepare(case: Case, names: list[str], gpu: Device) -> None:
    from ..ladder import launch  # imports the DSL

    launch.check_device(gpu)
    check_memory(case, on_gpu=True)
    specs = [spec for name in names if name in NUMBERS for spec in launch.specs(int(name))]
    for name in set(names).intersection(PRECISIONS):
        plan = replace(case, precision=name).plan()
        specs += [step.spec for step in plan.steps if isinstance(step, Launch)]
    compile_specs(specs, gpu.target)


def _contenders(case: Case, data: Operands, names: list[str]) -> Iterator[Contender]:
    from ..ladder import launch

    shared: dict[object, timing.Work] = {}  # a kernel that two steps try is timed once
    for name in names:
        if name in PRECISIONS:
            own = replace(case, precision=name)
            works = {str(own.plan().config): own.ours(data)}
            yield Contender("library", f"simplegemm {name}", own, works)
        else:
            works = {
                str(spec.tiling): shared.setdefault(spec, partial(launch.gemm, spec, *data[:3]))
                for spec in launch.specs(int(name))
            }
            title = STEPS[int(name) - 1].replace("_", " ")
            yield Contender("step", f"{name}. {title}", case, works)
    yield Contender("peer", PEER, case, {"": case.peer(data)})


def _measure(contenders: list[Contender], data: Operands) -> list[Rung]:
    """Nothing is timed before it is right, and no time counts that the hardware cannot reach."""
    owners = {work: each for each in reversed(contenders) for work in each.works.values()}
    works = list(dict.fromkeys(work for each in contenders for work in each.works.values()))
    errors = {}
    try:
        for work in track(works, "Checking", len(works)):
            errors[work] = owners[work].case.verify(data, work).relative
        times = dict(zip(works, timing.flushed(works), strict=True))
        for work in works:
            case = owners[work].case
            metrics.check_time(case, times[work], metrics.current_peak_tflops(case))
    except WrongResultError as error:
        raise WrongResultError(f"{owners[work].name}: {error}") from None

    rungs = []
    for each in contenders:
        by_config = {config: times[work] for config, work in each.works.items()}
        (best, time), *slower = sorted(by_config.items(), key=lambda item: item[1])
        rates = metrics.tflops(each.case.flops, time), times[works[-1]] / time
        wrong_by = errors[each.works[best]]
        rungs.append(Rung(each.kind, each.name, best, time, *rates, wrong_by, dict(slower)))
    return rungs


def _bar(share: float) -> str:
    """Tensor cores run off the scale, or else the steps would all look alike."""
    length = round(PEER_BAR * share)
    return "#" * length if length <= LONGEST_BAR else "#" * (LONGEST_BAR - 1) + ">"


def _print(results: Ladder) -> None:
    rows = (
        (
            rung.name,
            _bar(rung.share),
            f"{rung.microseconds:,.1f}",
            f"{rung.tflops:.2f}",
            f"{rung.share:.1%}",
            f"{rung.relative_error:.1e}",
        )
        for rung in results.rungs
    )
    headers = ["step", "", "us", "TFLOPS", f"of {PEER}", "error"]
    print_table(f"{results.problem} on {results.gpu}", headers, rows, text_columns=2)
    choices = (
        (rung.name, config, f"{time:,.1f}")
        for rung in results.rungs
        if rung.slower
        for config, time in {rung.config: rung.microseconds, **rung.slower}.items()
    )
    print_table("Steps with a choice, the fastest first", ["step", "tiling", "us"], choices, 2)
