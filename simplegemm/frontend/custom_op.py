"""`gemm` as two PyTorch ops, for torch.compile, torch.export and tensor subclasses.

A plain eager call skips them, because the dispatcher would double its host time.
"""

import sys
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from .. import configs
from ..core import private_torch
from ..core.roles import VECTORS
from . import calls, eager, operands
from .operands import Options
from .schema import GEMM, GEMM_INTO, INTO_NAMES, NAMES, library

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


def load_sharding() -> None:
    if "torch.distributed.tensor" in sys.modules:  # importing it for everyone would take a second
        from . import sharding  # noqa: F401


def call(arrays: tuple, alpha: complex, beta: complex, options: Options) -> Tensor:
    load_sharding()
    # The op has derivatives, for `linear`. As in an eager call, `gemm` records none.
    a, b, _, *vectors = (each.detach() if isinstance(each, Tensor) else each for each in arrays)
    c, out_dtype, config = arrays[2], options.out_dtype, options.config
    operands.check_config(config)
    operands.check_beta(c, options.reads_c)
    given = {
        **dict(zip(VECTORS, vectors, strict=True)),
        "out_dtype": None if out_dtype is None else operands.as_torch_dtype(out_dtype),
        "activation": options.activation,
        "precision": options.precision,
        "config": None if config is None else repr(config),
        "batch_invariant": options.batch_invariant,
        "alpha": alpha,
        "beta": beta,
    }
    if c is None:
        return GEMM(a, b, *[given[name] for name in NAMES])
    GEMM_INTO(c, a, b, *[given[name] for name in INTO_NAMES])
    return c


def _run(names: tuple[str, ...], c: Tensor | None, a: Tensor, b: Tensor, *others: Any) -> Any:
    get = dict(zip(names, others, strict=False)).get  # the dispatcher drops trailing defaults
    arrays = (a, b, c, *map(get, VECTORS))
    alpha = operands.check_scalar("alpha", get("alpha", 1))
    beta = operands.check_scalar("beta", get("beta", 0))
    config = _parse(get("config")) if get("config") else None
    terms = (get("activation"), get("out_dtype"), get("precision"))
    options = (alpha != 0, beta != 0, *terms, config, get("batch_invariant", False))
    result = calls.repeat(arrays, alpha, beta, options)
    return eager.run(arrays, alpha, beta, Options._make(options)) if result is None else result


def _run_into(*arguments: Any) -> None:
    _run(INTO_NAMES, *arguments)


library.impl("gemm", partial(_run, NAMES, None), "CompositeExplicitAutograd")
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


@torch.library.register_fake("simplegemm::gemm_into", lib=library)
def _nothing_new(*arguments: Any) -> None:
    return None
