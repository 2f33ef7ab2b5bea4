"""Which of the products that our kernels can run are better left with PyTorch's."""

from ...core.device import AmdDevice, Device
from ...core.problem import Problem
from ...nvidia.planner import normalize
from ...selection import gains
from ...selection.measured import is_measured


def why_not(problem: Problem, device: Device) -> str | None:
    if isinstance(device, AmdDevice):  # which `tune` does not serve
        return f"our speed on {device.name} is unmeasured"
    measured = gains.of(device)
    if measured and (gain := measured.get(gains.key(normalize(problem)[0]))) is not None:
        return None if gain > 1 else "`simplegemm tune` found them faster here"
    if not is_measured(device):
        return f"our speed on {device.name} is unmeasured; `simplegemm tune` measures it"
    return None
