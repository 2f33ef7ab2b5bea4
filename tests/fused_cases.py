"""Gates, epilogues and groups beside float64, for any device. `place` moves a tensor to it."""

import random
from itertools import pairwise

import torch
from torch.nn import functional as F

import simplegemm

ACTIVATIONS = {
    None: lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
}
# fp32 operations in a row, each within a few units in the last place.
ARITHMETIC_ERROR = 2**-18
UNARY = (
    *(torch.neg, torch.abs, torch.tanh, torch.sigmoid, torch.erf, torch.sin, torch.cos, F.relu),
    *(F.gelu, F.silu, F.elu, F.selu, F.softplus, F.mish, F.hardswish, F.logsigmoid, F.leaky_relu),
    lambda x: torch.exp(x.clamp(-4, 2)),
    lambda x: torch.log(1 + x * x),
    lambda x: torch.rsqrt(x.square() + 0.5),
    lambda x: (x.abs() + 1) ** 0.3,
    lambda x: 2 ** x.tanh(),
)
BINARY = (
    *(torch.add, torch.sub, torch.mul, torch.minimum, torch.maximum),
    lambda x, y: x / (1 + y.abs()),
    lambda x, y: torch.where((x > y) & ~(x != x), x, y),
)


def random_expression(seed, arguments, steps=6):
    """It is continuous, so a small error in x stays small."""

    def function(x, *others):
        draw, values = random.Random(seed), [x, *others[:arguments]]
        for _ in range(steps):
            if draw.random() < 0.5:
                values.append(draw.choice(UNARY)(values[-1] + draw.choice(values)))
            else:
                values.append(draw.choice(BINARY)(values[-1] * 0.5 + x, draw.choice(values) + x))
        return values[-1]

    return function


def normal(*shape, dtype=torch.bfloat16, scale=1.0, major="k"):
    if major != "k":
        return normal(*shape[:-2], shape[-1], shape[-2], dtype=dtype, scale=scale).mT
    if dtype == torch.int8:
        return torch.randint(-8, 8, shape, dtype=dtype)
    return (torch.randn(shape, dtype=torch.float64) * scale).to(dtype)


def product(a, b, alpha=1, bias=None, scale_a=None, scale_b=None, precision=None):
    """In float64, and a bound on the error of a kernel's sums."""
    unit = {torch.float64: 2**-52, torch.float8_e4m3fn: 2**-13}.get(a.dtype, 2**-23)
    rounded = {"tf32": 2**-10, "fp16x3": 2**-21}.get(precision, 0)
    a, b = (x.double() * (1 if s is None else s.double()) for x, s in ((a, scale_a), (b, scale_b)))
    bias = 0 if bias is None else bias.double()
    size = abs(alpha) * a.abs() @ b.abs().mT + abs(bias)
    return alpha * a @ b.mT + bias, size * (unit * (a.shape[-1] ** 0.5 + 4) + rounded)


def expected(a, b, *, gate=None, epilogue=None, epilogue_args=(), activation=None, **terms):
    """Each result in float64, and how far the error of the sums can move it."""
    shared = {name: terms[name] for name in ("alpha", "scale_a", "precision") if name in terms}
    scale = terms.get("scale_b")
    x, dx = product(a, b, bias=terms.get("bias"), scale_b=scale, **shared)
    g, dg = x, dx
    if gate is not None:
        scale = terms.get("scale_gate", scale)
        g, dg = product(a, gate, bias=terms.get("gate_bias"), scale_b=scale, **shared)
    if beta := terms.get("beta"):
        x, dx = x + beta * terms["C"].double(), dx + 2**-23 * abs(beta * terms["C"].double())
    wide = [each.double() if _is_float(each) else torch.as_tensor(each) for each in epilogue_args]
    takes_gate = epilogue is not None and "gate" in epilogue.__code__.co_varnames

    def results(x, g):
        if takes_gate:
            values = epilogue(x, *wide, gate=g)
        else:
            x = ACTIVATIONS[activation](x) if gate is None else ACTIVATIONS[activation](g) * x
            values = epilogue(x, *wide) if epilogue else x
        values = values if isinstance(values, tuple) else (values,)
        return torch.stack([each.double().expand_as(x) for each in values])

    exact = results(x, g)
    moved = [results(x + i * dx, g + j * dg) - exact for i in (-1, 1) for j in (-1, 1)]
    unit = 2**-46 if a.dtype == torch.float64 else ARITHMETIC_ERROR
    return exact, torch.stack(moved).abs().amax(0) + unit * (1 + exact.abs() + x.abs())


def _is_float(each):
    return isinstance(each, torch.Tensor) and each.dtype != torch.bool


def assert_close(result, exact, slack):
    limits = torch.finfo(result.dtype)
    bound = slack + (exact.abs() + slack) * limits.eps / 2 + limits.smallest_normal * limits.eps
    error = (result.cpu().double() - exact).abs()
    wrong = ~(error <= bound)
    assert not wrong.any(), f"{int(wrong.sum())} of {wrong.numel()}, from {wrong.nonzero()[0]}"


def _placed(place, value):
    if isinstance(value, tuple):
        return tuple(_placed(place, each) for each in value)
    return place(value) if isinstance(value, torch.Tensor) else value


def run(place, a, b, **options):
    results = simplegemm.gemm(
        place(a), place(b), **{name: _placed(place, each) for name, each in options.items()}
    )
    return results if isinstance(results, tuple) else (results,)


def check(place, a, b, **options):
    exact, slack = expected(a, b, **options)
    results = run(place, a, b, **options)
    assert len(results) == len(exact)
    for each in zip(results, exact, slack, strict=True):
        assert_close(*each)
    return results


def check_groups(place, a, b, ends, **options):
    """C is poisoned, and must stay so where no group is."""
    along_k, size = b.ndim == 2, a.shape[b.ndim == 2]
    shape = (*[len(ends)] * along_k, len(a), b.shape[-2])
    dtype = options.pop("out_dtype", a.dtype if a.dtype.itemsize > 1 else torch.bfloat16)
    old = normal(*shape, dtype=dtype) if options.get("beta") else torch.full(shape, torch.nan)
    old = old.to(dtype)
    groups = torch.tensor(ends, dtype=torch.int32)
    results = run(place, a, b, C=old.clone(), groups=groups, **options)
    edges = [0, *groups.clamp(0, size).cummax(0).values.tolist()]
    for group, (begin, end) in enumerate(pairwise(edges)):
        rows = group if along_k else slice(begin, end)
        own = dict(options, C=old[rows])
        for name, dimensions in (("bias", 1), ("gate_bias", 1), ("gate", 2), ("scale_b", 2)):
            if name in own and own[name].ndim > dimensions:
                own[name] = own[name][group]
        for name in {"scale_gate", "scale_a"} & own.keys():
            own[name] = own[name][rows if name == "scale_a" else group]
        own["epilogue_args"] = tuple(
            each[rows] if getattr(each, "ndim", 0) == len(shape) else each
            for each in own.get("epilogue_args", ())
        )
        pair = (a[:, begin:end], b[:, begin:end]) if along_k else (a[rows], b[group])
        for result, *reference in zip(results, *expected(*pair, **own), strict=True):
            assert_close(result[rows], *reference)
    if not along_k:
        rest = results[0][edges[-1] :].cpu()
        torch.testing.assert_close(rest, old[edges[-1] :], rtol=0, atol=0, equal_nan=True)
