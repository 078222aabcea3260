"""Memory for partial results that no other launch can be using.

Launches on one stream follow each other, so they share a workspace. A graph may be replayed on any stream, so
each stream of a capture has its own. A queued launch or a graph may hold any address that was ever given out,
so none is freed: a workspace that is too small is replaced by one at least twice its size, and those of a
graph pass to another capture once the driver says that the graph is gone.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Hashable
from ctypes import byref, c_int, c_uint64, c_void_p
from dataclasses import dataclass, field
from functools import cache

from bwgen.runtime.driver import Gpu, api, call, check, native

_SMALLEST = 1 << 16
_NO_DESTRUCTOR_SYNC = _MOVE_REFERENCE = 1


@dataclass(slots=True)
class _Block:
    address: int = 0
    size: int = 0

    def grow(self, gpu: Gpu, size: int) -> None:
        if size > self.size:
            size = max(size, 2 * self.size, _SMALLEST)
            self.address = gpu.zeros(size)
            self.size = size


@dataclass(slots=True)
class _Space:
    counters: _Block = field(default_factory=_Block)
    scratch: _Block = field(default_factory=_Block)


class _GraphWatch:
    """Tells when a graph, its executables and their launches have all ended.

    The driver says so on a thread of its own, perhaps while Python exits, so no Python may run there: it
    posts a semaphore in memory that is never freed.
    """

    def __init__(self, graph: int) -> None:
        libc = _libc()
        self._semaphore = c_void_p(libc.malloc(ctypes.c_size_t(64)))
        libc.sem_init(self._semaphore, 0, 0)
        post = api().CUhostFn(ctypes.cast(libc.sem_post, c_void_p).value)
        watcher = call("cuUserObjectCreate", self._semaphore.value, post, 1, _NO_DESTRUCTOR_SYNC)
        call("cuGraphRetainUserObject", graph, watcher, 1, _MOVE_REFERENCE)

    def ended(self) -> bool:
        """True once."""
        return not _libc().sem_trywait(self._semaphore)


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    libc.malloc.restype = c_void_p
    return libc


class Workspaces:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._spaces: dict[Hashable, _Space] = {0: _Space()}
        self._graphs: dict[Hashable, _GraphWatch] = {}
        self._lock = threading.Lock()
        self._capture_info, self._stream_id = native("cuStreamGetCaptureInfo"), native("cuStreamGetId")

    def place(self, stream: int) -> Hashable:
        """What launches share if they follow each other. A stream's handle is reused, unlike its id."""
        if not stream:  # the legacy stream cannot be captured
            return 0
        handle, capturing, number = c_void_p(stream), c_int(), c_uint64()
        if status := self._capture_info(handle, byref(capturing), byref(number), None, None, None, None):
            check(status, "cuStreamGetCaptureInfo")
        if capturing:
            return number.value, stream
        if status := self._stream_id(handle, byref(number)):
            check(status, "cuStreamGetId")
        return ~number.value

    def reserve(self, stream: int, counter_bytes: int, scratch_bytes: int) -> tuple[int, int]:
        """The addresses of the counters and the scratch for a launch on this stream."""
        place = self.place(stream)
        space = self._spaces.get(place)
        if space is None or space.counters.size < counter_bytes or space.scratch.size < scratch_bytes:
            with self._lock, self._gpu.current():
                space = self._spaces.get(place) or self._open(place, stream)
                space.counters.grow(self._gpu, counter_bytes)
                space.scratch.grow(self._gpu, scratch_bytes)
        return space.counters.address, space.scratch.address

    def _open(self, place: Hashable, stream: int) -> _Space:
        space = _Space()
        if isinstance(place, tuple):
            ended = next((old for old, watch in self._graphs.items() if watch.ended()), None)
            if ended is not None:
                del self._graphs[ended]
                space = self._spaces.pop(ended)
            graph = c_void_p()
            status = self._capture_info(
                c_void_p(stream), byref(c_int()), None, byref(graph), None, None, None
            )
            check(status, "cuStreamGetCaptureInfo")
            if graph.value:  # a capture that has already failed has none
                self._graphs[place] = _GraphWatch(graph.value)
        self._spaces[place] = space
        return space


@cache
def workspaces(gpu: Gpu) -> Workspaces:
    return Workspaces(gpu)
