"""The command line: one module for each command."""

import re
import signal
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from .. import __version__
from ..benchmark.check import WrongResultError
from ..core import startup
from . import bench, execute, info, ladder, precompile, report, run, stress, tune
from .output import one_line

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    help="Fast matrix multiplication for GPUs. `simplegemm M N K ITERS` is short for `run`.",
)


class SizedCommand(TyperCommand):
    """A size of -1 is refused as a size, and a misspelt option as an option."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.ignore_unknown_options = any(re.match("-[0-9.]", word) for word in args)
        return super().parse_args(ctx, args)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print("simplegemm", __version__)
        raise typer.Exit


@app.callback()
def _program(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Holds the options that belong to no command."""


for sized in (run.run, ladder.ladder, stress.stress):
    app.command(cls=SizedCommand)(sized)
for command in (bench.bench, report.report, tune.tune, precompile.precompile, info.info):
    app.command()(command)
app.command("exec", context_settings=execute.SETTINGS)(execute.execute)

# typer does not export this class, and its releases keep it in different packages.
UsageError: Any = typer.BadParameter.__base__
PROGRAM_OPTIONS = ("-h", "--help", "--version")
FAILURES = (ValueError, TypeError, OSError, MemoryError, RuntimeError, WrongResultError)


def invoke(arguments: list[str]) -> int:
    """Run one command line and return its exit status."""
    if not arguments or not (arguments[0][:1].isalpha() or arguments[0] in PROGRAM_OPTIONS):
        arguments = ["run", *arguments]
    try:
        return app(arguments, prog_name="simplegemm", standalone_mode=False) or 0
    except UsageError as error:
        reason, status = f"{error.format_message()} (see simplegemm --help)", error.exit_code
    except FAILURES as error:
        if sys.flags.dev_mode:  # python -X dev shows the traceback
            raise
        reason, status = one_line(error), 1
    print("error:", *reason.split(), file=sys.stderr)
    return status


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # like Ctrl-C, saves what is done
    try:
        startup.raise_on_ctrl_c()
        sys.exit(invoke(sys.argv[1:]))
    except KeyboardInterrupt:  # typer catches only those that come while a command runs
        sys.exit(128 + signal.SIGINT)
