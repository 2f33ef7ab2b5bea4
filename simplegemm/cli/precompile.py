"""`simplegemm precompile`: fill the kernel cache, so that a server compiles nothing."""

from dataclasses import replace
from itertools import product
from typing import Annotated

import torch
import typer

from ..benchmark.cases import LAYOUTS, Case
from ..core.device import AmdDevice, Device, describe, for_target
from ..core.problem import ACTIVATIONS
from ..hip import catalog as amd_catalog
from ..jit import cache
from ..nvidia import catalog, make_plan
from ..nvidia.catalog import Epilogue
from .options import BDTypeName, ConfigText, Precision, Scales, chosen, example_case, names_in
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
    target: Annotated[
        str | None, typer.Option(help="Such as sm_90 or gfx942. Default: the current GPU's.")
    ] = None,
    jobs: Annotated[
        int | None, typer.Option(min=1, help="Compiles at a time. Default: one for each core.")
    ] = None,
) -> None:
    """Compile every kernel that calls of the given types can need. Needs no GPU."""
    outputs: list[str | None] = [*names_in(out_dtypes)] or [None]
    examples = [
        example_case(dtype, b_dtype, output, precision, scales, config)
        for dtype, output in product(names_in(dtypes or ["fp16,bf16"]), outputs)
    ]
    layouts = chosen("--layout", layouts, LAYOUTS)
    terms = [Epilogue(), *map(_parse_epilogue, names_in(epilogues))]
    device = _device(target)
    if isinstance(device, AmdDevice):
        _for_amd(device, examples, layouts, terms, jobs)
        return
    specs = []
    for example in examples:
        for epilogue in terms:  # refuses what gemm would refuse
            make_plan(replace(example, **epilogue._asdict()).problem(), device, example.config)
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
    _check_cache()
    count = compile_specs(specs, device.target, jobs)
    print(f"{count} kernels for {device.target} are in {cache.folder()}")


def _for_amd(
    device: Device, types: list[Case], layouts: list[str], terms: list[Epilogue], jobs: int | None
) -> None:
    cases = product(types, layouts, terms, amd_catalog.EXAMPLE_SIZES)
    problems = (
        replace(case, m=m, n=n, k=k, layout=layout, **epilogue._asdict()).problem()
        for case, layout, epilogue, (m, n, k) in cases
    )
    builds = amd_catalog.builds(problems, device)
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
