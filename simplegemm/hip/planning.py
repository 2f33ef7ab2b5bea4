"""Picks an instance, and lists the launches that a problem needs on an AMD GPU."""

from ..configs import Config
from ..configs.gfx import Gfx, family_of, fewest_splits
from ..core.complex import in_parts, real_product, with_smaller_b
from ..core.device import Device
from ..core.dtypes import Precision
from ..core.plans import Plan
from ..core.problem import Problem
from ..core.rewrite import merge_batches, peel_batches, with_row_major_c
from ..core.workspace import Workspace
from .steps import Steps


def make_plan(problem: Problem, device: Device, config: Config | None) -> Plan:
    family = family_of(device)
    if not isinstance(config, Gfx | None):
        raise ValueError(
            f"config is {config}, but {device.name} is an AMD GPU; use None or {family}"
        )
    if problem.b.packing or problem.has_block_scales:
        reason = "PyTorch's operations dequantize it first, and a 16-bit product follows"
        return Plan(problem, device.name, None, reason)
    _check_supported(problem, device)
    if problem.is_empty:
        return Plan(problem, device.name, None, "C is empty")

    if problem.epilogue.program or problem.groups:
        reason = "it runs unfused: a product for each weight and group, then PyTorch's operations"
        return Plan(problem, device.name, None, reason)

    # A K that has to be split takes the launch's one batch dimension for its slices.
    inner, host_loop = peel_batches(merge_batches(problem), keep=int(fewest_splits(problem) <= 1))
    steps = Steps(device.target, Workspace())
    if problem.k == 0:
        config, reason = None, "there is nothing to multiply"
        steps.epilogue_alone(with_row_major_c(inner))
    else:
        multiply = _multiply_complex if problem.a.dtype.is_complex else _multiply
        config, reason = multiply(inner, device, config or family, steps)
    launches = tuple(steps.launches)
    return Plan(problem, device.name, config, reason, launches, steps.workspace.size, host_loop)


def choose(problem: Problem, device: Device, wanted: Gfx) -> tuple[Gfx, str]:
    """The first candidate that can run, and why it is the one."""
    refusals: list[str] = []
    for candidate in wanted.candidates(problem, device):
        refusal = candidate.why_not(problem, device)
        if refusal is None:
            first = "it was asked for" if wanted.instance else "it suits this shape (not measured)"
            return candidate, "; ".join(refusals) or first
        refusals += [refusal] * (refusal not in refusals)
    reason = "; ".join(refusals) or f"no instance has that tile for {problem.a.dtype}"
    raise ValueError(f"config {wanted} cannot run {problem}: {reason}")


def _check_supported(problem: Problem, device: Device) -> None:
    device.check_encodings(problem.a.dtype, problem.b.dtype)
    if problem.precision not in (Precision.NATIVE, Precision.FAST):  # MFMA sums fp8 in fp32 anyway
        raise ValueError(f"precision is {problem.precision.value!r}; on AMD GPUs, leave it out")
    for name in problem.epilogue.inputs.keys() - {"bias"}:
        raise ValueError(f"{name} is for NVIDIA GPUs; on AMD GPUs, leave it out")


def _multiply(problem: Problem, device: Device, wanted: Gfx, steps: Steps) -> tuple[Gfx, str]:
    a, b = steps.loadable(problem.a, problem), steps.loadable(problem.b, problem)
    problem = problem._replace(a=a, b=b)
    config, reason = choose(problem, device, wanted)
    steps.multiply(config.orient(problem), config)
    return config, reason


def _multiply_complex(
    problem: Problem, device: Device, wanted: Gfx, steps: Steps
) -> tuple[Gfx, str]:
    """Returns the choice for the first part."""

    def multiply(part: Problem, workspace: Workspace) -> tuple[Steps, tuple[Gfx, str]]:
        own = Steps(device.target, workspace)
        real, expansions = real_product(part, workspace, b_row_major=True)
        for expansion in expansions:
            own.expand(expansion)
        choice = _multiply(real, device, wanted, own)
        own.combine(part, real.c)
        return own, choice

    if not problem.batch_invariant:
        problem = with_smaller_b(with_row_major_c(problem))
    parts, sizes = zip(*in_parts(problem, multiply), strict=True)
    steps.workspace.reserve(max(sizes))
    steps.launches += [launch for own, _ in parts for launch in own.launches]
    return parts[0][1]
