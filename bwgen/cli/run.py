"""`bwgen run`."""

import sys
from enum import StrEnum

import click

import bwgen
from bwgen.cli.options import (
    WRONG,
    Arch,
    Dims,
    Settings,
    SpecName,
    kernel_options,
    read_dims,
    read_kernel,
    read_schedule,
)


class Device(StrEnum):
    AUTO = "auto"
    GPU = "gpu"
    SIM = "sim"


@click.option(
    "--device",
    type=click.Choice(Device, case_sensitive=False),
    help="auto is the GPU if one can run it.",
)
@click.option("--seed", type=click.IntRange(0), help="Of the inputs, and of the simulator's order.")
@kernel_options
def command(
    spec: SpecName,
    device: Device = Device.AUTO,
    seed: int = 0,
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
        sys.exit(WRONG)
