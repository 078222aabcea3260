"""`bwgen grad`."""

from typing import Annotated

import typer

import bwgen
from bwgen.cli.options import Dims, SpecName, read_dims, read_spec


def command(
    spec: SpecName,
    wrt: Annotated[
        list[str] | None,
        typer.Option("--wrt", metavar="NAMES", help="The inputs to differentiate by, as in q,k."),
    ] = None,
    of: Annotated[
        list[str] | None, typer.Option("--of", metavar="NAMES", help="The outputs that have a gradient.")
    ] = None,
    dim: Dims = None,
) -> None:
    """Print a spec with what is worth saving, and then its backward pass."""
    inputs, outputs = (",".join(names) if names else None for names in (wrt, of))
    forward, backward = bwgen.grad(read_spec(spec), inputs, of=outputs, dims=read_dims(dim))
    typer.echo(f"{forward.rstrip()}\n\n{backward}", nl=False)
