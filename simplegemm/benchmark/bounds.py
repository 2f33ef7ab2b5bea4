"""How far a correct sum of K products may be from the exact one, on each kind of hardware.

The bounds are statistical. They assume that the terms come in no special order, as in random data,
and then leave at least seven standard deviations. Worst-case bounds grow so fast with K that they
would pass TF32 for fp32.
"""

import math

from torch import Tensor

from ..core.dtypes import FP8, FP64, DType, Precision

TF32_ROUNDING = 2**-11
FP8_SUM_ROUNDING = 2**-14  # fp8 tensor cores keep 14 bits of a running sum
FP8_PROMOTED_TERMS = 128  # ... which moves to fp32 this often, unless precision is "fast"
TERMS_PER_STEP = 8  # at least, in the other tensor cores, which also cut each step's sum
FIXED_ROUNDINGS = 8  # that do not grow with K: short sums, and the split of fp16x3


def sum_error(dtype: DType, precision: str | None, k: int, total: Tensor, norm: Tensor) -> Tensor:
    """`total` is the size of each exact sum, and `norm` the root of its terms' squares."""
    unit = dtype.sum_type.rounding  # 0 for integers, whose sums are exact
    if dtype.sum_type == FP64:
        unit *= 2  # the reference rounds as often
    k *= 2 if dtype.is_complex else 1
    # Partial sums walk at random from 0 to the total, and each rounding is relative to one of them.
    peak = total + 4 * norm
    # Near 1 when all terms have one sign, and near 0 when their signs cancel.
    one_sidedness = (total / (norm * math.sqrt(k))).nan_to_num()

    def to_nearest(terms: int) -> float:
        return 2 * math.sqrt(terms) + FIXED_ROUNDINGS

    def truncated(terms: int) -> Tensor:
        """Tensor cores cut each term towards zero, so errors add up where the signs agree."""
        return to_nearest(terms) + terms * one_sidedness

    if dtype in FP8:
        terms = k if precision == Precision.FAST else min(k, FP8_PROMOTED_TERMS)
        return (FP8_SUM_ROUNDING * truncated(terms) + unit * to_nearest(k)) * peak
    if dtype.size == 2 or precision == Precision.TF32:
        error = unit * (truncated(k) + k / TERMS_PER_STEP) * peak
        # TF32 rounds both factors of each term first.
        return error + 3 * 2 * TF32_ROUNDING * norm if precision else error
    return unit * to_nearest(k) * peak
