"""What each kind of work costs in each wgmma config, whatever the problem's sizes.

Every array has a value for each candidate. The rates are rough, and an H200's.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ..configs.sm90 import MAX_SUM_REGISTERS, Sm90
from ..core.device import Device
from ..core.dtypes import Precision, promotes
from ..core.problem import Problem
from ..core.workspace import CACHE_LINE_BYTES

# Bytes in a microsecond. L2's is for the whole GPU, which merges the requests of neighbouring SMs.
L2_RATE = 1.5e7
SHARED_RATE, LOAD_RATE, ZERO_FILL_RATE, REGISTER_LOAD_RATE = 7e5, 3.5e5, 6e4, 2e4
STORE_RATE, EXCHANGE_RATE = 3e4, 4e4
MULTIPLY_RATE = 8e6  # of one SM: bytes of K, times the tile's rows and columns
ROUNDING_RATE, ACTIVATION_RATE = 2.7e4, 1e4  # of one warpgroup, in elements
LAUNCH, EXTRA_LAUNCH, LATENCY, HANDSHAKE = 4.7, 2.0, 0.8, 0.2  # microseconds
PROMOTION, UNALIGNED_C, OLD_C = 1.1, 2.5, 1.5  # how much longer these make a main loop or a store
EXPOSED = 0.2  # the share of a transfer's time that nothing hides


class Fields(NamedTuple):
    tile_m: np.ndarray
    tile_n: np.ndarray
    tile_k: np.ndarray
    height: np.ndarray  # of the tile as wgmma sees it
    stages: np.ndarray
    rows: np.ndarray  # of blocks that share loads
    columns: np.ndarray
    in_cluster: np.ndarray  # splits that add their sums in shared memory
    splits: np.ndarray  # of every tile
    tail_splits: np.ndarray  # of the last wave's tiles
    resident: np.ndarray  # workers that run at once, a block to an SM
    neighbours: np.ndarray  # blocks that fit on an SM
    groups: np.ndarray  # warpgroups that share a tile
    chunk: np.ndarray  # columns of a TMA store
    a_boxes: np.ndarray  # to a cache line: TMA cuts an M- or N-major tile that is not whole lines
    b_boxes: np.ndarray
    # The rest are 0 or 1.
    pingpong: np.ndarray
    cluster_k: np.ndarray
    swapped: np.ndarray
    stream_k: np.ndarray
    through_memory: np.ndarray  # a second launch adds the splits
    unaligned_loads: np.ndarray
    defers: np.ndarray  # a rounded tile leaves during the next main loop


def fields_of(problem: Problem, configs: list[Sm90], device: Device) -> Fields:
    (a, b, c), terms = (each.dtype for each in (problem.a, problem.b, problem.c)), problem.terms
    line, is_promoted = CACHE_LINE_BYTES // a.size, promotes(a, problem.precision)

    def of(config: Sm90) -> tuple[float, ...]:
        (rows, columns, *_), split_k = config.cluster or (1, 1), config.split_k or 1
        in_cluster = config.partition.cluster_splits if config.is_persistent else split_k
        majors = zip(config.blk, config.required_layout(problem), strict=False)
        return (
            *config.blk,
            config.mma_tile[0],
            config.stages or 2,
            rows,
            columns,
            in_cluster,
            in_cluster * (split_k if config.splits_through_workspace else 1),
            split_k if config.stream_k else 1,
            device.clusters(rows * columns * in_cluster) * in_cluster,
            config.blocks_per_sm(a, b),
            config.groups_per_tile,
            config.chunk_shape(c.size)[1],
            *(line / math.gcd(side, line) if major != "k" else 1 for side, major in majors),
            config.schedule == "pingpong",
            config.schedule == "cluster_k",
            config.is_swapped,
            bool(config.stream_k),
            config.splits_through_workspace,
            bool(config.unaligned_loads),
            config.schedule == "cooperative"
            and config.registers(is_promoted, terms, c) <= MAX_SUM_REGISTERS,
        )

    values = np.array(list(map(of, configs)), float).reshape(-1, len(Fields._fields))
    return Fields(*values.T.copy())


def prices(problem: Problem, f: Fields, device: Device) -> dict[str, dict[str, tuple[str, Any]]]:
    """Each unit's kinds of work: which of `cost_wgmma`'s counts it is, and the price of one."""
    terms, fusion = problem.terms, problem.fusion
    area, depth = f.tile_m * f.tile_n, f.tile_k * problem.a.dtype.size
    products = 1.5 if problem.precision == Precision.FP16X3 else 1  # three for every two slices
    slowdown = PROMOTION if promotes(problem.a.dtype, problem.precision) else 1
    multiplying = slowdown * products * area * depth / MULTIPLY_RATE
    loaded = (f.tile_m + f.tile_n) * depth
    fragments = products * (f.height + area / 64) * depth

    # One warpgroup's epilogue. Sums that go to memory have none but their store.
    sums = area / f.groups
    results = sums / (2 if problem.gate else 1) / f.in_cluster
    effort = OLD_C ** (terms.reads_c + len(fusion.matrices if fusion else ()))
    effort *= (UNALIGNED_C if terms.unaligned_c else 1) * sum(x.dtype.size for x in problem.results)
    storing = results * np.where(f.through_memory, 4, effort) / STORE_RATE
    activating = terms.is_activated * (1 - f.through_memory) * results / ACTIVATION_RATE
    # In ping-pong the other warpgroup's main loop hides it, and on a shared SM the other block's.
    stops = (1 - f.pingpong) / f.neighbours
    pause = sums / ROUNDING_RATE + storing * (1 - f.defers / (1 + terms.unaligned_c))
    exchanging, memory = 4 * area / EXCHANGE_RATE, 1 / device.memory_rate
    return {
        "alone": {
            "launch": ("launches", LAUNCH),
            "cluster's start": ("launches", HANDSHAKE * np.log(f.rows * f.columns)),
            "blocks' start": ("blocks", 1.2 / device.sms),
            "later blocks": ("later blocks", EXTRA_LAUNCH * f.cluster_k),
            "last store": ("launches", 1.4 * storing),
            "last activation": ("launches", activating * np.where(f.defers, f.in_cluster, 1)),
            "sum in a cluster": ("launches", exchanging * (1 - 1 / f.in_cluster)),
            "stream-K's sum": ("helpers", 0.7 * exchanging * f.stream_k),
            "second launch": ("launches", EXTRA_LAUNCH / 2 * f.through_memory),
            "partial sums": ("outputs", 16 * f.splits * f.through_memory / L2_RATE),
            "repack's launch": ("repacks", EXTRA_LAUNCH * (1 - f.unaligned_loads)),
            "repack": ("unaligned bytes", 2.4 * memory * (1 - f.unaligned_loads)),
            "exposed loads": ("steps", EXPOSED * loaded / LOAD_RATE),
            "exposed zero fill": ("missing rows", EXPOSED * depth / ZERO_FILL_RATE),
            "exposed L2 reads": ("bytes read", EXPOSED / 4 / L2_RATE),
            "exposed operands": ("operand bytes", EXPOSED * memory),
            "exposed evictions": ("kept bytes", EXPOSED / 2 * memory),
        },
        "tensor cores": {
            "multiplies": ("steps", multiplying),
            "pause between tiles": ("later tiles", HANDSHAKE + stops * pause),
            "pause for activation": ("later tiles", stops * activating),
        },
        "one warpgroup": {
            "its turns": ("later steps", 0.6 * f.pingpong * multiplying),
            "its epilogues": ("later tiles", (2 * storing + activating) / (1 + f.pingpong)),
        },
        "shared memory": {"fragments": ("steps", (fragments + loaded) / SHARED_RATE)},
        "TMA": {
            "loads": ("steps", loaded / LOAD_RATE),
            "zero fill": ("missing rows", depth / ZERO_FILL_RATE),
        },
        "pipeline": {
            "latency": (
                "lone steps",
                LATENCY / (f.stages - 1) + f.unaligned_loads * loaded / REGISTER_LOAD_RATE,
            )
        },
        "L2": {
            "reads": ("bytes read", 1 / L2_RATE),
            "reads across lines": ("bytes read off lines", 0.1 / L2_RATE),
            "reads across sectors": ("bytes read off sectors", 1 / L2_RATE),
            "writes across lines": ("bytes written off lines", 1 / L2_RATE),
        },
        "memory": {
            "operands": ("operand bytes", memory),
            "C": ("bytes of C", 1.4 * memory),
            "evictions": ("kept bytes", 0.35 * memory),
        },
    }


def traits(problem: Problem, f: Fields) -> dict[str, Any]:
    """What a card's correction of a price may depend on. None is a size of the problem."""
    sharers, terms, fusion = f.rows * f.columns, problem.terms, problem.fusion
    sizes = {name: getattr(f, name) for name in ("tile_m", "tile_n", "rows", "columns", "stages")}
    sizes |= {name: getattr(f, name) for name in ("in_cluster", "chunk", "a_boxes", "b_boxes")}
    sizes["width"] = f.tile_m * f.tile_n / f.height
    sizes["depth"] = f.tile_k * problem.a.dtype.size / CACHE_LINE_BYTES
    sizes |= {"input size": problem.a.dtype.size, "output size": problem.c.dtype.size}
    flags = Fields._fields[Fields._fields.index("pingpong") :]
    layout = Sm90().required_layout(problem)
    return {
        **{f"log {name}": np.log(size) for name, size in sizes.items()},
        **{name: getattr(f, name) for name in flags},
        "uneven shares": f.stream_k * (f.tail_splits == 1),
        "multicasts": sharers > 1,
        "multicasts widely": sharers > 2,
        "sums in a cluster": f.in_cluster > 1,
        "shares an SM": f.neighbours > 1,
        "shares a tile": f.groups > 1,
        "is tall": f.height > 128,
        "has many sums": f.tile_m * f.tile_n / f.groups > 128 * 128,
        "promotes": promotes(problem.a.dtype, problem.precision),
        "fp16x3": problem.precision == Precision.FP16X3,
        "M-major": layout[0] != "k",
        "N-major": layout[1] != "k",
        "unaligned C": terms.unaligned_c,
        "reads C": terms.reads_c,
        "has vectors": bool(terms.vectors),
        "has a long epilogue": bool(fusion and fusion.is_long),
        "reads a matrix": bool(fusion and fusion.matrices),
        "block scales": problem.precision == Precision.BLOCKS,
        "has no cluster": sharers * f.in_cluster == 1,
        "is activated": terms.is_activated,
    }
