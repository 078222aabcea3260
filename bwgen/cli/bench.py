"""`bwgen bench`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import bwgen
from bwgen.cli.options import Arch, Dims, Settings, SpecName, read_dims, read_schedule, read_spec

if TYPE_CHECKING:
    from bwgen.measure.subject import Figures, Subject


def command(spec: SpecName, arch: Arch = None, dim: Dims = None, settings: Settings = None) -> None:
    """Check it and time it on the GPU, beside cuBLAS."""
    from bwgen.kernels.gemm.summary import schedule_lines

    with on_card(spec, arch, dim, settings) as subject:
        kernel = subject.build(read_schedule(settings))
        subject.check(kernel)
        (figures,) = subject.figures([kernel])
    print(*figure_lines(subject, {"bwgen": figures}), sep="\n")
    print("", *schedule_lines(kernel.compiled_for(**subject.inputs).plan), sep="\n")


@contextmanager
def on_card(spec: str, arch: str | None, dim: Dims, settings: Settings) -> Iterator[Subject]:
    """Mistakes in the spec and the options are reported before a missing GPU, and before torch is loaded."""
    from bwgen.compiler import find_target
    from bwgen.measure.card import Card

    loaded = read_spec(spec)
    kernel = bwgen.build(loaded, arch, "auto", read_schedule(settings), read_dims(dim))
    card = Card(find_target(arch) if arch else None)

    from bwgen.measure.subject import Subject

    sizes = ", ".join(f"{name} = {size}" for name, size in kernel.dims.items())
    print(f"{loaded.name}{f' ({sizes})' if sizes else ''} on {card.name}", flush=True)
    with card.plain_errors():
        yield Subject(card, loaded, kernel.dims)


def figure_lines(subject: Subject, sides: dict[str, Figures]) -> Iterator[str]:
    for name, side in sides.items():
        rates = f"{side.tflops:9,.1f} TFLOP/s{side.gigabytes_per_second:8,.0f} GB/s"
        yield f"  {name:12}{side.seconds * 1e6:10,.1f} µs{rates}  {side.ratio:.3f} x cuBLAS"
    peer_tflops = subject.sizes.operations / side.peer_seconds / 1e12
    bare = f"the bare product, {subject.sizes}"
    yield f"  {side.peer:12}{side.peer_seconds * 1e6:10,.1f} µs{peer_tflops:9,.1f} TFLOP/s   {bare}"
