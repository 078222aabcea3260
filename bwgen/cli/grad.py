"""`bwgen grad`."""

from collections.abc import Sequence

import click

import bwgen
from bwgen.cli.options import Dims, SpecName, dim_option, read_dims, read_spec


@click.argument("spec")
@click.option("--wrt", metavar="NAMES", multiple=True, help="The inputs to differentiate by, as in q,k.")
@click.option("--of", metavar="NAMES", multiple=True, help="The outputs that have a gradient.")
@dim_option
def command(
    spec: SpecName, wrt: Sequence[str] | None = None, of: Sequence[str] | None = None, dim: Dims = None
) -> None:
    """Print a spec with what is worth saving, and then its backward pass."""
    inputs, outputs = (",".join(names) if names else None for names in (wrt, of))
    forward, backward = bwgen.grad(read_spec(spec), inputs, of=outputs, dims=read_dims(dim))
    click.echo(f"{forward.rstrip()}\n\n{backward}", nl=False)
