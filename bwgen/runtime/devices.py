"""Where a call runs, and how checked arguments get there."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING

from bwgen.errors import ArgumentError, DeviceError
from bwgen.ir.launch import Address
from bwgen.isa.targets import SM_100A, Target
from bwgen.runtime import staging
from bwgen.runtime.arrays.arguments import Arguments
from bwgen.runtime.arrays.views import GARBAGE
from bwgen.runtime.cuda.driver import LEGACY_STREAM, Gpu, find_gpu, gpus, target_on
from bwgen.runtime.launchable import Launchable
from bwgen.runtime.repeats import prepare
from bwgen.signature import Call

if TYPE_CHECKING:
    from bwgen.sim import Report

DEVICES = ("auto", "gpu", "sim")


@dataclass(frozen=True)
class Place:
    target: Target
    gpu: Gpu | None  # None for the simulator
    reason: str = ""  # why it is the simulator, if the caller did not ask for that

    def __str__(self) -> str:
        return (
            f"for {self.target} in the simulator" if self.gpu is None else f"for {self.target} on {self.gpu}"
        )


def home(device: str, wanted: Target | None) -> Place:
    """Where a call with host arrays runs."""
    if device not in DEVICES:
        raise ArgumentError(
            f"there is no device {device!r}", code="device", fix='write "gpu", "sim" or "auto"'
        )
    if device == "sim" and wanted:
        return Place(wanted, None)
    try:
        gpu = find_gpu(wanted)
    except DeviceError as error:
        if device == "gpu":
            raise
        reason = f"{error.message}; {error.fix}" if error.code == "forked" else error.message
        return Place(wanted or SM_100A, None, reason if device == "auto" else "")
    return Place(target_on(gpu, wanted), None if device == "sim" else gpu)


def on(ordinal: int, wanted: Target | None) -> Place:
    gpu = gpus()[ordinal]
    return Place(target_on(gpu, wanted), gpu)


def poison(arguments: Arguments) -> None:
    """Fill the new outputs in host memory, so that an element that is never written cannot pass."""
    for name in arguments.allocators:
        arguments.arrays[Address(name)].view.span().array().fill(GARBAGE)


def launch_on_gpu(gpu: Gpu, compiled: Launchable, arguments: Arguments) -> None:
    if arguments.gpu is None:
        with staging.on_gpu(gpu, arguments.views, arguments.written) as views:
            prepared, values = prepare(gpu, compiled, arguments, views)
            prepared.launch(values, 0)
        return
    stream, *others = streams(arguments)
    prepared, values = prepare(gpu, compiled, arguments, arguments.views)
    for other in others:
        gpu.order(other, stream)
    prepared.launch(values, stream)
    for other in others:
        gpu.order(stream, other)
    if any(stored.library.immutable for stored in arguments.arrays.values()):
        gpu.synchronize(stream)


def simulate(compiled: Launchable, call: Call, arguments: Arguments, seed: int) -> Report | None:
    from bwgen.runtime.simulated import simulation  # a process that launches on a GPU never needs it

    wait_for(arguments)
    views = arguments.views
    with nullcontext(views) if arguments.gpu is None else staging.on_host(views, arguments.written) as staged:
        launch = simulation(compiled, call, arguments, staged)
        return launch.run(seed=seed) if launch else None


def wait_for(arguments: Arguments) -> None:
    if arguments.gpu is not None:
        for stream in streams(arguments):
            gpus()[arguments.gpu].synchronize(stream)


def streams(arguments: Arguments) -> list[int]:
    """The call's stream, then those of any arrays from other libraries."""
    arrays = [arguments.first, *(stored for stored in arguments.arrays.values() if stored.view.size)]
    found = (stored.library.stream(stored.value, stored.view.gpu or 0)() for stored in arrays)
    return list(dict.fromkeys(0 if stream == LEGACY_STREAM else stream for stream in found))
