"""Seeded random problems. A recipe fixes what a kernel is compiled for, and each draw the rest."""

import math
import random
from dataclasses import replace

import torch

import simplegemm
from simplegemm.benchmark.cases import LAYOUTS
from simplegemm.core import dtypes
from simplegemm.core.problem import ACTIVATIONS
from simplegemm.kernels.interface import GemmSpec

from . import harness
from .harness import KINDS, Kind, embedded, random_scale

KERNELS_PER_RECIPE = 2
RARE_KINDS = (
    Kind(dtypes.E4M3, "fast"),
    Kind(dtypes.E4M3, None, dtypes.E5M2),
    Kind(dtypes.E5M2),
    Kind(dtypes.C64, "tf32"),
    Kind(dtypes.C64, "fp16x3"),
)


class Recipe:
    def __init__(self, seed):
        self.dice = dice = random.Random(seed)
        families = [family() for family in harness.FAMILIES if harness.runs_here(family)]
        kinds = (*KINDS, *KINDS[:2], *RARE_KINDS)
        offered = [kind for kind in kinds if harness.supports(families[0], *kind[:2])]
        self.kind = kind = offered[seed % len(offered)]
        able = [family for family in families if harness.supports(family, *kind[:2])]
        self.family = dice.choice([able[0], *able])
        outputs = [dtypes.BY_NAME[name] for name in kind.dtype.outputs]
        self.output = dice.choice(
            [each for each in outputs if harness.supports(self.family, kind.dtype, output=each)]
        )
        self.layout = dice.choice(LAYOUTS)
        self.variants = self._variants()
        self.terms = self._terms()
        self.aligned_c = dice.random() < 0.5
        self.kernels = set()

    def problems(self):
        """Arguments of `checked_gemm`, without those that would need one kernel too many."""
        while True:
            arguments = self._draw()
            if not harness.fits_in_registers(**arguments):
                continue
            steps = simplegemm.plan(**_for_gemm(arguments)).steps
            specs = {getattr(step, "spec", None) for step in steps}
            kernels = self.kernels | {spec for spec in specs if isinstance(spec, GemmSpec)}
            if len(kernels) <= KERNELS_PER_RECIPE:
                self.kernels = kernels
                yield arguments

    def _variants(self):
        """One kernel, with its splits of K."""
        if torch.version.hip:  # its instances each take only some alignments
            return [self.family]
        found = harness.candidates(self.family, self.kind, 64, 64, 2048, self.layout)
        kernels = {each.compiled for each in found if _takes_any_problem(each)}
        kernel = self.dice.choice(sorted(kernels, key=repr))
        return [each for each in found if each.compiled == kernel and each.split_k <= 6]

    def _terms(self):
        names = ["beta"]
        if self.output != dtypes.INT32:
            names += ["bias"]
            if not self.output.is_complex:
                names += ["activation", "scales"]
        terms = {name: self.dice.random() < 0.4 for name in names}
        return terms | {"activation": terms.get("activation") and self.dice.choice(ACTIVATIONS)}

    def _draw(self):
        dice, kind = self.dice, self.kind
        config = dice.choice(self.variants)
        config = replace(config, split_k=dice.choice([1, config.split_k]))
        is_fixed = config.partition.is_persistent and not config.splits_through_workspace
        terms = self.terms if is_fixed else self._terms()
        step = dice.choice([1, 16])
        most = 300 if config.splits_through_workspace else dice.choice([100, 300, 300, 2000])
        m, k = self._size(most, step), self._size(3000, step)
        n = self._size(most, 16 if is_fixed and self.aligned_c else step)
        depth = dice.choice([0, 0, 1, 1] + [2, 3] * (not config.splits_through_workspace))
        batch = [dice.randint(1, 4) for _ in range(depth if most <= 300 else 0)]
        of_a, of_b = ([dice.choice([size, size, 1]) for size in batch] for _ in "ab")
        batch = torch.broadcast_shapes(of_a, of_b)
        row_major_c = dice.random() < 0.8
        a = self._matrix((*of_a, m, k), kind.dtype, self.layout[0] == "k")
        b = self._matrix((*of_b, n, k), kind.b_dtype or kind.dtype, self.layout[1] == "k")
        c = self._matrix((*batch, m, n), self.output, row_major_c)
        arguments = {"a": a, "b": b, "c": c, "config": config, "precision": kind.precision}
        arguments["alpha"] = dice.choice([1, self._coefficient()])
        if terms["beta"]:
            arguments["beta"] = self._coefficient()
        if terms.get("bias"):
            bias = harness.random(1, n, dtype=dice.choice(dtypes.biases_for(self.output)))
            arguments["bias"] = embedded(bias, offset=dice.randrange(3), step=dice.randint(1, 2))[0]
        if terms.get("scales"):
            arguments["scale_a"], arguments["scale_b"] = self._scale(of_a, m), self._scale(of_b, n)
        return arguments | {"activation": terms["activation"] or None}

    def _size(self, most, step):
        dice = self.dice
        if dice.random() < 0.02:
            return 0
        if dice.random() < 0.25:  # beside a tile's edge
            size = min(dice.choice([16, 64, 128, 192, 256]), most) + dice.randint(-1, 1)
        else:
            size = dice.choice([dice.randint(1, most), round(most ** dice.random())])
        return step * math.ceil(size / step)

    def _matrix(self, shape, dtype, row_major):
        dice = self.dice
        aligning = -shape[-1 if row_major else -2] % 16
        view = dice.choice(
            [
                {},
                {"pad": aligning},
                {"pad": aligning + 16, "offset": 16},
                {"pad": dice.randrange(9), "offset": dice.randrange(9)},
                {"step": dice.randint(1, 3), "offset": dice.randrange(2)},
            ]
        )
        tensor = embedded(harness.random(*shape, dtype=dtype), row_major=row_major, **view)
        return tensor.conj() if dice.random() < 0.3 else tensor

    def _coefficient(self):
        if self.output == dtypes.INT32:
            return self.dice.choice([-3, -1, 2, 5])
        parts = self.dice.uniform(-2, 2), self.dice.uniform(-2, 2)
        return complex(*parts) if self.output.is_complex else parts[0]

    def _scale(self, batch, rows):
        shape = self.dice.choice([(1, 1), (rows, 1), (*batch, rows, 1)])
        return embedded(random_scale(*shape, dtype=self.kind.dtype), pad=self.dice.randrange(2))


def _for_gemm(arguments):
    return {name.upper() if len(name) == 1 else name: value for name, value in arguments.items()}


def _takes_any_problem(config):
    return not (getattr(config, "unaligned_loads", False) or config.partition.transposes)
