"""The CUDA-core kernel's split of K within a cluster."""

from gpu import test_simt as on_gpu


def test_a_cluster_adds_its_splits(emulated):
    emulated("sm_90a")
    on_gpu.test_hopper_adds_a_few_splits_in_the_same_launch((64, 64, 16))
