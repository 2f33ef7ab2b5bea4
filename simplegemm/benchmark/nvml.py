"""Finds a CUDA device in NVML, which knows its clocks and sensors."""

import contextlib
from typing import Any, NamedTuple

import pynvml
import torch


class Card(NamedTuple):
    uuid: str  # the device's, as `nvidia-smi -L` prints it
    handle: Any  # of the whole card, as a MIG instance has no sensors; None if NVML cannot tell


def find(index: int) -> Card:
    """CUDA gives the UUID bare, and NVML wants it behind a prefix that says what it names."""
    uuid = torch.cuda.get_device_properties(index).uuid
    if not torch.version.hip:
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            return Card(f"GPU-{uuid}", pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}"))
        with contextlib.suppress(pynvml.NVMLError):
            instance = pynvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")
            return Card(
                f"MIG-{uuid}", pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(instance)
            )
    return Card(f"GPU-{uuid}", None)
