"""Seeded draws of the shapes that users have. Fit on some seeds, and publish a fresh one."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from random import Random

from ..core.dtypes import BF16, C64, C128, E4M3, FP16, FP32, FP64, INT8
from ..core.problem import round_up
from .cases import LAYOUTS, Case
from .models import MODELS, Layer

Shape = tuple[int, int, int, str]  # M, N, K and the layout

DEFAULT_COUNT = 24
GPU_COUNTS = (1, 2, 4, 8)
MAX_ELEMENTS = 2**30  # of A, B and C; a larger shape is drawn again, so that any card runs them all

ANY = "any"  # the population that draws its own types and batches
ANY_KINDS = (*((x, None) for x in (FP16, BF16, E4M3, INT8, FP32, FP64, C64, C128)), (FP32, "tf32"))
ANY_SIZE, ANY_BYTES, ANY_FLOPS = 2**20, 2**29, 10**11  # at most


def draw(name: str, seed: int, count: int = DEFAULT_COUNT, like: Case | None = None) -> list[Case]:
    """Cases in bf16, or with the types of `like`. A longer draw starts with a shorter one."""
    generator = Random(f"{name} {seed}")
    if name == ANY:
        cases = iter(lambda: _any(generator), None)
        small = (x for x in cases if x.bytes <= ANY_BYTES and x.flops <= ANY_FLOPS)
        return [
            replace(each, config=like.config if like else None) for each in islice(small, count)
        ]
    shapes = iter(lambda: POPULATIONS[name](generator), None)
    fitting = (shape for shape in shapes if _elements(shape) <= MAX_ELEMENTS)
    return [
        replace(like or Case(BF16, 1, 1, 1), m=m, n=n, k=k, layout=layout, group=name)
        for m, n, k, layout in islice(fitting, count)
    ]


def _decode(generator: Random) -> Shape:
    n, k, _ = _layer(generator)
    return log_uniform(generator, 1, 64), n, k, "kk"


def _serve(generator: Random) -> Shape:
    n, k, _ = _layer(generator)
    return log_uniform(generator, 65, 2048), n, k, "kk"


def _train(generator: Random) -> Shape:
    outputs, inputs, _ = _layer(generator)
    tokens = log_uniform(generator, 2048, 16384, step=generator.choice((1, 1024)))
    forward = tokens, outputs, inputs, "kk"
    input_gradient = tokens, inputs, outputs, "kn"
    weight_gradient = outputs, inputs, tokens, "mn"
    return generator.choice((forward, input_gradient, weight_gradient))


def _random(generator: Random) -> Shape:
    m, n, k = (log_uniform(generator, 256, 12288, step=8) for _ in range(3))
    return m, n, k, generator.choice(LAYOUTS)


def _any(generator: Random) -> Case:
    dtype, precision = generator.choice(ANY_KINDS)
    while True:
        batch, m, n, k = (log_uniform(generator, 1, ANY_SIZE) for _ in range(4))
        if dtype.size == 1:  # as PyTorch's 8-bit calls need, or there would be no peer
            batch, m, n, k = 1, m + 16, round_up(n, 16), round_up(k, 16)
        if batch * _elements((m, n, k, "")) * dtype.size <= ANY_BYTES:
            layout = generator.choice(LAYOUTS)
            return Case(dtype, m, n, k, batch, layout, group=ANY, precision=precision)


POPULATIONS: dict[str, Callable[[Random], Shape]] = {
    "decode": _decode,
    "serve": _serve,
    "train": _train,
    "random": _random,
}


def _layer(generator: Random) -> Layer:
    model = generator.choice(list(MODELS.values()))
    return generator.choice(model).on_one_of(generator.choice(GPU_COUNTS))


def log_uniform(generator: Random, low: int, high: int, step: int = 1) -> int:
    return step * round(math.exp(generator.uniform(math.log(low), math.log(high))) / step)


def _elements(shape: Shape) -> int:
    m, n, k, _ = shape
    return (m + n) * k + m * n
