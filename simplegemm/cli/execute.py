"""`simplegemm exec`: run a script under `simplegemm.enable()`."""

import runpy
import signal
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from ..torch_ops.routing import enabling

# Everything after the script's name is the script's, even --help.
SETTINGS = {"allow_interspersed_args": False}


def execute(
    script: Annotated[str, typer.Argument(help="A Python file, or with -m a module.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="The script's own.")] = None,
    is_module: Annotated[bool, typer.Option("-m", help="Run a module, as python -m.")] = False,
    batch_invariant: Annotated[
        bool, typer.Option("--batch-invariant", help="Make a row's bits independent of its batch.")
    ] = False,
    record: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Add each problem to this suite file.")
    ] = None,
    precision: Annotated[
        str | None, typer.Option(help="For the types that offer it. Default: PyTorch's settings.")
    ] = None,
    summary: Annotated[
        bool, typer.Option("--summary", help="At the end, print what ran where to stderr.")
    ] = False,
) -> None:
    """Run a Python script with its matrix products on simplegemm's kernels."""
    if not is_module and not Path(script).exists():
        raise FileNotFoundError(f"there is no script {script}; a module's name goes after -m")
    enabling.enable(
        batch_invariant=batch_invariant, record=record, precision=precision and precision.lower()
    )
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # The other commands treat it as Ctrl-C.
    sys.argv = [script, *(arguments or ())]
    if not sys.flags.safe_path:
        sys.path[0] = str(Path.cwd() if is_module else Path(script).resolve().parent)
    try:
        if is_module:
            runpy.run_module(script, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(script, run_name="__main__")
    except Exception as error:  # It is the script's, so it is shown as Python would show it.
        sys.excepthook(type(error), error, error.__traceback__)
        raise typer.Exit(1) from None
    finally:
        if summary:
            with redirect_stdout(sys.stderr):
                enabling.summary()
