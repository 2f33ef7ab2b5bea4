"""Launches in clusters whose size is known only at run time.

Without clusters, the GPU gives neighbouring blocks to neighbouring SMs, whose requests for the same
tile merge on their way to L2. Clusters go round the GPCs instead, even those of one block. L2 then
serves up to twice the bytes, and the launch starts later.
"""

from collections.abc import Callable

from cutlass import Int32
from cutlass._mlir import ir
from cutlass._mlir.dialects import scf

SETS_THE_CLUSTER = "cuda.launch_cfg.cluster_dim"


def launch_in_clusters(launch: Callable[..., None], size: Int32) -> None:
    """With no cluster if the size is 1.

    Two launches in an `if` would compile the kernel twice, so only that one setting moves into it.
    """
    has_cluster = (size > 1).ir_value()
    launch(cluster=(size, 1, 1))
    traced = ir.InsertionPoint.current.block.operations
    for setting in [each for each in traced if each.operation.name == SETS_THE_CLUSTER]:
        with ir.InsertionPoint(setting):
            branch = scf.IfOp(has_cluster)
        with ir.InsertionPoint(branch.then_block):
            setting.move_before(scf.YieldOp([]))
