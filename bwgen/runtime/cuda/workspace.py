"""Memory for partial results and temporaries, that no other launch can be using.

Scratch is borrowed for one launch from a stream-ordered pool. Counters must start at zero, and a launch
leaves them so; launches that follow each other therefore share counters, which are zeroed only once. A kernel
touches neither before `griddepcontrol.wait`, so launches that overlap their starts still follow each other.

- A stream keeps its counters, since the driver does not say when a stream has ended. All streams together
  keep `STREAM_COUNTER_BYTES` at most. Past that, a launch borrows its counters too, and zeroes them.
- A graph may be replayed on any stream, so each stream of a capture has counters of its own, and scratch too
  unless the pool knows of the graph. Both are taken back once the graph has ended.
- A bound launch has no time to borrow, so those that run on one stream hold scratch there together.
"""

from __future__ import annotations

import threading
from collections import defaultdict, deque
from collections.abc import Callable
from ctypes import byref, c_int, c_uint64, c_void_p
from dataclasses import dataclass, field
from functools import cache, partial
from typing import NamedTuple
from weakref import WeakValueDictionary

from bwgen.runtime.cuda.driver import Gpu, call, check, native
from bwgen.runtime.cuda.graphs import GraphWatch
from bwgen.runtime.cuda.pools import DriverPool, Pool, Start

STREAM_COUNTER_BYTES = 8 << 20
_FEWEST_COUNTER_BYTES = 4 << 10
_SCRATCH_ALIGNMENT = 256  # what every pool gives
_LEGACY = -1  # in place of that stream's id


class _Block(NamedTuple):
    address: int
    size: int


_NOTHING = _Block(0, 0)


@dataclass
class _Held:
    """Scratch that is freed when the last launch that holds it has gone."""

    size: int
    address: int
    owner: object


@dataclass(slots=True)
class _Capture:
    """One stream of a capture. Its graph holds every block in these lists, of which the last is in use."""

    watch: GraphWatch
    counters: list[_Block] = field(default_factory=list)
    scratch: list[_Block] = field(default_factory=list)
    served_by: dict[type[Pool], bool] = field(default_factory=dict)


class _Holdings:
    """What the streams and graphs of one GPU hold between launches."""

    def __init__(self, gpu: Gpu) -> None:
        self.stream_counters: dict[int, _Block] = {}  # by the stream's id
        self.with_scratch: deque[GraphWatch] = deque()
        self._gpu, self._pool, self._lock = gpu, DriverPool(gpu), threading.Lock()
        self._left_for_streams = STREAM_COUNTER_BYTES
        self._captures: dict[tuple[int, int], _Capture] = {}
        self._idle_counters: defaultdict[int, list[_Block]] = defaultdict(list)  # by size
        self._held: WeakValueDictionary[tuple[int, type[Pool]], _Held] = WeakValueDictionary()

    def for_stream(self, stream_id: int, counter_bytes: int) -> _Block:
        """Counters that the stream keeps. They are too few if it may not have more."""
        size = _counter_size(counter_bytes)
        cost = 0 if stream_id == _LEGACY else size  # there is only one, and others must not crowd it out
        with self._lock:
            kept = self.stream_counters.get(stream_id, _NOTHING)
            if kept.size < counter_bytes and cost <= self._left_for_streams:
                kept = self.stream_counters[stream_id] = self._counters(size)
                self._left_for_streams -= cost
            return kept

    def hold(self, stream_id: int, stream: int, pool: Pool, size: int) -> _Held | None:
        with self._lock:
            held = self._held.get((stream_id, type(pool)))
            if held and held.size >= size:
                return held
            size = max(size, 2 * held.size if held else 0)
            if memory := pool.hold(size, stream):
                held = self._held[stream_id, type(pool)] = _Held(size, *memory)
                return held
            return None

    def for_capture(
        self, capture_id: int, stream: int, pool: Pool, counter_bytes: int, scratch_bytes: int
    ) -> tuple[int, int | None]:
        """The addresses of the counters and the scratch. The latter is None if `pool` can lend it."""
        with self._lock, self._gpu.current():
            if (capture_id, stream) not in self._captures:
                self._take_back()
                self._captures[capture_id, stream] = _Capture(GraphWatch(stream))
            capture = self._captures[capture_id, stream]
            if _last(capture.counters).size < counter_bytes:
                capture.counters.append(self._counters(_counter_size(counter_bytes)))
            counters = _last(capture.counters).address
            if not scratch_bytes:
                return counters, 0
            if type(pool) not in capture.served_by:
                capture.served_by[type(pool)] = pool.serves_capture(scratch_bytes, stream)
            if capture.served_by[type(pool)]:
                return counters, None
            if (size := _last(capture.scratch).size) < scratch_bytes:
                capture.scratch.append(self._scratch(max(scratch_bytes, 2 * size)))
                if not size:
                    self.with_scratch.append(capture.watch)
            return counters, _last(capture.scratch).address

    def poll(self) -> None:
        """Asks after one of the graphs that have scratch, each in turn."""
        with self._lock:
            self.with_scratch.rotate()
            if self.with_scratch and self.with_scratch[0].ended():
                with self._gpu.current():
                    self._take_back()

    def _counters(self, size: int) -> _Block:
        idle = self._idle_counters[size]
        return idle.pop() if idle else _Block(self._gpu.zeros(size), size)

    def _scratch(self, size: int) -> _Block:
        """It is allocated on another stream than the captured one, where it would be a node of the graph."""
        address = self._pool.allocate(size, self._gpu.side_stream)
        self._gpu.synchronize(self._gpu.side_stream)
        return _Block(address, size)

    def _take_back(self) -> None:
        ended = [key for key, capture in self._captures.items() if capture.watch.ended()]
        for capture in map(self._captures.pop, ended):
            for block in capture.counters:
                self._idle_counters[block.size].append(block)
            if capture.scratch:
                self.with_scratch.remove(capture.watch)
            for block in capture.scratch:
                self._pool.free(block.address, self._gpu.side_stream)


def _counter_size(counter_bytes: int) -> int:
    return max(1 << (counter_bytes - 1).bit_length(), _FEWEST_COUNTER_BYTES)


def _last(blocks: list[_Block]) -> _Block:
    return blocks[-1] if blocks else _NOTHING


@cache
def _holdings(gpu: Gpu) -> _Holdings:
    return _Holdings(gpu)


class Lender:
    """Finds the workspace for each call of one spec at one size. One thread may use it at a time."""

    def __init__(
        self,
        gpu: Gpu,
        pool: Pool,
        counter_bytes: int,
        scratch_bytes: int,
        shortage: Callable[[], Exception] | None = None,
    ) -> None:
        """`shortage` makes the error that is raised in place of the pool's, if that runs out."""
        self._gpu, self._pool, self._holdings, self._shortage = gpu, pool, _holdings(gpu), shortage
        self._counter_bytes, self._scratch_bytes = counter_bytes, scratch_bytes
        self._handle, self._capturing, self._id = c_void_p(), c_int(), c_uint64()
        self._read_capture = partial(
            native("cuStreamGetCaptureInfo"),
            self._handle,
            byref(self._capturing),
            byref(self._id),
            *[None] * 4,
        )
        self._read_id = partial(native("cuStreamGetId"), self._handle, byref(self._id))
        self._held_on: int | None = None
        self._held = _Held(0, 0, None)

    def lend(self, stream: int, start: Start) -> int:
        """Calls `start`, which queues the launch on this stream, and returns its status."""
        try:
            holdings, stream_id = self._holdings, self._identify(stream) if stream else _LEGACY
            if stream_id is None:
                counters, scratch = holdings.for_capture(
                    self._id.value, stream, self._pool, self._counter_bytes, self._scratch_bytes
                )
                if scratch is not None:
                    return start(counters, scratch)
            else:
                if holdings.with_scratch:
                    holdings.poll()
                counters, size = holdings.stream_counters.get(stream_id, _NOTHING)
                if size < self._counter_bytes:
                    counters, size = holdings.for_stream(stream_id, self._counter_bytes)
                    if size < self._counter_bytes:
                        return self._lend_both(stream, start)
                if stream_id == self._held_on or not self._scratch_bytes:
                    return start(counters, self._held.address)
            return self._pool.lend(self._scratch_bytes, stream, start, counters)
        except Exception as error:
            self._blame(error)
            raise

    def hold(self, stream: int) -> bool:
        """Holds scratch for launches on the current stream. True if they will always have one workspace."""
        stream_id = self._identify(stream) if stream else _LEGACY
        if stream_id is not None and self._scratch_bytes:
            try:
                held = self._holdings.hold(stream_id, stream, self._pool, self._scratch_bytes)
            except Exception as error:
                self._blame(error)
                raise
            if held is None:
                return False
            self._held, self._held_on = held, stream_id
        return stream_id == _LEGACY  # which is neither captured nor destroyed

    def _blame(self, error: Exception) -> None:
        if self._shortage and self._pool.ran_out(error):
            raise self._shortage() from error

    def _identify(self, stream: int) -> int | None:
        """The stream's id, since a handle is reused. None if it is captured: then `_id` is the capture's."""
        self._handle.value = stream
        if status := self._read_capture():
            check(status, "cuStreamGetCaptureInfo")
        if self._capturing:
            return None
        if status := self._read_id():
            check(status, "cuStreamGetId")
        return self._id.value

    def _lend_both(self, stream: int, start: Start) -> int:
        offset = self._counter_bytes + -self._counter_bytes % _SCRATCH_ALIGNMENT

        def zero_and_start(_: int, counters: int) -> int:
            with self._gpu.current():
                call("cuMemsetD8Async", counters, 0, self._counter_bytes, stream)
            return start(counters, counters + offset)

        return self._pool.lend(offset + self._scratch_bytes, stream, zero_and_start, 0)
