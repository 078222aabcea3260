"""The `bwgen` command. Each subcommand is a module, which imports what is slow only when it runs."""

from __future__ import annotations

import atexit
import gc
import io
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

import bwgen
from bwgen.cli import bench, compile, explain, grad, run, selftest, tune
from bwgen.cli.options import BAD_INPUT, WRONG

_OBJECTS_BETWEEN_COLLECTIONS = 200_000

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
app.command("compile")(compile.command)
app.command("run")(run.command)
app.command("explain")(explain.command)
app.command("grad")(grad.command)
app.command("bench")(bench.command)
app.command("tune")(tune.command)
app.command("selftest")(selftest.command)


def _version(wanted: bool) -> None:
    if wanted:
        print(f"bwgen {bwgen.__version__}")  # type: ignore[attr-defined]
        raise typer.Exit


@app.callback(context_settings={"help_option_names": ["-h", "--help"]})
def _bwgen(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Print the version.")] = False,
) -> None:
    """Compile ten lines of mathematics to a Blackwell or Hopper matrix kernel.

    Exit status: 0 done; 1 a wrong result or a fault in the kernel; 2 bad input.
    """


def main(arguments: Sequence[str] | None = None) -> None:
    if arguments is None:
        # The process is ours. Looking for cycles among imports and IR would take a fifth of a compile.
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # "µs" or a file's name may not be in its encoding
    try:
        app(arguments, prog_name="bwgen")
    except bwgen.Error as error:
        from bwgen.sim.faults import Fault

        print(error, file=sys.stderr)
        in_kernel = isinstance(error, Fault) or error.code in ("kernel-fault", "wrong-result")
        sys.exit(WRONG if in_kernel else BAD_INPUT)
    except OSError as error:  # such as a full disk behind standard output
        print(bwgen.Error(str(error), code="system"), file=sys.stderr)
        sys.exit(BAD_INPUT)
    except MemoryError:
        print(bwgen.Error("these sizes need more memory than there is", code="memory"), file=sys.stderr)
        sys.exit(BAD_INPUT)
