"""A gate, an epilogue and groups at once, on one kernel of each kind. tests/gpu has the rest."""

import pytest
import torch
from fused_cases import check_groups, normal
from torch.nn import functional as F

from simplegemm.configs import Sm80, Sm90

CONFIGS = {
    "persistent": Sm90((64, 64, 64), schedule="pingpong", cluster=(1, 2)),
    "cluster_k": Sm90((16, 64, 128), schedule="cluster_k", split_k=2, unaligned_loads=False),
    "mma": Sm80((64, 64, 64)),
}


def both(up, residual, gain, *, gate):
    return residual + gain * F.silu(gate) * up, gate.float()


@pytest.mark.parametrize("name", CONFIGS)
def test_gated_groups_with_two_results(emulated, name):
    emulated("sm_80" if name == "mma" else "sm_90a")
    torch.manual_seed(0)
    a, up, gate = normal(100, 136), *(normal(35, 40, 136, scale=0.1) for _ in range(2))
    fused = {"gate": gate, "epilogue": both, "epilogue_args": (normal(100, 40), 0.5)}
    ends = [0, 1, 70, *range(60, 91), 97]  # they fall once, and leave the last rows alone
    check_groups(torch.clone, a, up, ends, bias=normal(35, 40), config=CONFIGS[name], **fused)
