"""Learns from the driver that a captured graph has ended."""

from __future__ import annotations

import ctypes
from ctypes import byref, c_int, c_void_p
from functools import cache

from bwgen.runtime.cuda.driver import CAPTURE_INVALIDATED, api, call, check, failure, native

_NO_DESTRUCTOR_SYNC = _MOVE_REFERENCE = 1
_SEMAPHORE_BYTES = 64


class GraphWatch:
    """Tells when the graph that a stream is captured into, its executables and their launches have all ended.

    The driver says so on a thread of its own, perhaps while Python exits, so no Python may run there: it
    posts a semaphore, in memory that outlives the interpreter.
    """

    def __init__(self, stream: int) -> None:
        graph = c_void_p()
        status = native("cuStreamGetCaptureInfo")(
            c_void_p(stream), byref(c_int()), None, byref(graph), None, None, None
        )
        check(status, "cuStreamGetCaptureInfo")
        if not graph.value:
            raise failure(CAPTURE_INVALIDATED, "cuStreamGetCaptureInfo")
        libc = _libc()
        self._semaphore = c_void_p(libc.malloc(ctypes.c_size_t(_SEMAPHORE_BYTES)))
        libc.sem_init(self._semaphore, 0, 0)
        post = api().CUhostFn(ctypes.cast(libc.sem_post, c_void_p).value)
        watcher = call("cuUserObjectCreate", self._semaphore.value, post, 1, _NO_DESTRUCTOR_SYNC)
        call("cuGraphRetainUserObject", graph.value, watcher, 1, _MOVE_REFERENCE)

    def ended(self) -> bool:
        if self._semaphore and _libc().sem_trywait(self._semaphore) == 0:
            _libc().free(self._semaphore)
            self._semaphore = c_void_p()
        return not self._semaphore


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    libc.malloc.restype = c_void_p
    return libc
