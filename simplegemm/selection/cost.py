"""Estimates how long a wgmma config takes, without running it.

Each unit of the GPU has a rate. Units overlap well but not fully, so their times are joined by a
norm: a maximum that feels the runners-up.
"""

from typing import NamedTuple

from ..configs import Sm90
from ..core.device import Device
from ..core.problem import Problem
from .workload import Step, Workload, count


class Costs(NamedTuple):
    """Microseconds for each unit that `workload` counts, fitted by `bench/fit_costs.py`.

    They are an H100's. The H200 has faster memory, but ranks configs much the same.
    """

    launch: float = 5.3
    # One step.
    multiply_add: float = 0.229
    crowding: float = 0.109  # the clock falls when every SM draws power
    shared_byte: float = 3.32
    received_byte: float = 0.475
    padding_byte: float = 12.4
    crowded_byte: float = 7.47
    ragged: float = 0.333
    off_sector_byte: float = 5.92
    crowded_off_sector: float = 0.384
    narrow_byte: float = 7.34
    register_byte: float = 50.1
    latency: float = 0.597
    step_norm: float = 9.46
    step: float = 0.0165
    # The epilogues.
    tile: float = 0.0434
    output: float = 46.5
    together: float = 48.1
    exposure: float = 0.752
    gathered: float = 200.0
    gather: float = 1.02  # above the fit, to keep a server within its 12 kernels
    widest: float = 0.511
    hollow: float = 0.8  # not fitted: enough to keep short decoding off such tiles
    restart: float = 1.53
    multicast: float = 0.374
    stream_k: float = 0.802
    handed_over: float = 113.0
    # Memory.
    read: float = 0.342
    read_by_line: float = 0.0208
    displaced: float = 0.121
    written: float = 0.288
    written_narrow: float = 0.0621
    from_l2: float = 0.00533
    reread: float = 0.259
    reread_by_stream_k: float = 0.048
    total_norm: float = 2.07
    # Other launches.
    finish: float = 1.84
    partial_sum: float = 0.344
    repack: float = 2.78
    repacked: float = 0.627


COSTS = Costs()


def estimate(problem: Problem, config: Sm90, device: Device) -> float:
    """In microseconds."""
    return duration(count(problem, config, device), COSTS)


def duration(work: Workload, costs: Costs) -> float:
    """Has no branches, so that a fit can pass it arrays."""
    steps, step, ending, traffic = work
    storing = costs.tile + costs.output * ending.outputs
    busy = _norm(costs.step_norm, steps * _step_time(step, costs), ending.hidden * storing)
    busy = busy + ending.exposed * storing * costs.exposure + ending.restarts * costs.restart
    memory = (
        traffic.read * costs.read
        + traffic.read_by_line * costs.read_by_line
        + traffic.displaced * costs.displaced
        + traffic.from_l2 * costs.from_l2
        + traffic.reread * costs.reread
        + traffic.reread_by_stream_k * costs.reread_by_stream_k
        + traffic.written * costs.written
        + traffic.written_narrow * costs.written_narrow
    )
    unhidden = (
        storing
        + ending.together * costs.together
        + ending.gathered * costs.gathered
        + ending.gathers * costs.gather
        + ending.widest * costs.widest
        + ending.hollow * costs.hollow
        + step.multicasts * costs.multicast
        + ending.streams * costs.stream_k
        + ending.handed_over * costs.handed_over
    )
    other_launches = (
        (traffic.partial_sums > 0) * costs.finish
        + traffic.partial_sums * costs.partial_sum
        + (traffic.repacked > 0) * costs.repack
        + traffic.repacked * costs.repacked
    )
    return costs.launch + _norm(costs.total_norm, busy, memory) + unhidden + other_launches


def _step_time(step: Step, costs: Costs) -> float:
    requests = step.loaded_bytes * (1 + step.ragged * costs.ragged)
    requests = requests + step.off_sector_bytes * costs.crowded_off_sector
    loading = (
        requests * step.crowd * costs.crowded_byte
        + step.received_bytes * costs.received_byte
        + step.padding_bytes * costs.padding_byte
        + step.off_sector_bytes * costs.off_sector_byte
        + step.narrow_bytes * costs.narrow_byte
    )
    return costs.step + _norm(
        costs.step_norm,
        step.multiply_adds * costs.multiply_add * (1 + step.crowd * costs.crowding),
        step.shared_bytes * costs.shared_byte,
        loading,
        step.waits * costs.latency + step.register_bytes * costs.register_byte,
    )


def _norm(power: float, *times: float) -> float:
    whole = sum(times)
    return whole * sum((time / whole) ** power for time in times) ** (1 / power)
