"""`bwgen compile`."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

import bwgen
from bwgen.cli.options import Arch, Dims, KernelName, Settings, read_dims, read_kernel, read_schedule, write


class Form(StrEnum):
    PTX = "ptx"
    CUDA = "cuda"
    CUBIN = "cubin"
    IR = "ir"


def command(
    spec: KernelName,
    emit: Annotated[Form, typer.Option(help="cuda is one .cu file with a C launch function.")] = Form.PTX,
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write here.")] = None,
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
        typer.echo(content.encode() if isinstance(content, str) else content, nl=False)
