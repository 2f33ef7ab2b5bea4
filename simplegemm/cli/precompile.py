"""`simplegemm precompile`: fill the kernel cache, so that a server compiles nothing."""

from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Annotated

import torch
import typer

from ..benchmark import suite
from ..benchmark.cases import LAYOUTS, Case
from ..benchmark.layer_cases import LayerCase
from ..benchmark.populations import DEFAULT_COUNT
from ..configs import Direct
from ..core.device import AmdDevice, Device, describe, for_target
from ..core.problem import ACTIVATIONS
from ..hip import catalog as amd_catalog
from ..jit import cache
from ..kernels.interface import Spec
from ..nvidia import catalog, make_plan
from ..nvidia.catalog import Epilogue
from ..nvidia.launch import specs_of
from . import sampled
from .options import (
    BDTypeName,
    ConfigText,
    Count,
    MoreOptions,
    Populations,
    Precision,
    Scales,
    Seed,
    chosen,
    drawn,
    example_case,
    names_in,
)
from .output import check_folder, track
from .prepare import compile_specs


def precompile(
    dtypes: Annotated[
        list[str] | None,
        typer.Option("--dtype", metavar="TYPES", help="Of A and B. Default: fp16,bf16."),
    ] = None,
    b_dtype: BDTypeName = None,
    out_dtypes: Annotated[
        list[str] | None,
        typer.Option("--out-dtype", metavar="TYPES", help="Of C. Default: as gemm's."),
    ] = None,
    precision: Precision = None,
    scales: Scales = None,
    config: ConfigText = None,
    options: MoreOptions = "",
    layouts: Annotated[
        list[str] | None,
        typer.Option("--layout", metavar="NAMES", help="Default: kk,kn,mk,mn."),
    ] = None,
    epilogues: Annotated[
        list[str] | None,
        typer.Option(
            "--epilogue", metavar="TERMS", help="Besides the plain product: beta, bias+gelu, ..."
        ),
    ] = None,
    suite_file: Annotated[
        Path | None,
        typer.Option("--suite", metavar="FILE", help="Only the kernels of this suite's rows."),
    ] = None,
    populations: Populations = None,
    seed: Seed = 0,
    count: Count = DEFAULT_COUNT,
    target: Annotated[
        str | None, typer.Option(help="Such as sm_90 or gfx942. Default: the current GPU's.")
    ] = None,
    jobs: Annotated[
        int | None, typer.Option(min=1, help="Compiles at a time. Default: one for each core.")
    ] = None,
) -> None:
    """Compile every kernel that calls of the given types can need. Needs no GPU."""
    outputs: list[str | None] = [*names_in(out_dtypes)] or [None]
    dtypes = dtypes or ["bf16" if populations else "fp16,bf16"]
    examples = [
        example_case(dtype, b_dtype, output, precision, scales, config, options)
        for dtype, output in product(names_in(dtypes), outputs)
    ]
    layouts = chosen("--layout", layouts, LAYOUTS)
    first = Epilogue(bool(examples[0].beta), examples[0].bias, examples[0].activation)
    terms = [first, *map(_parse_epilogue, names_in(epilogues))]
    device = _device(target)
    cases = [
        replace(case, **epilogue._asdict())
        for example in examples
        for case, epilogue in product(drawn(populations, seed, count, example), terms)
        if case.layout in layouts
    ]
    cases += [row.case for row in suite.read(suite_file) if row.case] if suite_file else []
    is_listed = bool(populations or suite_file)
    if isinstance(device, AmdDevice):
        if any(isinstance(each, LayerCase) for each in (*cases, *examples)):
            raise ValueError("AMD GPUs run such layers as plain products; precompile those")
        _for_amd(device, cases if is_listed else _amd_examples(examples, layouts, terms), jobs)
        return
    if is_listed:
        specs = specs_of(make_plan(case.problem(), device, case.config) for case in cases)
    else:
        specs = _every_spec(device, examples, layouts, terms)
    _check_cache()
    compiled = compile_specs(specs, device.target, jobs)
    print(f"{compiled} kernels for {device.target} are in {cache.folder()}")


def _every_spec(
    device: Device, examples: list[Case], layouts: list[str], terms: list[Epilogue]
) -> list[Spec]:
    specs: list[Spec] = []
    for example in examples:
        for epilogue in terms:  # refuses what gemm would refuse
            make_plan(replace(example, **epilogue._asdict()).problem(), device, example.config)
        if isinstance(example, LayerCase):
            specs += sampled.layer_specs(device, example, layouts, terms)
            continue
        if example.config is None or isinstance(example.config, Direct):
            specs += sampled.direct_specs(device, example)
        if isinstance(example.config, Direct):
            continue
        specs += catalog.specs(
            device,
            example.dtype,
            example.output,
            layouts,
            terms,
            example.config,
            precision=example.precision,
            scales=example.scales,
            b_dtype=example.b_dtype,
        )
    return specs


def _amd_examples(types: list[Case], layouts: list[str], terms: list[Epilogue]) -> list[Case]:
    cases = product(types, layouts, terms, amd_catalog.EXAMPLE_SIZES)
    return [
        replace(case, m=m, n=n, k=k, layout=layout, **epilogue._asdict())
        for case, layout, epilogue, (m, n, k) in cases
    ]


def _for_amd(device: Device, cases: list[Case], jobs: int | None) -> None:
    builds = amd_catalog.builds((case.problem() for case in cases), device)
    _check_cache()
    count = len(list(track(amd_catalog.precompile(builds, jobs), "Compiling", len(builds))))
    print(f"{count} libraries for {device.target} are in {cache.folder()}")


def _check_cache() -> None:
    """`gemm` carries on when it cannot write the cache; here that would be work thrown away."""
    (folder := cache.folder() / "kernels").mkdir(parents=True, exist_ok=True)
    check_folder(folder)


def _device(target: str | None) -> Device:
    if target is not None:
        return for_target(target)
    if not torch.cuda.is_available():
        raise ValueError("there is no GPU to take the target from; pass one, as in --target sm_90")
    return describe(torch.cuda.current_device())


def _parse_epilogue(text: str) -> Epilogue:
    terms = {term.strip() for term in text.split("+")}
    activations = terms - {"beta", "bias"}
    if len(activations) > 1 or not activations <= set(ACTIVATIONS):
        choices = ", ".join(ACTIVATIONS)
        raise ValueError(f"--epilogue is {text!r}; join beta, bias and one of {choices} with +")
    return Epilogue("beta" in terms, "bias" in terms, next(iter(activations), None))
