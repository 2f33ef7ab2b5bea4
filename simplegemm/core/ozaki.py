"""The numbers of Ozaki, Uchino and Imamura's scheme II, which makes fp64 products of int8 ones.

Each row is scaled by a power of two and rounded to integers. Their product is found modulo small
coprime numbers, and the Chinese remainder theorem rebuilds it exactly. So the sum adds no error,
and the rounding of the rows adds about 2^-59 of the product of their norms.

That is too much if the large entries of one row meet only small ones in the other. A row's *spread*
is the mean number of bits by which its entries lie below its root mean square. If the spreads of
two rows add up to MAX_SPREAD or less, then sum(|a| |b|) >= 2^-MAX_SPREAD norm(a) norm(b), in any
order of their entries. That follows from x y >= t (1 + ln(x y / t)), with t = 2^-MAX_SPREAD. The
error is then about that of fp64's own sum. All other rows are left to the native kernel.
"""

import math

MODULI = (256, 255, 253, 251, 247, 241, 239, 233, 229, 227, 223, 217, 211, 199, 197)
PRODUCT = math.prod(MODULI)  # 2^117.8
# x is congruent to the sum of (x * inverse % modulus) * (PRODUCT // modulus) over the moduli.
INVERSES = tuple(pow(PRODUCT // each, -1, each) for each in MODULI)

# Of a scaled row. By Cauchy-Schwarz no sum then comes near PRODUCT / 2, where it would wrap.
MAX_SQUARED_NORM = 0.49 * PRODUCT
MAX_K = 2**15  # of one int8 product, whose sums then stay under 2^31
# Of a row as given. No scale or product can then overflow or be subnormal.
SQUARED_NORM_RANGE = (2.0**-900, 2.0**900)

MAX_SPREAD = 5
# What one entry, even a zero, adds at most. The inequality needs MAX_SPREAD + log2(e) or more.
MAX_BITS_BELOW = 6.5
