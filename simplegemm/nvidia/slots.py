"""The launches that sort a mixture's slots by expert, and move their rows.

Their arrays take a call's first addresses, in the order of the record's fields.
"""

from ..core.device import Device
from ..core.dtypes import DType
from ..core.problem import ceil_div, round_up
from ..core.roles import BUFFERS
from ..kernels.passes import slots_interface as slots
from ..kernels.records import Divisor, address
from .launch import Launch

FIRST, SECOND, THIRD, *LATER = (address(name, 0) for name in BUFFERS[:6])


def sort(tokens: int, slots_per_token: int, experts: int, device: Device) -> Launch:
    count = tokens * slots_per_token
    share = round_up(ceil_div(count, slots.SORT_THREADS // 32), 32)
    sizes = (count, Divisor.of(slots_per_token), share, experts)
    arguments = slots.SortArguments._make((FIRST, SECOND, THIRD, *LATER, *sizes))
    return Launch("sort slots by expert", slots.SortSpec(), device.target, arguments)


def move(
    tokens: int, slots_per_token: int, vectors_per_row: int, summed: DType | None, device: Device
) -> Launch:
    """Adds each token's rows if they have a `summed` type, and otherwise copies it to them."""
    vectors = tokens * vectors_per_row
    sizes = (Divisor.of(vectors_per_row), vectors, ceil_div(vectors, slots.MOVE_THREADS))
    rest = (device.target, slots.MoveArguments(FIRST, SECOND, THIRD, *sizes))
    if summed:
        return Launch("add each token's rows", slots.CollectSpec(slots_per_token, summed), *rest)
    return Launch("copy each token to its rows", slots.SpreadSpec(slots_per_token), *rest)
