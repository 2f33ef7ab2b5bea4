"""Finds a checkpoint's quantized weights, and the parameter of the model that each stands for.

The tensors' names decide which layers are quantized. Each format's config lists them in a way of
its own, and often under names that transformers has since changed.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from transformers import core_model_loading as loading

from ..quantized.modules import PREFIX
from .methods import UNUSED, Method

# Experts that are stored in one tensor have its companions beside it, as `down_proj_scales`.
_OF_ALL_EXPERTS = re.compile(r"(.*\.(?:gate_up|up|down)_proj)((?:_(?!bias)\w+)?)")
_OF_OURS = re.compile(rf".*\.{PREFIX}\w+\.\w+")


class Piece(NamedTuple):
    """One stored weight: a whole parameter, or one expert's part of it."""

    name: str  # in the checkpoint
    keys: dict[str, str]  # the checkpoint's key for each name that the format's reader takes
    expert: int | None = None
    part: int = 0  # 1 for the up projection, which follows the gate


class Names:
    """How transformers turns a checkpoint's keys into the model's."""

    def __init__(self, model: Any, conversions: list) -> None:
        self.state, self.prefix = model.state_dict(), model.base_model_prefix
        self.renamings = [each for each in conversions if isinstance(each, loading.WeightRenaming)]
        self.converters = [each for each in conversions if each not in self.renamings]

    def renamed(self, key: str) -> str:
        return loading.rename_source_key(key, self.renamings, [])[0]

    def in_model(self, key: str, state: Any = None, converts: bool = True) -> tuple[Any, Any]:
        """The model's key or None, and the pattern of any converter that leads to it."""
        state = self.state if state is None else state
        for rules in ((self.renamings, self.converters if converts else []), ([], [])):
            target, pattern = loading.rename_source_key(key, *rules, self.prefix, state)
            if target in state:
                return target, pattern
        return None, None


def locate(keys: Iterable[str], method: Method | None, names: Names) -> dict[str, list[Piece]]:
    """The pieces of each quantized parameter. What the model lacks is left to transformers."""
    found = defaultdict(list)
    if method is None:
        slots = {"{}.{}{}.header".format(*_split(key, PREFIX)): key for key in names.state}
        for name, tensors in _grouped(keys, _as_ours).items():
            slot, _ = names.in_model(f"{name}.header", slots, converts=False)
            if slot is not None:
                found[slots[slot]].append(Piece(name, tensors))
        return found
    for name, tensors in _grouped(keys, _as_published).items():
        if not any(sign in tensors for sign in method.signs):
            continue
        target, pattern = names.in_model(name)
        if target is None:
            continue
        if others := tensors.keys() - {*method.names, *UNUSED, "bias"}:
            raise ValueError(f"{name} has {', '.join(sorted(others))}, which cannot be read")
        piece = Piece(name, {each: key for each, key in tensors.items() if each != "bias"})
        found[target].append(piece if pattern is None else _of_expert(piece, pattern, names))
    return found


def _split(key: str, infix: str) -> tuple[str, str, str]:
    path, _, name = key.rpartition(".")
    return path, infix, name


def _grouped(keys: Iterable[str], split: Any) -> dict[str, dict[str, str]]:
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for key in keys:
        if names := split(key):
            groups[names[0]][names[1]] = key
    return groups


def _as_published(key: str) -> tuple[str, str]:
    """The key that the weight would have if it were not quantized, and this tensor's name."""
    if match := _OF_ALL_EXPERTS.fullmatch(key):
        return match[1], "weight" + match[2]
    path, _, name = key.rpartition(".")
    return f"{path}.weight", name


def _as_ours(key: str) -> tuple[str, str] | None:
    return key.rpartition(".")[::2] if _OF_OURS.fullmatch(key) else None


def _of_expert(piece: Piece, pattern: str, names: Names) -> Piece:
    """Of all that a converter may do to a weight, only joining experts can be done to codes."""
    converter = next(each for each in names.converters if pattern in each.source_patterns)
    steps = [(type(each), getattr(each, "dim", None)) for each in converter.operations]
    joining = [(loading.MergeModulelist, 0), (loading.Concatenate, 1)]
    number = re.search(r"\.(\d+)\.\w+\.weight$", piece.name)
    if not number or steps not in (joining[:1], joining):
        done = ", ".join(kind.__name__ for kind, _ in steps)
        raise ValueError(
            f"transformers rearranges {piece.name} as it loads ({done}), which cannot be done to a "
            "quantized weight"
        )
    return piece._replace(expert=int(number[1]), part=converter.source_patterns.index(pattern))
