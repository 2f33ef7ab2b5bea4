"""`gemm` as PyTorch ops, for torch.compile, torch.export and tensor subclasses.

A plain eager call skips them, because the dispatcher would double its host time.
"""

import sys
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from .. import configs
from ..core import private_torch
from ..core.program import Program
from ..core.roles import ARRAYS, ROLES, VECTORS
from . import eager, fused, operands, packed
from .operands import Options
from .schema import FUSED_GEMM, GEMM, GEMM_INTO, INTO_NAMES, NAMES, library

_parse = cache(configs.parse)


def is_needed(given: tuple) -> bool:
    """Whether a subclass or a dispatch mode must see the call: DTensor or a tracer, for example."""
    tensors = [each for each in given if each is not None]
    if not all(isinstance(each, Tensor) and not each.is_nested for each in tensors):
        return False
    is_watched = private_torch.count_dispatch_modes() > 0 or torch.jit.is_tracing()
    return is_watched or any(
        type(each).__torch_dispatch__ is not Tensor.__torch_dispatch__ for each in tensors
    )


# Dynamo would otherwise walk `sys.modules` while its own imports add to it.
@private_torch.runs_while_tracing
def load_sharding() -> None:
    if "torch.distributed.tensor" in sys.modules:  # importing it for everyone would take a second
        from . import sharding  # noqa: F401


def call(
    arrays: tuple, alpha: complex, beta: complex, options: Options, numbers: Sequence = ()
) -> Any:
    load_sharding()
    # The op has derivatives, for `linear`. As in an eager call, `gemm` records none.
    a, b, old_c, *vectors = (each.detach() if isinstance(each, Tensor) else each for each in arrays)
    c, out_dtype, config = arrays[2], options.out_dtype, options.config
    operands.check_config(config)
    operands.check_beta(c, options.reads_c)
    out_dtype = None if out_dtype is None else operands.as_torch_dtype(out_dtype)
    config = None if config is None else repr(config)
    given = options._replace(out_dtype=out_dtype, config=config)
    if len(arrays) > len(ROLES):
        first, *others = FUSED_GEMM(a, b, [old_c, *vectors], numbers, alpha, beta, *given[2:])
        if c is not None:
            with torch.no_grad():
                first = c.copy_(first)
        return (first, *others) if options.program and "; tuple " in options.program else first
    named = dict(zip((*VECTORS, *Options._fields), (*vectors, *given), strict=True))
    named |= {"alpha": alpha, "beta": beta}
    if c is None:
        return GEMM(a, b, *[named[name] for name in NAMES])
    GEMM_INTO(c, a, b, *[named[name] for name in INTO_NAMES])
    return c


def _run(names: tuple[str, ...], c: Tensor | None, a: Tensor, b: Tensor, *others: Any) -> Any:
    get = dict(zip(names, others, strict=False)).get  # the dispatcher drops trailing defaults
    arrays = (a, b, c, *map(get, VECTORS))
    alpha = operands.check_scalar("alpha", get("alpha", 1))
    beta = operands.check_scalar("beta", get("beta", 0))
    config = _parse(get("config")) if get("config") else None
    terms = (get("activation"), get("out_dtype"), get("precision"))
    options = Options(alpha != 0, beta != 0, *terms, config, get("batch_invariant", False))
    return eager.launch(arrays, alpha, beta, options)


def _run_fused(
    a: Tensor, b: Tensor, others: list, numbers: list, alpha: Any, beta: Any, *terms: Any
) -> list[Tensor]:
    options = Options(alpha != 0, beta != 0, *terms)
    config, weight = options.config and _parse(options.config), options.weight
    options = options._replace(config=config, weight=weight and tuple(weight))
    c = None if others[0] is None else others[0].clone(memory_format=torch.contiguous_format)
    scalars = float(alpha), float(beta)
    results = eager.launch((a, b, c, *others[1:]), *scalars, options, list(map(float, numbers)))
    return list(results) if isinstance(results, tuple) else [results]


def _run_into(*arguments: Any) -> None:
    _run(INTO_NAMES, *arguments)


library.impl("gemm", partial(_run, NAMES, None), "CompositeExplicitAutograd")
library.impl("fused_gemm", _run_fused, "CompositeExplicitAutograd")
library.impl("gemm_into", _run_into, "CompositeExplicitAutograd")
library.impl("gemm_into", torch.library.fallthrough_kernel, "Autograd")


@torch.library.register_fake("simplegemm::gemm", lib=library)
def _new_c(a: Tensor, b: Tensor, *others: Any) -> Tensor:
    options = dict(zip(NAMES, others, strict=False))
    is_scaled = operands.has_scales(options)
    output = operands.output_type(a, b, None, options.get("out_dtype"), is_scaled)
    operands.check_shapes(a, b)
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return a.new_empty((*batch, a.shape[-2], b.shape[-2]), dtype=output.torch)


@torch.library.register_fake("simplegemm::fused_gemm", lib=library)
def _new_results(a: Tensor, b: Tensor, others: list, numbers: list, *terms: Any) -> list[Tensor]:
    options = Options(*terms)  # alpha and beta stand in for the first two, which are not used
    b = packed.stand_in(a, b, options.weight) if options.weight else b
    tensors = {name: x for name, x in zip(ARRAYS, (a, b, *others), strict=False) if x is not None}
    program = Program(options.program) if options.program else None
    operands.check_shapes(a, b)
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if (ends := tensors.get("groups")) is not None:
        batch = ends.shape if fused.check_groups(a, b, ends) == "k" else torch.Size()
    types = fused.result_types(tensors, options.out_dtype, program)
    return [a.new_empty((*batch, a.shape[-2], b.shape[-2]), dtype=each.torch) for each in types]


@torch.library.register_fake("simplegemm::gemm_into", lib=library)
def _nothing_new(*arguments: Any) -> None:
    return None
