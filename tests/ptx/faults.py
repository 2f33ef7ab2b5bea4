"""What the emulator raises where a GPU would fail, hang, or be right only by luck."""

import re


class NotEmulatedError(Exception):
    """A test asked for more than the emulator offers. No kernel is at fault."""


class FaultError(Exception):
    pass


class OutOfBoundsError(FaultError):
    pass


class MisalignedError(FaultError):
    pass


class UnknownInstructionError(FaultError):
    pass


class DeadlockError(FaultError):
    pass


class RaceError(FaultError):
    pass


class IllegalUseError(FaultError):
    pass


# In the order of `FaultKind` in machine.hpp.
KINDS = (
    OutOfBoundsError,
    MisalignedError,
    UnknownInstructionError,
    DeadlockError,
    RaceError,
    IllegalUseError,
)


def with_source(message, ptx):
    """Puts the instruction below each line of the message that ends in "line N"."""
    lines = ["", *ptx.split("\n")]

    def quote(found):
        return f"{found[0]}:\n    {' '.join(lines[int(found[1])].split())[:200]}"

    return re.sub(r"line (\d+)$", quote, message, flags=re.MULTILINE)
