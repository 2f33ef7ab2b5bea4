"""Other libraries' kernels, which `bench` times beside the vendor's where they are installed.

Each has a process of its own: quack patches the DSL, and none of them may take a run down.
"""

import json
import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.dtypes import BF16
from . import compare
from .cases import Case
from .layer_cases import LayerCase
from .layer_operands import LayerOperands
from .results import RowResult
from .timing import Work

QUACK_GATES = {"silu": "swiglu", "gelu_tanh": "geglu", "relu": "reglu"}
INNER_K_TILES = 8


def _quack(case: LayerCase, data: LayerOperands) -> Work:
    """Untuned, as we are. It wants the rows of the gate and of B in turn."""
    quack, options = import_module("quack.gemm_interface"), dict[str, Any](tuned=False)
    if data.ends is not None:
        starts = torch.cat((data.ends.new_zeros(1), data.ends))
        options["cu_seqlens_m" if case.groups else "cu_seqlens_k"] = starts
    if not case.gate:
        return partial(quack.gemm, data.a, data.weights.mT, out=data.c, **options)
    paired = torch.stack(data.weights.chunk(2, -2), -2).flatten(-3, -2)
    options |= {"activation": QUACK_GATES[str(case.activation)], "store_preact": False}
    return lambda: quack.gemm_gated(data.a, paired.mT, postact_out=data.c, **options)[1]


def _humming(case: LayerCase, data: LayerOperands) -> Work:
    scheme = {"dtype": "int4", "group_size": data.quantized[0].group_size or 0}
    sizes = {"shape_n": case.n, "shape_k": case.k, "torch_dtype": case.dtype.torch}
    layer = import_module("humming.layer").HummingLayer(weight_config=scheme, **sizes).cuda()
    layer.load_from_unquantized(data.weights)
    layer.transform()
    # Its own choice for this M. Left to itself, it would first compile its choices for every M.
    choice = import_module("humming.tune").get_heuristics_config(layer.humming_config, case.m)
    return partial(layer, data.a, data.c, tuning_config=json.dumps(choice))


def _int4pack(case: LayerCase, data: LayerOperands) -> Work:
    """Its weights are `(code - 8) * scale + shift`, two to a byte with the first on top."""
    codes, scales, *_ = (weight := data.quantized[0]).unpack()
    packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], INNER_K_TILES)
    terms = torch.stack((scales.mT, torch.zeros_like(scales.mT)), -1).contiguous()
    return partial(torch._weight_int4pack_mm, data.a, packed, weight.group_size or 0, terms)


def _suits_quack(case: LayerCase) -> bool:
    is_its_kind = case.activation in QUACK_GATES if case.gate else not case.activation
    has_extras = case.bias or case.epilogue or case.weights or case.scales
    return is_its_kind and not has_extras and case.dtype.size == case.output.size == 2


def _is_plain_int4(case: LayerCase) -> bool:
    has_extras = case.gate or case.groups or case.bias or case.activation or case.epilogue
    is_usual = case.weights == "int4" and not (case.zero_point or case.scale_dtype)
    return is_usual and not has_extras and case.output == case.dtype


class Rival(NamedTuple):
    package: str
    suits: Callable[[LayerCase], bool]
    work: Callable[[LayerCase, LayerOperands], Work]  # which returns its result
    agreement: float = 0.02  # with the peer's result. It shows that both mean the same product.


RIVALS = {
    "quack": Rival("quack", _suits_quack, _quack),
    "Humming": Rival("humming", _is_plain_int4, _humming, 0.25),  # It rounds the weights again.
    "int4pack": Rival("torch", lambda x: _is_plain_int4(x) and x.dtype == BF16, _int4pack),
}


def added_to(row: RowResult, case: Case, seconds: float) -> RowResult:
    """With the times of each rival that suits the case, or the reason that it has none."""
    for name, rival in RIVALS.items():
        if not (isinstance(case, LayerCase) and rival.suits(case) and find_spec(rival.package)):
            continue
        torch.cuda.empty_cache()
        job = (name, case, list(row.times), seconds, torch.cuda.current_device())
        try:
            shares = _process(name).submit(_time_beside_peer, *job).result()
        except Exception as error:  # whatever another library raises
            if isinstance(error, BrokenExecutor):
                _process.cache_clear()
            cause = f"{type(error).__name__}: {error}".strip().partition("\n")[0]
            row = replace(row, no_rivals=row.no_rivals | {name: cause})
            continue
        times = {
            method: replace(x, rivals_us=x.rivals_us | {name: shares[method] * x.peer_us})
            for method, x in row.times.items()
        }
        row = replace(row, times=times)
    return row


@cache
def _process(name: str) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _time_beside_peer(
    name: str, case: LayerCase, methods: Sequence[str], seconds: float, device: int
) -> dict[str, float]:
    """Its time over the peer's, by method. The peer links this process's clock to ours."""
    torch.cuda.set_device(device)
    rival, data = RIVALS[name], case.operands()
    try:
        right = _result_of(case.peer(data))
        data.c.zero_()
        if (
            not (_result_of(rival.work(case, data)) - right).norm()
            <= rival.agreement * right.norm()
        ):
            raise ValueError("its result is not the product")
        contenders: list = [partial(rival.work, case), case.peer]
        times = compare.time_each(case, data, contenders, methods, seconds)
    finally:
        del data
        torch.cuda.empty_cache()
    return {method: own / peer for method, (own, peer) in times.items()}


def _result_of(work: Work) -> Tensor:
    return torch.as_tensor(work()).to(torch.float32, copy=True)
