"""Which GPUs the kernels' speed is known on."""

import re
import warnings
from functools import cache

from ..core.device import Device
from . import tables

MEASURED_MODELS = ("H100", "H200")
FIRST_BLACKWELL = (10, 0)


class UnmeasuredGpuWarning(UserWarning):
    """The kernels run on this GPU, but nobody has timed them on it."""


def is_measured(device: Device) -> bool:
    """Whether the project has timed this model against the vendor's library."""
    return any(word in MEASURED_MODELS for word in re.findall(r"\w+", device.name))


@cache
def warn_if_unmeasured(device: Device) -> None:
    """Once for each model. A user who has tuned it has seen its speed."""
    if is_measured(device) or tables.path_in(tables.user_folder(), device).exists():
        return
    message = (
        f"simplegemm's speed on the {device.name} is unmeasured, and may be below that of the "
        "vendor's library. `python -m simplegemm bench` compares the two."
    )
    if device.capability >= FIRST_BLACKWELL:
        message += " The kernels do not use Blackwell's own tensor core instructions."
    warnings.warn(message, UnmeasuredGpuWarning, stacklevel=1)
