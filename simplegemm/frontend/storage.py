"""Keeps a tensor with no memory behind it from a kernel, where it would end the CUDA context."""

from torch import Tensor

from .overlap import Footprint

# A tensor whose storage was freed reports its offset as its address. No offset is this large, so a
# repeated call looks closer only at an address below this.
LARGEST_OFFSET = 2**40


def check_storage(name: str, tensor: Tensor) -> None:
    if problem := _why_unreadable(tensor):
        raise ValueError(f"{name} {problem}")


def is_readable(tensor: Tensor) -> bool:
    return _why_unreadable(tensor) is None


def _why_unreadable(tensor: Tensor) -> str | None:
    span = Footprint.of(tensor).span
    try:
        storage = tensor.untyped_storage()
        needed = span and span + tensor.storage_offset() * tensor.element_size()
        if storage.nbytes() < needed:
            return (
                f"needs {needed:,} bytes, but its storage was resized to {storage.nbytes():,}, "
                "as FSDP does to a weight between uses; pass a tensor that has its data"
            )
        if not span or (storage.device.type != "meta" and storage.data_ptr()):
            return None
    except RuntimeError:
        pass
    if type(tensor) is Tensor:
        return "has no memory of its own, as inside a torch.func transform; call gemm outside it"
    return f"is a {type(tensor).__name__} with no memory of its own; pass a plain tensor"
