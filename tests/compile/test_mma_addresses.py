"""Where each lane reads a stage. The DSL runs the kernel's own layout algebra on the CPU."""

import cutlass
import numpy as np
import pytest
from cutlass import Int32, cute

from simplegemm.configs import Sm80
from simplegemm.core.dtypes import FP16, FP32, FP64, INT8
from simplegemm.kernels.common import numeric
from simplegemm.kernels.mma.fragments import make_fragments
from simplegemm.kernels.mma.loads import swizzled_tile

ROWS, WARP_ROWS, DEPTH_BYTES = 64, 16, 128  # a warp takes only a part of a swizzled line


def reads(dtype, k_major):
    """By warp, load and lane: the byte that is read, and the byte that holds the wanted element."""
    config = Sm80(tile=(ROWS, ROWS, DEPTH_BYTES // dtype.size))
    atom = config.atom(dtype, None, (8, 0))
    per_load = 16 // dtype.size if atom.uses_ldmatrix(k_major) else 1
    loads = WARP_ROWS * config.tile[2] // (32 * per_load)
    found = np.zeros((2, ROWS // WARP_ROWS, loads, 32), np.int32)

    @cute.jit
    def record(out: cute.Tensor):
        start = cute.make_ptr(numeric(dtype), 0, cute.AddressSpace.smem, assumed_align=1024)
        tile = swizzled_tile(config, atom, start, ROWS, k_major)
        for thread in range(32 * ROWS // WARP_ROWS):
            mine = make_fragments(atom, dtype, tile, WARP_ROWS, thread, k_major, is_a=True)
            places = cute.make_identity_tensor((ROWS, config.tile[2]))
            wanted = mine.copy.get_slice(thread).partition_S(places)
            for load in cutlass.range_constexpr(loads):
                offset = mine.source.layout(load * per_load) * dtype.size
                at = (thread // 32, load, thread % 32)
                out[0, *at] = Int32(mine.source.iterator.toint()) + offset
                out[1, *at] = tile.layout(wanted[load * per_load]) * dtype.size

    record(cute.runtime.from_dlpack(found))
    return *found, per_load * dtype.size


@pytest.mark.parametrize(
    ("dtype", "major"),
    [(INT8, "k"), *((dtype, major) for dtype in (FP16, FP32, FP64) for major in "km")],
    ids=str,
)
def test_lanes_read_their_own_elements_without_bank_conflicts(dtype, major):
    read, wanted, width = reads(dtype, major == "k")
    np.testing.assert_array_equal(read, wanted)
    assert sorted(read.flat) == list(range(0, ROWS * DEPTH_BYTES, width))
    for served_together in read.reshape(-1, 128 // width):
        assert sorted(served_together % 128) == list(range(0, 128, width))
