"""Times whole models, stock against `simplegemm.enable()`, and compares their results and memory.

    python bench/models.py --json bench/models.json

Needs `transformers` and a GPU of 80 GB. Each workload has a process. Several compile at once,
and are then timed one at a time. The "moe" and "fused" ones add `switch_layers(fuse=True)`.
"""

import copy
import gc
import multiprocessing
import operator
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from torch import Tensor
from workloads import WORKLOADS, Workload

import simplegemm
from simplegemm.cli.info import versions
from simplegemm.core.documents import Format
from simplegemm.torch_ops.routing.ledger import LEDGER

FORMAT = Format("simplegemm-models", 1)
MODES = ("eager", "graphs", "compiled")
SIDES = {"stock": nullcontext, "enabled": simplegemm.enable}
AT_ONCE = 9  # workloads, whose shallow models must fit on the GPU together
SHALLOW_LAYERS = 2  # of the model that is compiled, and checked against fp32
# Both sides are held against the same weights in fp32. They round in different places, so their
# errors differ a little; a wrong product would be a hundred times further off.
MOST_ERROR_OVER_STOCK = 1.5

Step = Callable[[], object]


class Instance:
    def __init__(self, workload: Workload, layers: int) -> None:
        torch.manual_seed(0)
        with torch.device("cuda"):
            self.stock = ours = workload.build(layers).train(workload.trains)
            self.inputs = workload.inputs(self.stock)
        if workload.fuses:
            shared = {id(each): each for each in self.stock.parameters()}
            ours = simplegemm.switch_layers(copy.deepcopy(self.stock, shared), fuse=True)
            if "fused=True" not in str(ours):
                raise SystemExit("nothing was fused")
        self.models = dict(zip(SIDES, (self.stock, ours), strict=True))
        self.trains, self.layers = workload.trains, layers

    def results(self, model: Any) -> tuple[Tensor, ...]:
        """The gradients, or else the logits."""
        with torch.set_grad_enabled(self.trains):
            output = model(**self.inputs)
        return torch.autograd.grad(output.loss, trained(model)) if self.trains else (output.logits,)

    def steps(self, models: dict[str, Any]) -> dict[str, Step]:
        if not self.trains:
            return {side: partial(self.results, model) for side, model in models.items()}
        optimizer = torch.optim.AdamW(trained(self.stock), lr=1e-6, fused=True, capturable=True)

        def train(model: Any) -> None:
            model(**self.inputs).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return {side: partial(train, model) for side, model in models.items()}

    def errors(self) -> dict[str, float]:
        """Of each side against fp32, as a norm over the exact results' norm."""
        choices: dict[str, Tensor] = {}
        with repeatable(copy.deepcopy(self.stock).float(), choices) as model:
            exact = self.results(model)
        found = {}
        for side, context in SIDES.items():
            with context(), repeatable(self.models[side], choices) as model:
                pairs = zip(self.results(model), exact, strict=True)
            found[side] = norm([(got - wanted).norm() for got, wanted in pairs]) / norm(exact)
        return found


@contextmanager
def repeatable(model: Any, choices: dict[str, Tensor]) -> Iterator[Any]:
    """With no dropout, and with the experts in `choices`: rounding can tip a router's choice."""

    def choose(name: str, experts: Any, given: tuple) -> tuple:
        return given[0], choices.setdefault(name, given[1]), given[2]

    with ExitStack() as undo:
        undo.callback(model.train, model.training)
        for name, module in model.eval().named_modules():
            if name.endswith(".experts"):
                undo.enter_context(module.register_forward_pre_hook(partial(choose, name)))
        yield model


def trained(model: Any) -> list[Tensor]:
    return [each for each in model.parameters() if each.requires_grad]


def norm(tensors: Any) -> float:
    return float(torch.stack([each.norm() for each in tensors]).norm())


def captured(steps: dict[str, Step]) -> dict[str, Step]:
    graphs = {side: torch.cuda.CUDAGraph() for side in SIDES}
    pool = torch.cuda.graph_pool_handle()  # No result outlives its step, so they can share one.
    for side, context in SIDES.items():
        with context(), torch.cuda.graph(graphs[side], pool):
            steps[side]()
        graphs[side].replay()
    return {side: graph.replay for side, graph in graphs.items()}


def seconds_of(step: Step) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    step()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def race(steps: dict[str, Step], seconds: float) -> dict[str, list[float]]:
    """Milliseconds of each step. The sides take turns in the order ABBA, with two steps a turn."""
    samples: dict[str, list[float]] = {side: [] for side in SIDES}
    end = time.perf_counter() + seconds
    while time.perf_counter() < end or len(samples["stock"]) < 4:
        for side in (*SIDES, *reversed(SIDES)):
            with SIDES[side]():
                # Not the first: replacing PyTorch's kernels slows the step after it, on both sides.
                times = [seconds_of(steps[side]) for _ in range(3)][1:]
            samples[side] += [round(1000 * each, 3) for each in times]
    return samples


def peak_bytes(steps: dict[str, Step]) -> dict[str, int]:
    peaks = {}
    for side, context in SIDES.items():
        with context():
            torch.cuda.reset_peak_memory_stats()
            steps[side]()
            peaks[side] = torch.cuda.max_memory_allocated()
    return peaks


def measure(
    instance: Instance, steps: dict[str, Step], mode: str, seconds: float
) -> dict[str, Any]:
    steps["stock"]()  # The optimizer allocates its state.
    row = {"mode": mode, "layers": instance.layers, "peak_bytes": peak_bytes(steps)}
    counts = LEDGER.calls_by_reason()
    # Switched layers call our kernels directly, so a fused model's count leaves theirs out.
    row |= {"products": counts.total(), "our_products": counts[None]}
    samples = race(captured(steps) if mode == "graphs" else steps, seconds)
    # Each pair is from neighbouring turns, so a slow spell of the host falls on both of its steps.
    speedup = statistics.median(map(operator.truediv, *samples.values()))
    return row | {"speedup": round(speedup, 4), "milliseconds": samples}


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def work(name: str, modes: list[str], seconds: float, parent: Any) -> None:
    """Sends None when it has compiled, waits for its turn, and then sends its rows."""
    workload = WORKLOADS[name]
    shallow = Instance(workload, SHALLOW_LAYERS)
    compiled = {side: torch.compile(model) for side, model in shallow.models.items()}
    with simplegemm.enable():
        for model in [shallow.models["enabled"]] + [*compiled.values()] * ("compiled" in modes):
            shallow.results(model)
            free_memory()
    parent.send(None)
    parent.recv()
    about = {"workload": name, "gpu": torch.cuda.get_device_name(), "errors": shallow.errors()}
    if "compiled" in modes:
        parent.send(about | measure(shallow, shallow.steps(compiled), "compiled", seconds))
    del shallow, compiled, model
    if rest := [mode for mode in modes if mode != "compiled"]:
        full = Instance(workload, workload.layers)
        steps = full.steps(full.models)
        for mode in rest:
            parent.send(about | measure(full, steps, mode, seconds))


def messages(pipe: Any) -> Any:
    while True:
        try:
            yield pipe.recv()
        except EOFError:
            return


def rows_of(names: list[str], modes: list[str], seconds: float) -> Iterator[dict[str, Any]]:
    fork, pipes = multiprocessing.get_context("fork"), []
    for name in names:
        pipe, child_end = fork.Pipe()
        fork.Process(target=work, args=(name, modes, seconds, child_end), daemon=True).start()
        child_end.close()
        pipes.append(pipe)
    for pipe in [pipe for pipe in pipes if next(messages(pipe), "failed") is None]:
        pipe.send(None)
        yield from messages(pipe)


def line(row: dict[str, Any]) -> str:
    stock, enabled = map(statistics.median, row["milliseconds"].values())
    memory, error = (row[key]["enabled"] / row[key]["stock"] for key in ("peak_bytes", "errors"))
    return (
        f"{row['workload']:<15}{row['mode']:<9}{row['layers']:>3} layers {stock:8.2f} ms, "
        f"enabled {enabled:8.2f}: {row['speedup']:.3f}. Memory x{memory:.3f}, error x{error:.2f}, "
        f"{row['our_products']} of {row['products']} products"
    )


def main(
    names: Annotated[list[str] | None, typer.Argument(help=" ".join(WORKLOADS))] = None,
    modes: Annotated[list[str] | None, typer.Option("--mode", help=" ".join(MODES))] = None,
    seconds: Annotated[float, typer.Option(min=0, help="Of timing, for each figure.")] = 3,
    json: Path | None = None,
) -> None:
    names, modes = names or list(WORKLOADS), modes or list(MODES)
    if unknown := {*names} - {*WORKLOADS} | {*modes} - {*MODES}:
        raise SystemExit(f"{', '.join(unknown)} is unknown; see --help")
    if not torch.cuda.device_count():
        raise SystemExit("this benchmark needs a GPU")
    rows = []
    for first in range(0, len(names), AT_ONCE):
        for row in rows_of(names[first : first + AT_ONCE], modes, seconds):
            rows.append(row)
            print(line(row), flush=True)
            if json:
                FORMAT.write(json, {"versions": versions(), "rows": rows})
    if len(rows) < len(names) * len(modes):
        raise SystemExit("some workloads failed")
    for row in rows:
        if not row["errors"]["enabled"] <= MOST_ERROR_OVER_STOCK * row["errors"]["stock"]:
            raise SystemExit(f"{row['workload']} is further from fp32 than stock: {row['errors']}")


if __name__ == "__main__":
    typer.run(main)
