"""The two fast ways to launch on a GPU: a call like an earlier one, and a bound launch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from ctypes import byref, c_int, c_void_p
from dataclasses import replace
from functools import lru_cache, partial
from numbers import Real
from operator import itemgetter
from typing import Any

from bwgen.formats.sparsity import Compressed
from bwgen.ir.launch import Address
from bwgen.runtime.arrays.arguments import Arguments, overlap
from bwgen.runtime.arrays.libraries import Probe
from bwgen.runtime.arrays.views import View
from bwgen.runtime.cuda.driver import Gpu, native
from bwgen.runtime.cuda.pools import DriverPool
from bwgen.runtime.launchable import Launchable
from bwgen.runtime.prepared import Prepared, Slot
from bwgen.runtime.resizing import Sized

_MOST_STREAMS = 64  # that a bound launch remembers
_MOST_HOLDING = 4  # of those, on which it holds scratch; on the others it borrows


def prepare(
    gpu: Gpu, compiled: Launchable, arguments: Arguments, views: Mapping[Address, View]
) -> tuple[Prepared, list[Any]]:
    """A launch, and its values for these arguments."""
    pool = DriverPool(gpu) if arguments.gpu is None else arguments.first.library.pool(gpu)
    prepared = Prepared(gpu, compiled, arguments.dims, views, _numbered([*views, *arguments.numbers]), pool)
    return prepared, [*(view.address for view in views.values()), *arguments.numbers.values()]


def _numbered(slots: Sequence[Slot]) -> dict[Slot, int]:
    return {slot: number for number, slot in enumerate(slots)}


def probes_for(arguments: Arguments, given: Mapping[str, Any]) -> dict[type, Probe] | None:
    """How to read each type of argument in a later call, or None if such a call must be checked in full."""
    library = arguments.first.library
    probe = library.probe
    if probe is None or not all(isinstance(given[name], Real) for name in arguments.numbers):
        return None
    if any(stored.library is not library for stored in arguments.arrays.values()):
        return None
    probes: dict[type, Probe] = {type(given[name]): _probe_number for name in arguments.numbers}
    return probes | {type(stored.value): probe for stored in arguments.arrays.values()}


def _probe_number(value: Any, key: list[object], values: list[Any]) -> None:
    key.append(None)
    values.append(value)


class Probes(dict[type, Probe]):
    """By the type of an argument."""

    def __init__(self) -> None:
        super().__init__({Compressed: self._compressed, float: _probe_number, int: _probe_number})

    def _compressed(self, value: Compressed, key: list[object], values: list[Any]) -> None:
        key.append((Compressed, tuple(value.shape)))
        self[type(value.values)](value.values, key, values)
        self[type(value.metadata)](value.metadata, key, values)


class Repeat:
    """All that is left of a call whose shapes, strides, types and alignments have been seen before."""

    def __init__(self, gpu: Gpu, compiled: Launchable, arguments: Arguments, given: Sequence[str]) -> None:
        library, views = arguments.first.library, arguments.views
        names = [*given, *arguments.allocators]
        slots: list[Slot] = []
        for name in names:
            arrays = [address for address in views if address.tensor == name]
            slots += arrays or [name]
        self.gpu, self._slots, self._pool = gpu, _numbered(slots), library.pool(gpu)
        self._prepared = Prepared(gpu, compiled, arguments.dims, views, self._slots, self._pool)
        self._stream = library.stream(arguments.first.value, gpu.ordinal)
        self._allocators, self._address = list(arguments.allocators.values()), library.address
        self._guards = [
            (slots.index(written), slots.index(other), *_guard(arguments, written, other))
            for written, other in arguments.rivals()
        ]
        outputs = [tensor.name for tensor in compiled.spec.tensors if tensor.role != "in"]
        self._in_place = [names.index(name) for name in outputs if name in given]
        self._changed = library.changed
        self._results = itemgetter(*map(names.index, outputs))

    def __call__(self, objects: list[Any], values: list[Any]) -> Any:
        for written, other, nearest, farthest, examine in self._guards:
            if nearest < (distance := values[other] - values[written]) < farthest:
                examine(distance)
        for allocate in self._allocators:
            objects.append(output := allocate())
            values.append(self._address(output))
        self._prepared.launch(values, self._stream())
        for index in self._in_place:
            self._changed(objects[index])
        return self._results(objects)

    def resized(self, compiled: Launchable, sized: Sized) -> Repeat:
        """For another call of its kind, which writes nothing in place."""
        other = object.__new__(Repeat)
        vars(other).update(vars(self), _allocators=sized.allocators)
        other._prepared = Prepared(self.gpu, compiled, sized.dims, sized.views, self._slots, self._pool)
        return other

    def is_captured(self) -> bool:
        """Whether a launch now would go into a graph. The default stream is never captured."""
        if not (stream := self._stream()):
            return False
        capturing = c_int()
        status = native("cuStreamGetCaptureInfo")(c_void_p(stream), byref(capturing), *[None] * 5)
        return bool(status or capturing)


def _guard(arguments: Arguments, written: Address, other: Address) -> tuple[int, int, Callable[[int], None]]:
    """The distances between which two arrays may overlap, and what refuses them if they do."""
    tensor = arguments.arrays[written].tensor
    a, b = (replace(arguments.arrays[address].view, owner=None) for address in (written, other))

    @lru_cache(maxsize=256)
    def examine(distance: int) -> None:
        if a.overlaps(replace(b, address=a.address + distance)):
            raise overlap(tensor, other.tensor)

    return a.reach[0] - b.reach[1], a.reach[1] - b.reach[0], examine


def bound(gpu: Gpu, compiled: Launchable, arguments: Arguments, results: Any) -> Callable[[], Any]:
    """A launch with its parameters written out for each stream, so that only a workspace needs a lock."""
    new = partial(prepare, gpu, compiled, arguments, arguments.views)  # holds on to the arrays
    current = arguments.first.library.stream(arguments.first.value, gpu.ordinal)
    unused = [new()]
    known: dict[int, Prepared] = {}
    if unused[0][0].is_empty:
        return lambda: results

    def first(stream: int) -> None:
        prepared, values = unused.pop() if unused else new()
        if len(known) < _MOST_HOLDING:
            prepared.hold(stream)
        prepared.launch(values, stream)
        if len(known) >= _MOST_STREAMS:
            known.clear()
        known[stream] = prepared

    def launch() -> Any:
        prepared = known.get(stream := current())
        if prepared is None:
            first(stream)
        elif not prepared.is_fixed or prepared.again():  # the driver refuses if another GPU is current
            prepared.relaunch()
        return results

    return launch
