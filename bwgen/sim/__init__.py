"""Runs sm_100a, sm_103a and sm_90a PTX on the CPU, and finds the bugs that hardware hides."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from math import prod
from random import Random

import numpy as np

from bwgen.errors import ArgumentError
from bwgen.sim.arguments import Struct, bind
from bwgen.sim.faults import Event, Fault, Note, Report
from bwgen.sim.findings import Findings
from bwgen.sim.grid import Extent, Grid
from bwgen.sim.machine import Gpu
from bwgen.sim.program import load
from bwgen.sim.scheduler import Scheduler
from bwgen.sim.tensormaps import TensorMap

__all__ = ["Event", "Fault", "Note", "Report", "Struct", "TensorMap", "launch"]

QUIET_SECONDS = 2.0  # a run shorter than this shows no progress bar


def launch(
    ptx: str,
    args: Sequence[object] = (),
    grid: Extent = (1, 1, 1),
    block: Extent = (128, 1, 1),
    shared_bytes: int = 0,
    cluster: Extent | None = None,
    seed: int = 0,
    *,
    entry: str | None = None,
    variables: Mapping[str, object] | None = None,
    fallback_cluster: Extent | None = None,
    resident_clusters: int | None = None,
    trace: bool = False,
    keep_going: bool = False,
) -> Report:
    """Run a kernel to its end, or raise `Fault`. Arrays are pointers, and are written in place.

    A list is a pointer too, to its items in global memory, and `variables` fills the module's own by name.

    `grid` counts CTAs. The seed picks the order of warps, of completions and of clusters, and which clusters
    take the shape `fallback_cluster`. A few clusters run at once, and more join, up to a full GPU, while
    some poll global memory; `resident_clusters` fixes their number. `trace` fills the report's events.
    With `keep_going`, a race becomes an entry of the report's `faults`, and the run goes on.
    """
    if not isinstance(ptx, str):
        raise ArgumentError(f"the PTX must be text, not a {type(ptx).__name__}")
    program, random = load(ptx, entry), Random(int(seed))
    kernel = program.kernel
    shape = Grid(kernel, grid, block, int(shared_bytes), cluster, fallback_cluster, resident_clusters, random)
    memory, parameters, addresses = bind(kernel, args, variables or {})
    gpu = Gpu(kernel, program.live, memory, parameters, shape, random, trace, Findings(keep_going, seed))
    fatal = None
    try:
        with np.errstate(all="ignore"), _progress_bar(kernel.entry.name, prod(shape.size)) as advance:
            Scheduler(gpu, program, addresses, advance).run()
    except Fault as fault:
        fatal = fault
    gpu.report.faults = gpu.findings.conclude(fatal)
    return gpu.report


@contextmanager
def _progress_bar(name: str, ctas: int) -> Iterator[Callable[[int], None]]:
    """Gives a function that takes the number of CTAs left."""
    due, show = time.monotonic() + QUIET_SECONDS, None
    on_terminal = sys.stderr is not None and sys.stderr.isatty()

    def advance(left: int) -> None:
        nonlocal show
        if on_terminal and show is None and time.monotonic() >= due:
            from rich.console import Console
            from rich.progress import Progress

            bar = stack.enter_context(Progress(console=Console(stderr=True), transient=True))
            show = bar, bar.add_task(f"Simulating {name}", total=ctas)
        if show:
            show[0].update(show[1], completed=ctas - left)

    with ExitStack() as stack:
        yield advance
