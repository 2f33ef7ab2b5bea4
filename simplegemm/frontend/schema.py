"""Declares `torch.ops.simplegemm`. `custom_op` implements the ops, and `sharding` divides them."""

import torch

from ..core.roles import VECTORS

# Callers and saved programs pass these by position, so a new argument goes at the end. DTensor
# tells its cached decisions apart by the arguments from `out_dtype` on.
_FIRST = (
    "Tensor a, Tensor b, ScalarType? out_dtype=None, Tensor? bias=None, Tensor? scale_a=None, "
    "Tensor? scale_b=None, str? activation=None, str? precision=None, str? config=None, "
    "Scalar alpha=1"
)
_LATER = ", ".join(["bool batch_invariant=False", *(f"Tensor? {x}=None" for x in VECTORS[3:])])

library = torch.library.Library("simplegemm", "DEF")
library.define(f"gemm({_FIRST}, {_LATER}) -> Tensor")
library.define(f"gemm_into(Tensor(c!) c, {_FIRST}, Scalar beta=0, {_LATER}) -> ()")

GEMM, GEMM_INTO = torch.ops.simplegemm.gemm.default, torch.ops.simplegemm.gemm_into.default
# The arguments after A and B.
NAMES = tuple(each.name for each in GEMM._schema.arguments)[2:]
INTO_NAMES = tuple(each.name for each in GEMM_INTO._schema.arguments)[3:]
