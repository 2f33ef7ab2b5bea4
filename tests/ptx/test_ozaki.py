"""The kernels of precision="ozaki": some of the GPU's tests, chosen to share five compiles."""

import math

import pytest
import torch
from compile.machine_code import machine_code
from gpu import test_ozaki as on_gpu

from simplegemm.configs import Sm80, Sm90
from simplegemm.core.ozaki import MODULI
from simplegemm.kernels.ozaki.interface import RESIDUES_PER_THREAD, ResiduesSpec

WGMMA, MMA = Sm90(tile=(64, 64, 128), schedule="pingpong"), Sm80(tile=(64, 64, 128))


@pytest.fixture
def hopper(emulated):
    torch.manual_seed(0)
    emulated("sm_90a", sms=28)


def test_emulation_is_exact_and_wide_rows_run_natively(hopper):
    for config in (WGMMA, MMA):
        on_gpu.test_a_sum_of_integers_is_rounded_once(config, "kk")
    on_gpu.test_sums_at_the_edge_of_the_moduli_do_not_wrap(WGMMA)
    on_gpu.test_only_the_squares_of_wide_rows_run_natively(WGMMA)
    on_gpu.test_an_identity_changes_no_bit(WGMMA)
    on_gpu.test_tiny_and_huge_rows_are_right(WGMMA, (-1070, 1000))
    on_gpu.test_scales_bias_and_activation(WGMMA)
    a, b = on_gpu.normal(8, 100), on_gpu.normal(16, 100)
    assert on_gpu.exact.relative_error(on_gpu.ozaki(a, b, WGMMA), a, b) < on_gpu.UNIT
    a[0, 0], a[1, 1] = math.nan, math.inf
    c = on_gpu.ozaki(a, b, WGMMA)
    assert c[0].isnan().all() and torch.equal(c[1], math.inf * b[:, 1]) and c[2:].isfinite().all()


def test_the_assembler_keeps_each_residues_own_quotient():
    """It once merged their multiplications, which an emulator of PTX cannot see."""
    code, residues = machine_code(ResiduesSpec(), "sm_90a"), RESIDUES_PER_THREAD * (len(MODULI) - 1)
    assert code.count("FMUL.RM") == residues and code.spilled_bytes == 0
