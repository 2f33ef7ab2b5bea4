"""Plans and runs a GEMM on CPU tensors, with the emulator in the GPU's place."""

import torch

from simplegemm import hip
from simplegemm.benchmark.check import check, poison
from simplegemm.core.device import AmdDevice
from simplegemm.core.roles import BUFFERS
from simplegemm.frontend import operands

STREAM = 0x7F00_1234_5678  # wider than 32 bits, as a real one is


def device(target, compute_units=8):
    """Few compute units by default, so that problems small enough to emulate fill the GPU."""
    return AmdDevice.of(f"emulated {target}", target, compute_units, l2_bytes=0)


def describe(a, b, c, bias=None, alpha=1, beta=0, activation=None, scales=(None, None), **options):
    options |= {"reads_product": alpha != 0, "reads_c": beta != 0, "activation": activation}
    return operands.describe(a, b, c, bias, *scales, out_dtype=None, **options)


def span(tensor):
    """The address of the first element, and the bytes up to the end of the last."""
    last = sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return tensor.data_ptr(), (last + 1) * tensor.element_size() * bool(tensor.numel())


def launch(gpu, target, plan, tensors, alpha, beta):
    workspace = torch.full((plan.workspace_bytes,), 0xFF, dtype=torch.uint8)
    tensors = [*tensors, *[None] * (len(BUFFERS) - 1 - len(tensors)), workspace]
    gpu.power_on(f"{target}:sramecc+:xnack-")
    gpu.ranges += [span(tensor) for tensor in tensors if tensor is not None]
    try:
        plan.bind()(
            [0 if each is None else each.data_ptr() for each in tensors], alpha, beta, STREAM
        )
    except RuntimeError as error:
        raise gpu.failure or error from None
    assert {each.stream for each in gpu.launched} == {STREAM}


def run(
    gpu,
    target,
    a,
    b,
    c,
    bias=None,
    alpha=1,
    beta=0,
    activation=None,
    scales=(None, None),
    config=None,
    edit=None,
    **options,
):
    """Check the result against float64, and return the plan. `edit` may damage the plan first."""
    problem = describe(a, b, c, bias, alpha, beta, activation, scales, **options)
    plan = hip.make_plan(problem, device(target), config)
    old_c = c.clone() if beta else None
    if not beta:
        poison(c)
    launch(gpu, target, edit(plan) if edit else plan, (a, b, c, bias, *scales), alpha, beta)
    if not alpha:
        a, b = a[..., :0], b[..., :0]
    terms = {"bias": bias, "activation": activation, "scale_a": scales[0], "scale_b": scales[1]}
    check(c, a, b, alpha=alpha, beta=beta, old_c=old_c, **terms)
    return plan


def functions(plan):
    return [step.function for step in plan.steps]
