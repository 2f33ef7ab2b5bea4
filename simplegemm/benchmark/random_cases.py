"""Seeded random problems of the kinds that models run, for testing the cost model."""

import math
import random
from dataclasses import replace
from itertools import cycle, islice
from typing import NamedTuple

from .cases import LAYOUTS, Case
from .populations import log_uniform

# Together these keep a launch under about 1.5 ms on an H100.
MAX_FLOPS = 8 * 10**11
WIDE_SLOWDOWN = 8  # of 32- and 64-bit types
MAX_BYTES = 2**30
UNALIGNED_SHARE = 0.2
LAYOUT_WEIGHTS = (6, 2, 1, 1)


class Ranges(NamedTuple):
    batch: tuple[int, int]
    m: tuple[int, int]
    n: tuple[int, int]
    k: tuple[int, int]


KINDS = {
    "decode": Ranges((1, 1), (1, 64), (1024, 32768), (1024, 16384)),
    "mid": Ranges((1, 1), (96, 4096), (256, 8192), (256, 16384)),
    "large": Ranges((1, 1), (2048, 16384), (2048, 16384), (1024, 16384)),
    "batched": Ranges((2, 1024), (32, 2048), (32, 2048), (32, 2048)),
}


def random_cases(count: int, seed: int, like: Case) -> list[Case]:
    """Other sizes and layouts of `like`. With one seed, a longer list starts with a shorter."""
    generator = random.Random(seed)
    kinds = cycle(("decode", "mid", "large", "mid", "batched"))
    return [_draw(kind, like, generator) for kind in islice(kinds, count)]


def _draw(kind: str, like: Case, generator: random.Random) -> Case:
    step = 1 if generator.random() < UNALIGNED_SHARE else generator.choice((8, 64, 128, 256))
    layout = generator.choices(LAYOUTS, LAYOUT_WEIGHTS)[0]
    if kind == "decode":
        layout = "k" + layout[1]  # tokens are rows
    while True:
        batch = log_uniform(generator, *KINDS[kind].batch)
        m, n, k = (
            log_uniform(generator, low, high, math.gcd(step, low)) for low, high in KINDS[kind][1:]
        )
        case = replace(like, m=m, n=n, k=k, batch=batch, layout=layout, group=kind)
        work = case.flops * (WIDE_SLOWDOWN if case.dtype.size > 2 else 1)
        if work <= MAX_FLOPS and case.bytes <= MAX_BYTES:
            return case
