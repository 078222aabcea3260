"""`bwgen explain`."""

from pathlib import Path

import click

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


@click.option(
    "--html", type=FILE, metavar="FILE", help="Write a page with diagrams and a simulated run instead."
)
@click.option("--seed", type=click.IntRange(0), help="Of the order of events in that run.")
@kernel_options
def command(
    spec: SpecName,
    html: Path | None = None,
    seed: int = 0,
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
            click.echo(page(explanation, seed).encode(), nl=False)
        else:
            write(html, page(explanation, seed), loaded)
    else:
        from bwgen.explain.terminal import show

        show(explanation)
