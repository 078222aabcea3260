"""`bwgen bench`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import bwgen
from bwgen.cli.options import (
    Arch,
    Dims,
    Settings,
    SpecName,
    kernel_options,
    read_dims,
    read_schedule,
    read_spec,
)

if TYPE_CHECKING:
    from bwgen.measure.subject import Figures, Subject


@kernel_options
def command(spec: SpecName, arch: Arch = None, dim: Dims = None, settings: Settings = None) -> None:
    """Check it and time it on the GPU, beside cuBLAS, cuDNN or a copy."""
    from bwgen.kernels.gemm.summary import schedule_lines

    with on_card(spec, arch, dim, settings) as subject:
        kernel = subject.build(read_schedule(settings))
        subject.check(kernel)
        (figures,) = subject.figures([kernel])
    print(*figure_lines(subject, {"bwgen": figures}), sep="\n")
    for each in kernel.compiled_for(**subject.inputs).passes:
        if each.schedule:
            print("", *schedule_lines(each.plan, each.name), sep="\n")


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
    peer = subject.peer
    for name, side in sides.items():
        rates = (
            f"{side.tflops:9,.1f} TFLOP/s" * bool(peer.operations) + f"{side.gigabytes_per_second:8,.0f} GB/s"
        )
        yield f"  {name:12}{side.seconds * 1e6:10,.1f} µs{rates}  {side.ratio:.3f} x {peer.library}"
    if peer.operations:
        rate = f"{peer.operations / side.peer_seconds / 1e12:9,.1f} TFLOP/s"
    else:
        rate = f"{subject.moved / side.peer_seconds / 1e9:8,.0f} GB/s"
    yield f"  {peer.name:12}{side.peer_seconds * 1e6:10,.1f} µs{rate}   {peer.work}"
