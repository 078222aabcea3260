"""A launch's shape, its limits, and the clusters that have not started yet."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from itertools import product
from math import prod
from random import Random

from bwgen.errors import ArgumentError
from bwgen.sim.faults import Fault
from bwgen.sim.kernel import Kernel
from bwgen.sim.memory import SHARED_START

Triple = tuple[int, int, int]
Extent = int | Sequence[int]

MAX_SHARED_BYTES = 232_448
MAX_THREADS = 1024
MAX_CLUSTER = 16
MAX_CTAS = 1 << 20  # the simulator's own limit
REGISTERS = 65_536


def _triple(extent: Extent, name: str) -> Triple:
    try:
        sizes = [operator.index(size) for size in (extent if isinstance(extent, Sequence) else [extent])]
    except TypeError:
        sizes = []
    if not 1 <= len(sizes) <= 3 or min(sizes) < 1:
        raise ArgumentError(f"{name} must be one to three positive integers, not {extent!r}")
    x, y, z, *_ = *sizes, 1, 1
    return x, y, z


def tiles(size: Triple, shape: Triple, corner: Triple = (0, 0, 0)) -> list[Triple]:
    """The corners of the boxes that fill `size`, with x fastest."""
    z, y, x = (range(corner[axis], corner[axis] + size[axis], shape[axis]) for axis in (2, 1, 0))
    return [(i, j, k) for k, j, i in product(z, y, x)]


class Grid:
    def __init__(
        self,
        kernel: Kernel,
        size: Extent,
        block: Extent,
        shared_bytes: int,
        cluster: Extent | None,
        fallback: Extent | None,
        resident: int | None,
        random: Random,
    ) -> None:
        directives = kernel.entry.directives
        self.size, self.block = _triple(size, "grid"), _triple(block, "block")
        self.cluster = _triple(
            directives.get("reqnctapercluster", 1) if cluster is None else cluster, "cluster"
        )
        self.fallback = self.cluster if fallback is None else _triple(fallback, "fallback_cluster")
        self.shared_bytes, self.random = shared_bytes, random
        self.warps = -(-prod(self.block) // 32)
        if shared_bytes < 0 or (resident is not None and resident < 1):
            raise ArgumentError("shared_bytes cannot be negative, and resident_clusters must be at least 1")
        if problem := self._block_problem(kernel) or self._cluster_problem(directives, cluster is not None):
            raise Fault("illegal", f"the launch is refused: {problem}")
        if prod(self.size) > MAX_CTAS:
            raise Fault("unsupported", f"the grid has {prod(self.size)} CTAs; the limit is {MAX_CTAS}")
        self.sms = 132 if kernel.module.target.startswith("sm_90") else 148
        self.most_resident = resident
        self.resident = resident or random.randint(1, 3)
        self.waiting = tiles(self.size, self.cluster)[::-1]
        self.small: list[Triple] = []  # what is left of preferred clusters that were split
        if resident is None and prod(self.size) <= self.sms:  # a grid that fits may start in any order
            random.shuffle(self.waiting)

    def _block_problem(self, kernel: Kernel) -> str | None:
        directives, threads = kernel.entry.directives, prod(self.block)
        if threads > min(MAX_THREADS, prod(directives.get("maxntid", (MAX_THREADS,)))):
            return f"a block of {threads} threads is more than .maxntid, or the GPU's {MAX_THREADS}, allows"
        if "reqntid" in directives and (*directives["reqntid"], 1, 1)[:3] != self.block:
            return f"the block is {self.block}, and .reqntid asks for {directives['reqntid']}"
        total = kernel.layout.sizes["shared"] - SHARED_START + self.shared_bytes
        if total > MAX_SHARED_BYTES:
            return f"it needs {total} bytes of shared memory, and a CTA can have {MAX_SHARED_BYTES}"
        return None

    def _cluster_problem(self, directives: dict[str, tuple[int, ...]], given: bool) -> str | None:
        required = directives.get("reqnctapercluster")
        if required and {(*required, 1, 1)[:3]} != {self.cluster, self.fallback}:
            return f"the cluster is {self.cluster}, and .reqnctapercluster asks for {required}"
        if "explicitcluster" in directives and not (given or required):
            return "the kernel has .explicitcluster, and no cluster was given"
        if prod(self.cluster) > (limit := min((MAX_CLUSTER, *directives.get("maxclusterrank", ())))):
            return f"a cluster of {prod(self.cluster)} CTAs is more than {limit}"
        for whole, part in ((self.size, self.cluster), (self.cluster, self.fallback)):
            if any(a % b for a, b in zip(whole, part, strict=True)):
                return f"clusters of {part} do not divide {whole}"
        return None

    @property
    def remaining(self) -> int:
        """CTAs that have neither started nor been cancelled."""
        return len(self.waiting) * prod(self.cluster) + len(self.small) * prod(self.fallback)

    def start(self) -> tuple[Triple, Triple]:
        """The corner and shape of the next cluster to run."""
        split = self.fallback != self.cluster and (self.small or self.random.random() < 0.5)
        shape = self.fallback if split else self.cluster
        return self._take(shape, -1), shape

    def cancel(self, shape: Triple) -> Triple | None:
        """The corner of a cluster of that shape which will now never start."""
        if not self.waiting and (shape == self.cluster or not self.small):
            return None
        return self._take(shape, self.random.randrange(max(1, len(self.waiting))))

    def _take(self, shape: Triple, index: int) -> Triple:
        if shape == self.cluster:
            return self.waiting.pop(index)
        if not self.small:
            self.small = tiles(self.cluster, shape, self.waiting.pop(index))[::-1]
        return self.small.pop()
