"""The `bwgen` command. Each subcommand is a module, which imports what is slow only when it runs."""

from __future__ import annotations

import atexit
import gc
import inspect
import io
import sys
from collections.abc import Callable, Sequence

import click

import bwgen
from bwgen.cli import bench, compile, explain, grad, run, selftest, tune
from bwgen.cli.options import BAD_INPUT, WRONG

_OBJECTS_BETWEEN_COLLECTIONS = 200_000

_SPEC = "SPEC is a .bwk file, or the name of a sample, such as gemm."
_KERNEL = "SPEC is a .bwk file, a sample such as gemm, or a tile kernel as FILE.py or FILE.py:NAME."


def _command(name: str, function: Callable[..., None], epilog: str = "") -> click.Command:
    """Its options have the function's defaults."""
    parameters = inspect.signature(function).parameters.values()
    defaults = {each.name: each.default for each in parameters if each.default not in (None, each.empty)}
    return click.command(name, epilog=epilog, context_settings={"default_map": defaults})(function)


@click.group(
    commands=[
        _command("compile", compile.command, _KERNEL),
        _command("run", run.command, _KERNEL),
        _command("explain", explain.command, _KERNEL),
        _command("grad", grad.command, _SPEC),
        _command("bench", bench.command, _SPEC),
        _command("tune", tune.command, _SPEC),
        _command("selftest", selftest.command),
    ],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(package_name="bwgen", message="bwgen %(version)s", help="Print the version.")
def app() -> None:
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
