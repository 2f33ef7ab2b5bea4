"""`gemm` as two PyTorch ops, for torch.compile, torch.export and tensor subclasses.

A plain eager call skips them, because the dispatcher would double its host time.
"""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .. import configs
from . import operands

# DTensor tells its cached decisions apart by the arguments from `out_dtype` on.
_ARGUMENTS = (
    "Tensor a, Tensor b, ScalarType? out_dtype=None, Tensor? bias=None, Tensor? scale_a=None, "
    "Tensor? scale_b=None, str? activation=None, str? precision=None, str? config=None, "
    "Scalar alpha=1"
)
_library = torch.library.Library("simplegemm", "DEF")
_library.define(f"gemm({_ARGUMENTS}) -> Tensor")
_library.define(f"gemm_into(Tensor(c!) c, {_ARGUMENTS}, Scalar beta=0) -> ()")
NAMES = tuple(each.name for each in torch.ops.simplegemm.gemm_into.default._schema.arguments)[3:]


def is_needed(given: tuple) -> bool:
    """Whether a subclass or a dispatch mode must see the call: DTensor or a tracer, for example."""
    tensors = [each for each in given if each is not None]
    if not all(isinstance(each, Tensor) and not each.is_nested for each in tensors):
        return False
    is_watched = torch._C._len_torch_dispatch_stack() > 0 or torch.jit.is_tracing()
    return is_watched or any(
        type(each).__torch_dispatch__ is not Tensor.__torch_dispatch__ for each in tensors
    )


def load_sharding() -> None:
    if "torch.distributed.tensor" in sys.modules:  # importing it for everyone would take a second
        from . import sharding  # noqa: F401


def call(
    given: tuple,
    alpha: complex,
    beta: complex,
    activation: Any,
    out_dtype: Any,
    precision: Any,
    config: Any,
) -> Tensor:
    load_sharding()
    # The op has derivatives, for `linear`. As in an eager call, `gemm` records none.
    a, b, _, *terms = (each.detach() if isinstance(each, Tensor) else each for each in given)
    c = given[2]
    operands.check_config(config)
    operands.check_beta(c, beta != 0)
    dtype = None if out_dtype is None else operands.as_torch_dtype(out_dtype)
    text = None if config is None else repr(config)
    arguments = (a, b, dtype, *terms, activation, precision, text, alpha)
    if c is None:
        return torch.ops.simplegemm.gemm.default(*arguments)
    torch.ops.simplegemm.gemm_into.default(c, *arguments, beta)
    return c


def implement_with(gemm: Callable[..., Tensor]) -> None:
    parse = cache(configs.parse)

    def run(c: Tensor | None, a: Tensor, b: Tensor, *others: Any) -> Tensor:
        options = dict(zip(NAMES, others, strict=False))  # the dispatcher drops trailing defaults
        if options.get("config"):
            options["config"] = parse(options["config"])
        return gemm(a, b, c, **options)

    def run_into(*arguments: Any) -> None:
        run(*arguments)

    _library.impl("gemm", lambda *arguments: run(None, *arguments), "CompositeExplicitAutograd")
    _library.impl("gemm_into", run_into, "CompositeExplicitAutograd")
    _library.impl("gemm_into", torch.library.fallthrough_kernel, "Autograd")


@torch.library.register_fake("simplegemm::gemm", lib=_library)
def _new_c(a: Tensor, b: Tensor, *others: Any) -> Tensor:
    options = dict(zip(NAMES, others, strict=False))
    is_scaled = options.get("scale_a") is not None or options.get("scale_b") is not None
    output = operands.output_type(a, b, None, options.get("out_dtype"), is_scaled)
    operands.check_shapes(a, b)
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return a.new_empty((*batch, a.shape[-2], b.shape[-2]), dtype=output.torch)


@torch.library.register_fake("simplegemm::gemm_into", lib=_library)
def _nothing_new(*arguments: Any) -> None:
    return None
