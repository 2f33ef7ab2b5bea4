"""Which of the products that our kernels can run are better left with PyTorch's."""

from ...core.device import AmdDevice, Device
from ...core.dtypes import FP32
from ...core.problem import Problem
from ...nvidia.planner import normalize, simplified, weighed
from ...selection import direct, tables
from ...selection.measured import is_measured

NARROW_SIZE, THIN_SIZE = 64, 32
# With fewer, the GPU's time is too short to pay for the host's time of handing a call back.
MANY_ROWS = 2**15


def why_not(problem: Problem, device: Device) -> str | None:
    if isinstance(device, AmdDevice):  # which `tune` does not serve
        return f"our speed on {device.name} is unmeasured"
    if problem.precision == "ozaki":  # which was asked for, and which PyTorch's kernels lack
        return None
    measured = tables.gains_of(device)
    if measured and (gain := measured.get(tables.key(normalize(problem)[0]))) is not None:
        return None if gain > 1 else "`simplegemm tune` found them faster here"
    if not is_measured(device):
        return f"our speed on {device.name} is unmeasured; `simplegemm tune` measures it"
    if (kind := _losing_kind(problem)) is None or _wins_on_direct_kernel(problem, device):
        return None
    return f"they are faster for {kind}"


def _wins_on_direct_kernel(problem: Problem, device: Device) -> bool:
    """It beats our tiles on thicker products too, but seldom the vendor's."""
    if min(problem.m, problem.n, problem.k) > THIN_SIZE // (1 + problem.a.dtype.is_complex):
        return False
    inner = simplified(problem)[0]
    return direct.is_chosen(inner, weighed(inner), device, None)


def _losing_kind(problem: Problem) -> str | None:
    """The tiled kernels have no tile for these. `bench/routing.py kinds` measures them."""
    shortest, middle, longest = sorted((problem.m, problem.n, problem.k))
    if middle <= NARROW_SIZE and problem.batch_count * longest >= MANY_ROWS:
        return "many tiny matrices, or one long and narrow one"
    narrow, wide = sorted((problem.m, problem.n))
    if (
        (problem.a.dtype == FP32 and not problem.precision)
        and NARROW_SIZE // 2 < narrow <= NARROW_SIZE
        and problem.batch_count * wide >= MANY_ROWS
    ):
        return "a long fp32 result of 33 to 64 rows or columns"
    if shortest == 1 and problem.a.dtype.bits > 16:
        return "vectors of 32 bits or more"
    if (
        shortest == 1
        and not (problem.b if problem.m == 1 else problem.a).is_aligned
        and longest >= MANY_ROWS
    ):
        return "a vector and a long unaligned matrix"
    return "complex numbers" if problem.a.dtype.is_complex else None
