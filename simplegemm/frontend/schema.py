"""Declares `torch.ops.simplegemm`. `custom_op` implements the ops, and `sharding` divides them."""

import re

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
_OF_GEMM, _OF_GEMM_INTO = f"{_FIRST}, {_LATER}", f"{_FIRST}, Scalar beta=0, {_LATER}"

library = torch.library.Library("simplegemm", "DEF")
library.define(f"gemm({_OF_GEMM}) -> Tensor")
library.define(f"gemm_into(Tensor(c!) c, {_OF_GEMM_INTO}) -> ()")
# With a gate, an epilogue or groups. `others` are in the order of `roles.ARRAYS`, from C on. It
# leaves C as it is, and returns the new one first.
library.define(
    "fused_gemm(Tensor a, Tensor b, Tensor?[] others, Scalar[] numbers, Scalar alpha, Scalar beta, "
    "str? activation, ScalarType? out_dtype, str? precision, str? config, bool batch_invariant, "
    "str? program, SymInt[]? weight) -> Tensor[]"
)

FUSED_GEMM = torch.ops.simplegemm.fused_gemm.default
GEMM, GEMM_INTO = torch.ops.simplegemm.gemm.default, torch.ops.simplegemm.gemm_into.default
# The arguments after A and B, which are those with a default.
NAMES, INTO_NAMES = (tuple(re.findall(r"(\w+)=", each)) for each in (_OF_GEMM, _OF_GEMM_INTO))
