"""`bwgen compile`."""

import sys
from enum import StrEnum
from pathlib import Path

import click

import bwgen
from bwgen.cli.options import (
    FILE,
    Arch,
    Dims,
    Settings,
    SpecName,
    kernel_options,
    read_dims,
    read_kernel,
    read_schedule,
    write,
)


class Form(StrEnum):
    PTX = "ptx"
    CUDA = "cuda"
    CUBIN = "cubin"
    IR = "ir"


@click.option(
    "--emit",
    type=click.Choice(Form, case_sensitive=False),
    help="cuda is one .cu file with a C launch function.",
)
@click.option("--output", "-o", type=FILE, metavar="FILE", help="Write here.")
@kernel_options
def command(
    spec: SpecName,
    emit: Form = Form.PTX,
    output: Path | None = None,
    arch: Arch = "sm_100a",
    dim: Dims = None,
    settings: Settings = None,
) -> None:
    """Print a spec's PTX."""
    loaded = read_kernel(spec)
    compiled = bwgen.compile(loaded, arch or "", read_schedule(settings), read_dims(dim))
    content: str | bytes = getattr(compiled, emit.value)
    if output and str(output) != "-":
        write(output, content, loaded)
    elif emit is Form.CUBIN and sys.stdout.isatty():
        raise bwgen.Error("a cubin is not text", code="unwritable", fix="write it to a file with `-o`")
    else:
        click.echo(content.encode() if isinstance(content, str) else content, nl=False)
