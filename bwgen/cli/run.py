"""`bwgen run`."""

from enum import StrEnum
from typing import Annotated

import typer

import bwgen
from bwgen.cli.options import WRONG, Arch, Dims, KernelName, Settings, read_dims, read_kernel, read_schedule


class Device(StrEnum):
    AUTO = "auto"
    GPU = "gpu"
    SIM = "sim"


def command(
    spec: KernelName,
    device: Annotated[Device, typer.Option(help="auto is the GPU if one can run it.")] = Device.AUTO,
    seed: Annotated[int, typer.Option(min=0, help="Of the inputs, and of the simulator's order.")] = 0,
    arch: Arch = None,
    dim: Dims = None,
    settings: Settings = None,
) -> None:
    """Launch on example inputs, and compare with the reference."""
    kernel = bwgen.build(
        read_kernel(spec), arch, device.value, read_schedule(settings), read_dims(dim), seed=seed
    )
    inputs, has_equations = kernel.example_inputs(seed), kernel.spec.has_equations
    verdict = kernel.check(**inputs) if has_equations else None
    if not has_equations:
        kernel(**inputs)
    sizes = ", ".join(f"{name} = {size}" for name, size in kernel.dims.items())
    print(f"{kernel.spec.name}{f' ({sizes})' if sizes else ''} ran {kernel.place}")
    for note in kernel.last_report.notes if kernel.last_report else ():
        print(note)
    print("its interface has no equations to judge the result by" if verdict is None else verdict)
    if verdict is not None and not verdict.passed:
        raise typer.Exit(WRONG)
