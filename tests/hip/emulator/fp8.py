"""What a byte means to the fp8 instructions. The same opcode reads another encoding on each GPU.

Written from the encodings' definitions, not with PyTorch, which gives the tests their reference.
"""

from functools import cache

import numpy as np


@cache
def values(target, type_name):
    """The value of each of the 256 bytes, as "fp8" (e4m3) or "bf8" (e5m2)."""
    is_fnuz = {"gfx942": True, "gfx950": False}[target]
    fraction_bits, bias = {"fp8": (3, 7), "bf8": (2, 15)}[type_name]
    exponent, fraction = np.divmod(np.arange(128), 2**fraction_bits)
    significand = (exponent > 0) + fraction / 2**fraction_bits
    positive = np.ldexp(significand, np.maximum(exponent, 1) - bias - is_fnuz)
    if not is_fnuz and type_name == "fp8":
        positive[-1] = np.nan
    elif not is_fnuz:
        positive[-4:] = np.inf, np.nan, np.nan, np.nan
    table = np.concatenate([positive, -positive]).astype(np.float32)
    if is_fnuz:
        table[0x80] = np.nan  # in place of negative zero
    return table
