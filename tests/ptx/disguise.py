"""Makes PyTorch's CPU pass for a GPU: its tensors say that they are on one, and "cuda" means it."""

from contextlib import nullcontext, suppress
from functools import wraps
from types import SimpleNamespace

import torch
from torch import Tensor

from .faults import NotEmulatedError

FACTORIES = (
    "arange as_tensor empty empty_like empty_strided eye full full_like linspace logspace ones "
    "ones_like rand rand_like randint randn randn_like randperm tensor zeros zeros_like"
)
ABSENT = "CUDAGraph Event ExternalStream Stream graph max_memory_allocated memory_allocated stream"
MEMORY_BYTES = 2**29  # in one tensor
SIZED = ("empty", "full", "ones", "rand", "randint", "randn", "zeros")
METHODS = "new_empty new_full new_ones new_zeros to"


def disguise(patch, gpu):
    """`patch` is a `pytest.MonkeyPatch`."""
    with torch.device("meta"):  # PyTorch lists its factories once, and must not list our wrappers.
        torch.empty(0)
    device = gpu.device
    properties = SimpleNamespace(
        name=device.name,
        uuid=device.name,
        major=device.capability[0],
        minor=device.capability[1],
        multi_processor_count=device.sms,
        shared_memory_per_block_optin=device.shared_memory,
        L2_cache_size=device.l2_bytes,
        memory_clock_rate=device.memory_rate,
        memory_bus_width=4000,
        total_memory=8 * MEMORY_BYTES,
    )
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "set_device": None,
        "synchronize": None,
        "empty_cache": None,
        "is_current_stream_capturing": False,
        "device": nullcontext(),
        "current_stream": SimpleNamespace(cuda_stream=0, synchronize=lambda: None),
        "get_device_properties": properties,
        "get_device_name": device.name,
        "get_device_capability": device.capability,
        "mem_get_info": (properties.total_memory,) * 2,
    }
    for name, answer in answers.items():
        patch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    for name in ABSENT.split():
        patch.setattr(torch.cuda, name, _absent(name))
    for owner, names in ((torch, FACTORIES), (Tensor, METHODS)):
        for name in names.split():
            patch.setattr(owner, name, _on_the_host(getattr(owner, name)))

    def data_ptr(tensor):
        address = torch._C.TensorBase.data_ptr(tensor)
        with suppress(RuntimeError):  # It has no storage, which the product will refuse.
            gpu.allocations.note(tensor)
        return address

    patch.setattr(Tensor, "data_ptr", data_ptr)
    patch.setattr(Tensor, "is_cuda", property(lambda tensor: tensor.device.type == "cpu"))
    patch.setattr(Tensor, "get_device", lambda tensor: 0)
    patch.setattr(Tensor, "cuda", lambda tensor, *_, **__: tensor)


def _absent(name):
    """A class, since annotations and `isinstance` use some of these."""

    def refuse(*_, **__):
        raise NotEmulatedError(f"the emulator has no torch.cuda.{name}")

    return type(name, (), {"__init__": refuse})


def _on_the_host(function):
    def moved(value):
        return "cpu" if isinstance(value, str | torch.device) and "cuda" in str(value) else value

    @wraps(function)
    def call(*arguments, **options):
        if type(options.get("device")) is int:
            options["device"] = "cpu"
        if moved(options.get("device")) != options.get("device") and function.__name__ in SIZED:
            size = function(*arguments, **options | {"device": "meta"})
            if size.nbytes > MEMORY_BYTES:
                raise NotEmulatedError(f"a tensor of {size.nbytes:,} bytes is too large to emulate")
        return function(*map(moved, arguments), **{key: moved(x) for key, x in options.items()})

    return call
