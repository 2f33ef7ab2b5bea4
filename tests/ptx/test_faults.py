"""Each kind of fault is caught, in a few lines of PTX that pass once the fault is mended."""

import pytest
import torch

from . import faults
from .snippets import run

OWN_WORD = "mad.wide.u32 %rd2, %thread, 4, %rd0; mad.lo.u32 %r0, %thread, 4, %shared;"
NEW_BARRIER = (
    "setp.eq.u32 %p0, %thread, 0; @%p0 mbarrier.init.shared.b64 [%shared+512], 1; bar.sync 0;"
)
WAIT = "again: mbarrier.try_wait.parity.shared.b64 %p1, [%shared+512], 0; @!%p1 bra again;"
BULK_LOAD = (
    "@%p0 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
    "[%shared], [%rd0], 128, [%shared+512];"
)
EXPECT = "@%p0 mbarrier.arrive.expect_tx.shared.b64 _, [%shared+512], "
STORE, FENCE = "st.shared.b32 [%r0], 1;", "fence.proxy.async;"
BULK_STORE = (
    "bar.sync 0; cp.async.bulk.global.shared::cta.bulk_group [%rd0], [%shared], 128; "
    "cp.async.bulk.commit_group;"
)
BULK_WAIT = "cp.async.bulk.wait_group.read 0;"
CLUSTER_SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"
NEIGHBOUR = "xor.b32 %r1, %block, 1; mapa.shared::cluster.u32 %r2, %shared, %r1;"
# The second half of `shared` is B, of 8 x 16, and A is in registers.
WGMMA = (
    "mov.b32 %r1, 0; add.u32 %r2, %shared, 512; shr.u32 %r2, %r2, 4; or.b32 %r2, %r2, 0x80000; "
    "cvt.u64.u32 %rd3, %r2; wgmma.fence.sync.aligned; "
    "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%r4, %r5, %r6, %r7}, "
    "{%r1, %r1, %r1, %r1}, %rd3, 0, 1, 1, 0; wgmma.commit_group.sync.aligned;"
)
WGMMA_WAIT = "wgmma.wait_group.sync.aligned 0;"
WARPGROUP, PAIR = {"threads": 128}, {"blocks": 2, "cluster": (2, 1, 1)}

# The kind of fault and its words; the lines, with "?" for what is right or wrong; the launch.
PLANTED = [
    ("OutOfBounds", "byte 128 of", "ld.global.b32 %r1, [%rd2+?];", "0", "4", {}),
    ("OutOfBounds", "byte -4 of", "st.global.b32 [%rd2+?], 0;", "0", "-4", {}),
    ("OutOfBounds", "at byte 1024", "st.shared.b32 [%r0+?], 0;", "896", "900", {}),
    ("OutOfBounds", "outside this cluster", "mapa.shared::cluster.u32 %r1, %shared, ?; "
     "ld.shared::cluster.b32 %r1, [%r1];", "0", "1", {}),
    ("Misaligned", "multiple of 8", "ld.global.v2.b32 {%r1, %r2}, [%rd0+?];", "8", "4", {}),
    ("Misaligned", "multiple of 16", "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r1}, [%shared+?];",
     "16", "8", {}),
    ("UnknownInstruction", "sad.u32", "? %r1, %r0, %r0, %r0;", "mad.lo.u32", "sad.u32", {}),
    ("UnknownInstruction", "prmt.b32.f4e", "prmt.b32? %r1, %r0, %r0, %r0;", "", ".f4e", {}),
    ("Deadlock", "bar.sync 1, 64", "bar.sync 1, ?;", "32", "64", {}),
    ("Deadlock", "try_wait", f"{NEW_BARRIER} {EXPECT} ?; {BULK_LOAD} {WAIT}", "128", "144", {}),
    ("Deadlock", "lanes are apart", "setp.lt.u32 %p0, %thread, ?; @%p0 bra past; bar.warp.sync -1; "
     "past: shfl.sync.idx.b32 %r1, %r0, 0, 31, -1;", "0", "16", {}),
    ("Deadlock", "setmaxnreg", "setp.lt.u32 %p0, %thread, 128; "
     "@%p0 setmaxnreg.dec.sync.aligned.u32 40; @!%p0 setmaxnreg.inc.sync.aligned.u32 ?; "
     "bar.sync 0;", "232", "240", {"threads": 384}),
    ("Race", "without waiting", f"{NEW_BARRIER} {EXPECT} 128; {BULK_LOAD} ?", WAIT, "", {}),
    ("Race", "no fence.proxy.async", f"{STORE} ? {BULK_STORE} {BULK_WAIT}", FENCE, "", {}),
    ("Race", "ends while", f"{STORE} {FENCE} {BULK_STORE} ?", BULK_WAIT, "", {}),
    ("Race", "overwritten", f"{STORE} {FENCE} {BULK_STORE} ? {STORE}", BULK_WAIT, "", {}),
    ("Race", "overwritten", f"{WGMMA} ? st.shared.b32 [%shared+512], 0;", WGMMA_WAIT, "",
     WARPGROUP),
    ("Race", "reads a sum", f"{WGMMA} ? add.f32 %r8, %r4, %r4;", WGMMA_WAIT, "", WARPGROUP),
    ("Race", "overwrites the A", f"{WGMMA} ? mov.b32 %r1, 1;", WGMMA_WAIT, "", WARPGROUP),
    ("Race", "already ended", f"{CLUSTER_SYNC} {NEIGHBOUR} ld.shared::cluster.b32 %r1, [%r2]; ?",
     CLUSTER_SYNC, "", PAIR),
    ("Race", "no mbarrier", f"setp.eq.u32 %p0, %thread, 0; @%p0 mbarrier.init.shared.b64 "
     f"[%shared], 32; ? {NEIGHBOUR} mbarrier.arrive.shared::cluster.b64 _, [%r2]; {CLUSTER_SYNC}",
     CLUSTER_SYNC, "", PAIR),
    ("Race", "griddepcontrol", "? st.global.b32 [%rd2], 0;", "griddepcontrol.wait;", "",
     {"may_start_early": True}),
    ("IllegalUse", "not in its mask", "bar.warp.sync ?;", "-1", "0xFFFF", {}),
]  # fmt: skip


@pytest.mark.parametrize(
    ("kind", "words", "lines", "right", "wrong", "launch"),
    PLANTED,
    ids=[f"{kind}: {words}" for kind, words, *_ in PLANTED],
)
def test_a_planted_fault_is_named(emulated, kind, words, lines, right, wrong, launch):
    gpu, memory = emulated("sm_90a"), torch.zeros(32, dtype=torch.int32)
    run(gpu, OWN_WORD + lines.replace("?", right), memory, **launch)
    with pytest.raises(getattr(faults, f"{kind}Error"), match=words):
        run(gpu, OWN_WORD + lines.replace("?", wrong), memory, **launch)


@pytest.mark.parametrize(
    ("copy", "wait"),
    [
        ("cp.async.ca.shared.global [%r0], [%rd2], 4;", "cp.async.wait_all;"),
        (f"{NEW_BARRIER} {EXPECT} 128; {BULK_LOAD}", WAIT),
    ],
    ids=["cp.async", "bulk"],
)
def test_a_copy_is_nan_until_its_wait(emulated, copy, wait):
    gpu, late, early = emulated("sm_90a"), torch.rand(32), torch.zeros(32)
    expected = late + 1
    lines = f"""{OWN_WORD} st.shared.b32 [%r0], 0; {copy} ld.shared.b32 %r1, [%r0]; {wait}
        ld.shared.b32 %r2, [%r0]; add.f32 %r2, %r2, 1.0; st.global.b32 [%rd2], %r2;
        mad.wide.u32 %rd3, %thread, 4, %rd1; st.global.b32 [%rd3], %r1;"""
    run(gpu, lines, late, early)
    assert early.isnan().all() and torch.equal(late, expected)


@pytest.mark.parametrize("source", ["", "ld.shared.b32 %r1, [%r0];"], ids=["register", "shared"])
def test_what_was_never_written_is_nan(emulated, source):
    gpu, memory = emulated("sm_80"), torch.zeros(32)
    run(gpu, f"{OWN_WORD} {source} st.global.b32 [%rd2], %r1;", memory)
    assert memory.isnan().all()


def test_a_freed_tensor_is_out_of_bounds(emulated):
    gpu, tensor = emulated("sm_80"), torch.zeros(1000)
    lines = f"mov.u64 %rd2, {tensor.data_ptr()}; ld.global.b32 %r0, [%rd2];"
    run(gpu, lines)
    del tensor
    with pytest.raises(faults.OutOfBoundsError):
        run(gpu, lines)


def test_a_block_that_waits_for_one_with_no_room_to_start_is_a_deadlock(emulated):
    lines = """setp.eq.u32 %p0, %thread, 0; @%p0 red.global.add.u32 [%rd0], 1;
        again: ld.acquire.gpu.global.u32 %r0, [%rd0]; setp.lt.u32 %p1, %r0, %r1; @%p1 bra again;"""
    gpu, lines = emulated("sm_90a", sms=2), "mov.u32 %r1, %nctaid.x; " + lines
    run(gpu, lines, torch.zeros(1, dtype=torch.int32), threads=1024, blocks=4)
    with pytest.raises(faults.DeadlockError, match="1 clusters yet to start"):
        run(gpu, lines, torch.zeros(1, dtype=torch.int32), threads=1024, blocks=5)


def test_a_launch_that_a_gpu_would_refuse_is_refused(emulated):
    with pytest.raises(faults.IllegalUseError, match="not whole clusters"):
        run(emulated("sm_90a"), "", blocks=3, cluster=(2, 1, 1))
