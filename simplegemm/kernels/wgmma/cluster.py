"""What the blocks of a cluster do for each other: share loads, and add up a split K range.

A worker is the blocks that share loads. With split-K, a cluster has a worker for each split.
"""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, Uint32, cute

from ...configs.sm90 import MAX_CLUSTER
from ..common import divide, vector_at, window
from ..records import Cluster


class Place(NamedTuple):
    """Of this block."""

    worker: Int32
    row: Int32  # among the worker's blocks
    column: Int32
    split: Int32
    first_rank: Int32  # in the cluster, of the worker's first block


def find_place(cluster: Cluster) -> Place:
    worker, member = divide(cute.arch.block_idx()[0], cluster.sharers)
    column, row = divide(member, cluster.rows)
    # Through a shuffle, or the assembler reads the slow special register again in every step.
    first_rank = cute.arch.make_warp_uniform(cute.arch.block_idx_in_cluster() - member)
    return Place(worker, row, column, divide(first_rank, cluster.sharers)[0], first_rank)


def remote(local: cute.Pointer, rank: Int32) -> Int32:
    """The address of the same place in another block's shared memory."""
    return Int32(cute.arch.map_dsmem_ptr(local, rank).toint())


def send(address: Int32, values: list, barrier: Int32) -> None:
    """Store one or four words in another block, and count their bytes on its barrier."""
    words = ", ".join(f"{{$r{2 + i}}}" for i in range(len(values)))
    suffix, source = (".v4", f"{{{words}}}") if len(values) == 4 else ("", words)
    cute.arch.inline_ptx(
        f"st.async.shared::cluster.mbarrier::complete_tx::bytes{suffix}.b32 "
        f"[{{$r0}}], {source}, [{{$r1}}];",
        read_only_args=[address, barrier, *values],
    )


class Exchange(NamedTuple):
    """Split-K's reduce-scatter. Each block owns a run of the tile's chunks, and is sent the other
    splits' sums of those, as they lie in the registers. They take the place of the stages.
    """

    cluster: Cluster
    place: Place
    barriers: cute.Pointer  # one that flips when all stages are free, and one when the sums are in
    inbox: cute.Pointer  # (other split, own chunk, warp, four sums, lane)


def owns(exchange: Exchange, chunk: int) -> Boolean:
    each = exchange.cluster.chunks.value
    return Uint32(chunk - exchange.place.split * each) < Uint32(each)


@cute.jit
def add_other_splits(
    exchange: Exchange, parts: list[cute.Tensor], warp: Int32, warps: cutlass.Constexpr[int]
) -> None:
    """`parts` are this lane's sums of each chunk. Those that this block owns end up whole."""
    cluster, length, lane = exchange.cluster, cute.size(parts[0]), cute.arch.lane_idx()
    place, free, landed = exchange.place, exchange.barriers, exchange.barriers + 1
    each, sharers, others = cluster.chunks.value, cluster.sharers.value, cluster.splits - 1
    member = cute.arch.block_idx_in_cluster() - place.first_rank
    owned = cutlass.max(cutlass.min(each, len(parts) - place.split * each), 0)
    inbox, slot_length = exchange.inbox + (32 * length * warp + 4 * lane), 32 * length * warps
    if lane == 0:
        cute.arch.mbarrier_arrive_and_expect_tx(landed, others * owned * (128 * length))
    if lane < cluster.splits:
        cute.arch.mbarrier_arrive(free, lane * sharers + member)
    cute.arch.mbarrier_wait(free, 0)
    for chunk in cutlass.range_constexpr(len(parts)):
        owner, index = divide(Int32(chunk), cluster.chunks)
        if owner != place.split:
            sender, rank = place.split - Int32(place.split > owner), owner * sharers + member
            slot, barrier = (
                remote(inbox + (sender * each + index) * slot_length, rank),
                remote(landed, rank),
            )
            for i in cutlass.range_constexpr(0, length, 4):
                send(slot + 128 * i, [parts[chunk][i + j] for j in range(4)], barrier)
    cute.arch.mbarrier_wait(landed, 0)
    for other in cutlass.range(others, unroll=1):
        for chunk in cutlass.range_constexpr(len(parts)):
            if owns(exchange, chunk):
                sent = inbox + ((other - place.split) * each + chunk) * slot_length
                for i in cutlass.range_constexpr(0, length, 4):
                    sums = window(parts[chunk], i, 4)
                    sums.store(sums.load() + vector_at(sent + 32 * i, 4).load())


@cute.jit
def add_splits(vectors: list[cute.Tensor], splits: Int32) -> list[cute.Tensor]:
    """Each vector of four sums in shared memory, added over the cluster's blocks in their order."""
    terms = cute.make_rmem_tensor((4, len(vectors), MAX_CLUSTER), vectors[0].element_type)
    terms.fill(0)
    for split in cutlass.range_constexpr(MAX_CLUSTER):
        if split < splits:
            for i in cutlass.range_constexpr(len(vectors)):
                _load_from_block(vectors[i], split, terms[None, i, split])
    for split in cutlass.range_constexpr(1, MAX_CLUSTER):
        terms[None, None, 0].store(terms[None, None, 0].load() + terms[None, None, split].load())
    return [terms[None, i, 0] for i in range(len(vectors))]


def _load_from_block(vector: cute.Tensor, rank: int, values: cute.Tensor) -> None:
    loaded = cute.arch.inline_ptx(
        "ld.shared::cluster.v4.b32 {{$w0}, {$w1}, {$w2}, {$w3}}, [{$r0}];",
        write_only_types=[values.element_type] * 4,
        read_only_args=[remote(vector.iterator, rank)],
    )
    for i, value in enumerate(loaded):
        values[i] = value
