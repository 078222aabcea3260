"""The order of a call's launches, and for the simulator, their numbers and the workspace that they share."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import groupby, product

from bwgen.ir.launch import Address
from bwgen.runtime.arrays.views import View
from bwgen.runtime.formulas import Evaluator
from bwgen.runtime.launchable import Launchable
from bwgen.signature import Chunks, extent


@dataclass(frozen=True)
class Step:
    number: int  # among the passes
    kernel: Launchable
    grid: tuple[int, int]
    evaluate: Evaluator


def launch_order(
    passes: Collection[int], chunks: Chunks | None, dims: Mapping[str, int]
) -> Iterator[tuple[int, dict[str, int]]]:
    """These passes as they are launched, each with the number of its chunk if it has one."""
    for is_looped, stretch in groupby(passes, lambda at: bool(chunks and at in chunks.passes)):
        laps = (
            [{chunks.number: n} for n in range(extent(chunks.count, dims))] if chunks and is_looped else [{}]
        )
        yield from ((at, lap) for lap, at in product(laps, stretch))


class Launches:
    """Each kernel waits for the one before, so they use the same counters and the same scratch in turn."""

    def __init__(
        self,
        compiled: Launchable,
        dims: Mapping[str, int],
        views: Mapping[Address, View],
        resident: Callable[[Launchable], int],
        memory: Callable[[], tuple[str, int]],
    ) -> None:
        """`memory` tells whose memory the workspace comes from, and its size."""
        self._dims, self._temporaries, sizes = dims, compiled.temporaries, Evaluator(dims, {}, 0)
        self.temporary_bytes = sizes(compiled.temporaries.size)
        if self.temporary_bytes:
            compiled.temporaries.require_room(dims, self.temporary_bytes, *memory())
        self.temporaries: dict[Address, View] = {}
        """With addresses that count from the start of the scratch."""
        for each in compiled.temporaries.placed:
            width = each.tensor.format.bytes_of(1)
            shape, strides = tuple(map(sizes, each.shape)), tuple(map(sizes, each.strides))
            view = View(sizes(each.offset), shape, strides, f"uint{8 * width}", width)
            self.temporaries[Address(each.tensor.name)] = view
        self.steps: list[Step] = []
        for number, kernel in enumerate(compiled.passes):
            evaluate = Evaluator(dims, {**views, **self.temporaries}, resident(kernel))
            if grid := evaluate.grid(kernel.launch):
                self.steps.append(Step(number, kernel, grid, evaluate))
        own = max((step.evaluate(step.kernel.launch.scratch_bytes) for step in self.steps), default=0)
        self.scratch_bytes = self.temporary_bytes + own

    def shortage(self, owner: str) -> Callable[[], Exception] | None:
        """Makes the error for scratch that cannot be allocated, if temporaries are to blame."""
        if not self.temporary_bytes:
            return None
        return partial(self._temporaries.shortage, self._dims, self.scratch_bytes, owner)
