from dataclasses import replace

import pytest
from ptx.gpu import emulate

SMALL = {"m": 272, "n": 304, "k": 528}


@pytest.fixture
def check_product():
    """Runs a kernel that is already compiled in the emulator, which costs little more."""

    def check(target, case, config, spec):
        # As far from a whole vector as the case's own sizes, so that it needs the same kernel.
        sizes = {name: size + getattr(case, name) % 16 for name, size in SMALL.items()}
        small = replace(case, **sizes, config=replace(config, split_k=1))
        with emulate(target, sms=16):
            assert spec in [step.spec for step in small.plan().steps]
            small.verify(small.operands("cpu"))

    return check
