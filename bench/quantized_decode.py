"""Times a decoding step of Llama 3 8B's shape in a CUDA graph: quantized, against stock bf16.

    python bench/quantized_decode.py --json bench/quantized_decode.json

Needs `transformers` and a GPU of 32 GB. A side's memory is its peak while it is alone there.
"""

import statistics
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from models import Step, free_memory, seconds_of
from torch import Tensor
from workloads import decode, llama

import simplegemm
from simplegemm.cli.info import versions
from simplegemm.core.documents import Format
from simplegemm.torch_ops.quantized.modules import QuantizedLinear

FORMAT = Format("simplegemm-quantized-decode", 1)
ROUNDS = 50
CHECKED_LAYERS = 2
# As in models.py: both sides round in their own places, and a wrong product is far further off.
MOST_ERROR_OVER_STOCK = 1.5


class Side:
    def __init__(self, layers: int, batch: int, format: str | None) -> None:
        torch.manual_seed(0)
        with torch.device("cuda"):
            self.model = llama(layers).eval().requires_grad_(False)
            self.inputs = decode(batch, self.model)
        if format:
            simplegemm.switch_layers(self.model, quantize=format, fuse=True)

    def step(self) -> Tensor:
        return self.model(**self.inputs).logits

    def peak_bytes(self) -> int:
        self.step()
        free_memory()
        torch.cuda.reset_peak_memory_stats()
        self.step()
        return torch.cuda.max_memory_allocated()

    def captured(self) -> Step:
        self.step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self.step()
        graph.replay()
        return graph.replay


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
    compile: Annotated[bool, typer.Option(help="Both sides go through torch.compile.")] = False,
    json: Path | None = None,
) -> None:
    if not torch.cuda.device_count():
        raise SystemExit("this benchmark needs a GPU")
    row: dict[str, Any] = {"quantize": format, "batch": batch, "layers": layers}
    row |= {"compiled": compile, "gpu": torch.cuda.get_device_name()}
    row["errors"] = errors(batch, format)
    if not row["errors"]["quantized"] <= MOST_ERROR_OVER_STOCK * row["errors"]["stock"]:
        raise SystemExit(f"the quantized model is further from fp32 than stock: {row['errors']}")
    formats = {"stock": None, "quantized": format}
    row["peak_bytes"] = {name: Side(layers, batch, x).peak_bytes() for name, x in formats.items()}
    sides = {name: Side(layers, batch, formats[name]) for name in reversed(formats)}
    if compile:
        for side in sides.values():
            side.model.compile(fullgraph=True)
    row["milliseconds"] = race(sides)
    stock, ours = (statistics.median(row["milliseconds"][name]) for name in formats)
    row["speedup"] = round(stock / ours, 4)
    memory = row["peak_bytes"]["quantized"] / row["peak_bytes"]["stock"]
    print(
        f"bf16 {stock:.2f} ms, {format} {ours:.2f} ms: {row['speedup']:.2f} times as fast, "
        f"in {memory:.1%} of the memory"
    )
    if json:
        FORMAT.write(json, {"versions": versions(), "rows": [row]})


if __name__ == "__main__":
    typer.run(main)
