import ast
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from test_repeated_calls import CHANGES, tensor

import simplegemm
from simplegemm.core import private_torch

WITHOUT_THEM = """
import sys, torch

for path in sys.argv[1:]:
    owner, _, name = f"torch.{path}".rpartition(".")
    if name in vars(eval(owner)):
        delattr(eval(owner), name)
import simplegemm

print(simplegemm.gemm(torch.ones(8, 8), torch.ones(8, 8)).sum().item())
"""


def test_this_pytorch_still_has_every_private_name():
    """One that has gone costs host time on every call: find what replaces it."""
    gone = {path for path, is_found in private_torch.FOUND.items() if not is_found}
    is_for_gpus = torch.version.cuda or torch.version.hip
    assert {path for path in gone if is_for_gpus or not path.startswith("_C._cuda_")} == set()


def test_a_pytorch_without_them_imports_and_multiplies():
    command = [sys.executable, "-c", WITHOUT_THEM, *private_torch.FOUND]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "512.0\n"), done.stderr


@pytest.mark.filterwarnings("ignore:.*(prototype|beta)")
def test_the_public_guard_tells_the_same_tensors_apart(monkeypatch):
    others = [change() for change in CHANGES.values()]
    others += [
        tensor(8, 8),
        tensor(8, 9),
        tensor(8, 8, dtype=torch.float64),
        tensor(8, 8).to("meta"),
    ]
    others += [torch._neg_view(tensor(8, 8)), torch.zeros(8, 8, dtype=torch.complex64)]
    private = list(map(private_torch.guard(tensor(8, 8)), others))
    monkeypatch.setattr(private_torch, "_TensorGuards", None)
    assert list(map(private_torch.guard(tensor(8, 8)), others)) == private and any(private)


def imported_names(path):
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_no_module_imports_a_private_name_of_pytorch():
    files = Path(simplegemm.__file__).parent.rglob("*.py")
    found = [name for path in files for name in imported_names(path)]
    private = {name for name in found if name.startswith("torch.") and "._" in name}
    assert private <= {"torch.utils._python_dispatch"}  # PyTorch's manual imports modes from it.
