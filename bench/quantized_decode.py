"""Times a decoding step of Llama 3 8B's shape in a CUDA graph: quantized, against stock bf16.

    python bench/quantized_decode.py --json bench/quantized_decode.json

Both sides run as transformers wrote them, and then through torch.compile. Needs a GPU of 32 GB.
"""

import statistics
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from models import Step, free_memory, seconds_of
from torch import Tensor
from workloads import RewindingCache, decode, llama

import simplegemm
from simplegemm.cli.info import versions
from simplegemm.core.documents import Format
from simplegemm.torch_ops.quantized.modules import QuantizedLinear

FORMAT = Format("simplegemm-quantized-decode", 1)
ROUNDS = 25
CHECKED_LAYERS = 2
# As in models.py: both sides round in their own places, and a wrong product is far further off.
MOST_ERROR_OVER_STOCK = 1.5


class Side:
    def __init__(self, layers: int, batch: int, format: str | None) -> None:
        torch.manual_seed(0)
        free_memory()
        self.others_bytes = torch.cuda.memory_allocated()
        with torch.device("cuda"):
            self.model = llama(layers).eval().requires_grad_(False)
            self.inputs = decode(batch, self.model)
        self.cache = self.inputs["past_key_values"]
        if format:
            simplegemm.switch_layers(self.model, quantize=format, fuse=True)

    def step(self) -> Tensor:
        return self.model(**self.inputs).logits

    def compile(self) -> None:
        """One compiled layer serves for all, once each finds its keys at the start of a cache."""
        for layer, keys in zip(self.model.model.layers, self.cache.layers, strict=True):
            own, layer.self_attn.layer_idx = RewindingCache(), 0
            own.layers = [keys]
            layer.forward = torch.compile(layer.forward, fullgraph=True)
            layer.register_forward_pre_hook(partial(with_cache, own), with_kwargs=True)

    def peak_bytes(self) -> int:
        """Call this before another side is built."""
        self.step()
        free_memory()
        torch.cuda.reset_peak_memory_stats()
        self.step()
        return torch.cuda.max_memory_allocated() - self.others_bytes

    def captured(self) -> Step:
        self.step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self.step()
        graph.replay()
        return graph.replay


def with_cache(cache: RewindingCache, layer: Any, arguments: tuple, options: dict) -> tuple:
    """Releases of transformers differ in what they call it. Some also make a mask only during a
    capture, when nothing can compile. One token needs none.
    """
    options = {k: cache if isinstance(x, RewindingCache) else x for k, x in options.items()}
    return arguments, options | {"attention_mask": None}


def errors(batch: int, format: str) -> dict[str, float]:
    """Of each side against fp32, when all three have the quantized weights' values."""
    ours, stock = Side(CHECKED_LAYERS, batch, format), Side(CHECKED_LAYERS, batch, None)
    for name, layer in ours.model.named_modules():
        if isinstance(layer, QuantizedLinear):
            stock.model.get_submodule(name).weight.copy_(layer.weight)
    found = {"stock": stock.step(), "quantized": ours.step()}
    stock.model.float()
    exact = stock.step()
    return {side: float((each - exact).norm() / exact.norm()) for side, each in found.items()}


def race(sides: dict[str, Side]) -> dict[str, list[float]]:
    """Milliseconds of each step. The sides take turns in the order ABBA."""
    steps = {name: side.captured() for name, side in sides.items()}
    samples: dict[str, list[float]] = {name: [] for name in steps}
    for name in (*steps, *reversed(steps)) * ROUNDS:
        samples[name].append(round(1000 * seconds_of(steps[name]), 3))
    return samples


def main(
    format: str = "int4",
    batch: Annotated[int, typer.Option(min=1)] = 1,
    layers: Annotated[int, typer.Option(min=1)] = 32,
    compile: Annotated[bool, typer.Option(help="Add the row for torch.compile.")] = True,
    json: Path | None = None,
) -> None:
    if not torch.cuda.device_count():
        raise SystemExit("this benchmark needs a GPU")
    found = errors(batch, format)
    if not found["quantized"] <= MOST_ERROR_OVER_STOCK * found["stock"]:
        raise SystemExit(f"the quantized model is further from fp32 than stock: {found}")
    sides, peaks = {}, {}
    for name, own in {"quantized": format, "stock": None}.items():
        sides[name] = Side(layers, batch, own)
        peaks[name] = sides[name].peak_bytes()
    print(f"{format} takes {peaks['quantized'] / peaks['stock']:.1%} of bf16's memory")
    shared: dict[str, Any] = {"quantize": format, "batch": batch, "layers": layers}
    shared |= {"gpu": torch.cuda.get_device_name(), "errors": found, "peak_bytes": peaks}
    rows = []
    for is_compiled in (False, True)[: 1 + compile]:
        if is_compiled:
            for side in sides.values():
                side.compile()
        samples = race(sides)
        stock, ours = (statistics.median(samples[name]) for name in ("stock", "quantized"))
        speedup, mode = round(stock / ours, 4), "compiled" if is_compiled else "as written"
        print(f"{mode}: bf16 {stock:.2f} ms, {format} {ours:.2f} ms, {speedup:.2f} times as fast")
        rows.append(shared | {"compiled": is_compiled, "milliseconds": samples, "speedup": speedup})
        if json:
            FORMAT.write(json, {"versions": versions(), "rows": rows})


if __name__ == "__main__":
    typer.run(main)
