"""`bwgen explain`."""

from pathlib import Path
from typing import Annotated

import typer

from bwgen.cli.options import Arch, Dims, KernelName, Settings, read_dims, read_kernel, read_schedule, write


def command(
    spec: KernelName,
    html: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write a page with diagrams and a simulated run instead."),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Of the order of events in that run.")] = 0,
    arch: Arch = "sm_100a",
    dim: Dims = None,
    settings: Settings = None,
) -> None:
    """Predict a spec's time, and show its passes, with their roles, pipelines, budgets and descriptors."""
    from bwgen.explain import explain

    loaded = read_kernel(spec)
    explanation = explain(loaded, arch or "", read_schedule(settings), read_dims(dim))
    if html:
        from bwgen.explain.page import page

        if str(html) == "-":
            typer.echo(page(explanation, seed).encode(), nl=False)
        else:
            write(html, page(explanation, seed), loaded)
    else:
        from bwgen.explain.terminal import show

        show(explanation)
