"""Keeps modules that have moved since a release importable under their released names."""

import sys
from importlib import import_module

MOVED = {
    "core": ("device", "documents", "dtypes", "plans", "problem", "rewrite", "shipped"),
    "frontend": ("api", "arrays", "calls", "operands", "overlap", "reference"),
}


def alias_released_modules() -> None:
    for folder, names in MOVED.items():
        for name in names:
            module = import_module(f"simplegemm.{folder}.{name}")
            sys.modules[f"simplegemm.{name}"] = module
            setattr(sys.modules["simplegemm"], name, module)
    sys.modules["simplegemm.torch_ops.custom_op"] = import_module("simplegemm.frontend.custom_op")
