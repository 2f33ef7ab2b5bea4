"""CoralGemm's `batched`: one call that finds its matrices through arrays of pointers."""

from collections.abc import Sequence
from ctypes import c_void_p

import torch
from torch import Tensor

from ..benchmark.operands import Operands
from ..benchmark.timing import Work
from ..configs import Config, family_of
from ..core.device import describe
from ..core.dtypes import BY_TORCH
from ..core.operand import VECTOR_BYTES
from ..core.roles import BUFFERS, WORKSPACE
from ..frontend import api, operands
from ..nvidia.pointers import PointerArray, with_pointers
from .job import OPS, Job, Operand

DEFAULT_ALGORITHM = -1


def pointers_to(matrices: Tensor) -> Tensor:
    steps = torch.arange(len(matrices), device=matrices.device)
    return matrices.data_ptr() + steps * _matrix_bytes(matrices)


def ours(
    data: Operands,
    pointers: Sequence[Tensor],
    alpha: float,
    beta: float,
    config: Config | None = None,
) -> Work:
    """`data` gives only the types, sizes and strides."""
    # TMA reads at a descriptor's origin for a box that is wholly out of bounds, so the origin must
    # be mapped. The kernels therefore get each pointer as its distance from the lowest.
    given = dict(zip("ABC", pointers, strict=True))
    origins = {name: int(array.min()) & -VECTOR_BYTES for name, array in given.items()}
    distances = [array - origins[name] for name, array in given.items()]
    arrays = {
        name: PointerArray(array.data_ptr(), BY_TORCH[each.dtype].real.size, _matrix_bytes(each))
        for name, each, array in zip(given, data, distances, strict=False)
        if each is not None
    }
    problem, device = operands.describe(*data[:3], reads_c=beta != 0), data.c.device
    config = config or family_of(describe(device.index))  # Only the tiled kernels follow pointers.
    plan = with_pointers(api.make_plan(problem, device.index, config), arrays)
    launch = plan.bind()
    torch.cuda.synchronize(device)

    def call() -> Sequence[Tensor]:
        workspace = torch.empty(plan.workspace_bytes, dtype=torch.uint8, device=device)
        addresses = [
            workspace.data_ptr() if name == WORKSPACE else origins.get(name, 0) for name in BUFFERS
        ]
        launch(addresses, alpha, beta, torch.cuda.current_stream(device).cuda_stream)
        return distances  # which keeps them alive

    return call


def vendors(job: Job, pointers: Sequence[Tensor]) -> Work:
    """The pointers are those of `ours`, whose A is the job's B."""
    from ..benchmark import cublas

    (a, b, c), (to_b, to_a, to_c) = job.operands, pointers
    alpha, beta = (cublas.scalar(c.dtype, each) for each in job.coefficients)

    def matrices(operand: Operand, array: Tensor) -> tuple:
        dtype = cublas.DATA_TYPES[operand.dtype.torch]
        return cublas.address(array), dtype, operand.leading_dimension

    def call() -> None:
        cublas.call(
            *("cublas", "GemmBatchedEx", c_void_p(torch.cuda.current_blas_handle())),
            *(OPS.index(a.op), OPS.index(b.op), c.rows, c.columns, job.k),
            *(alpha, *matrices(a, to_a), *matrices(b, to_b), beta, *matrices(c, to_c)),
            *(job.batch_count, cublas.compute_type(c.dtype), DEFAULT_ALGORITHM),
        )

    return call


def _matrix_bytes(matrices: Tensor) -> int:
    return matrices.stride(0) * matrices.itemsize
