"""The launch that quantizes activations to fp8, with a scale for each 128 of K."""

from ..core.block_scales import BLOCK
from ..core.device import Device
from ..core.operand import Operand
from ..core.problem import ceil_div
from ..kernels.passes import fp8_interface as fp8
from ..kernels.records import Divisor, View
from .launch import Launch


def launch(source: Operand, codes: Operand, scales: Operand, device: Device) -> Launch:
    (rows, k), across = source.shape, ceil_div(source.shape[1], BLOCK)
    threads = ceil_div(rows, fp8.ROWS_PER_THREAD) * across * (BLOCK // fp8.WIDTH)
    arguments = fp8.QuantizeArguments(
        source=View.of(source),
        codes=View.of(codes),
        scales=View.of(scales),
        rows=rows,
        columns=k,
        is_aligned=source.is_aligned_by_rows,
        across=Divisor.of(across),
        blocks=ceil_div(threads, fp8.THREADS),
    )
    return Launch("quantize to fp8", fp8.QuantizeSpec(source.dtype), device.target, arguments)
