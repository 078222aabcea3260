"""The allocators that a launch's scratch comes from."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from ctypes import byref, c_size_t, c_uint64, c_void_p
from functools import cache
from typing import Any, ClassVar

from bwgen.errors import DeviceError
from bwgen.runtime.cuda.driver import LEGACY_STREAM, Gpu, api, call, check, native

Start = Callable[[int, int], int]  # queues a launch on these counters and this scratch, and gives its status

_KEPT_BYTES = 32 << 20  # of the driver's pool while it is idle, since mapping memory anew is slow
_UNSHARED = 2  # references to an entry of a dict: the dict's, and the argument of `sys.getrefcount`
_TORCH_COMMON_POOL = (0, 0)
_TORCH_MIDDLE_SIZES = range((1 << 20) + 1, 10 << 20)  # for which it reserves 20 MB; for 10 MB, only that


class Pool:
    """A stream-ordered allocator: memory may be freed as soon as the work that uses it is queued."""

    def lend(self, size: int, stream: int, start: Start, counters: int) -> int:
        """Calls `start` with scratch of this size, and returns its status."""
        raise NotImplementedError

    def hold(self, size: int, stream: int) -> tuple[int, object] | None:
        """Scratch for the current stream, and an owner whose end frees it. None if that would not be safe."""
        return None

    def serves_capture(self, size: int, stream: int) -> bool:
        """Whether what it lends to a stream that is being captured stays with the graph."""
        return False

    def ran_out(self, error: Exception) -> bool:
        """Whether the error is this pool's, or the driver's, for memory that it does not have."""
        return isinstance(error, MemoryError) or (isinstance(error, DeviceError) and error.code == "memory")


class TorchPool(Pool):
    """torch's allocator, by the functions under `caching_allocator_alloc`, which is slow."""

    def __init__(self, gpu: Gpu) -> None:
        self._torch = torch = sys.modules["torch"]
        self._ordinal, self._current_device = gpu.ordinal, torch._C._cuda_getDevice
        self._allocate = torch._C._cuda_cudaCachingAllocator_raw_alloc
        self._free = torch._C._cuda_cudaCachingAllocator_raw_delete
        self._alone = torch.cuda.device_count() == 1

    def lend(self, size: int, stream: int, start: Start, counters: int) -> int:
        if self._alone or self._current_device() == self._ordinal:
            scratch = self._allocate(size, stream)
        else:
            scratch = self._torch.cuda.caching_allocator_alloc(size, self._ordinal, stream)
        try:
            return start(counters, scratch)
        finally:
            self._free(scratch)

    def hold(self, size: int, stream: int) -> tuple[int, object]:
        storage = self._torch.UntypedStorage(size, device=f"cuda:{self._ordinal}")
        return storage.data_ptr(), storage

    def ran_out(self, error: Exception) -> bool:
        return isinstance(error, self._torch.cuda.OutOfMemoryError) or super().ran_out(error)

    def serves_capture(self, size: int, stream: int) -> bool:
        """Only a capture that torch began has a private pool, and only torch's own allocator adds no node."""
        cuda = self._torch.cuda
        if cuda.get_allocator_backend() != "native":
            return False
        address, _owner = self.hold(_TORCH_MIDDLE_SIZES.stop if size in _TORCH_MIDDLE_SIZES else size, stream)
        return any(
            0 <= address - segment["address"] < segment["total_size"]
            for segment in cuda.memory_snapshot()
            if segment["segment_pool_id"] != _TORCH_COMMON_POOL
        )


class CuPyPool(Pool):
    """CuPy's allocator. It follows CuPy's current stream, which is the launch's.

    It gives freed memory to any stream with the same handle, and the driver reuses the handle of a destroyed
    stream whose launches are still queued. So a stream that has borrowed is kept alive until it is idle.
    """

    _streams: ClassVar[dict[int, Any]] = {}
    _lock = threading.Lock()

    def __init__(self, gpu: Gpu) -> None:
        self._cuda, self._gpu = sys.modules["cupy"].cuda, gpu

    def lend(self, size: int, stream: int, start: Start, counters: int) -> int:
        scratch, _owner = self.hold(size, stream)
        return start(counters, scratch)

    def hold(self, size: int, stream: int) -> tuple[int, object]:
        cuda, ordinal = self._cuda, self._gpu.ordinal
        if stream and stream not in self._streams:
            self._keep(cuda.get_current_stream(ordinal))
        if cuda.runtime.getDevice() == ordinal:
            memory = cuda.alloc(size)
        else:
            with cuda.Device(ordinal):
                memory = cuda.alloc(size)
        return memory.ptr, memory

    def _keep(self, stream: Any) -> None:
        if not isinstance(stream, self._cuda.Stream):  # an external one is not CuPy's to keep
            return
        streams = self._streams
        with self._lock, self._gpu.current():
            for handle in list(streams):
                # Only a stream that nobody else refers to can get no more launches.
                if sys.getrefcount(streams[handle]) == _UNSHARED and _is_idle(streams[handle]):
                    del streams[handle]
            streams[stream.ptr] = stream


def _is_idle(stream: Any) -> bool:
    return bool(not stream.is_capturing() and stream.done)  # the second question would spoil a capture


class DriverPool(Pool):
    """For arrays whose library lends no memory."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu

    def hold(self, size: int, stream: int) -> tuple[int, object] | None:
        """Freeing takes a live stream that is not captured, so only the legacy one holds, and for good."""
        return (_lasting(self._gpu, (size - 1).bit_length()), None) if stream <= LEGACY_STREAM else None

    def lend(self, size: int, stream: int, start: Start, counters: int) -> int:
        with self._gpu.current():
            scratch = self.allocate(size, stream)
            try:
                return start(counters, scratch)
            finally:
                self.free(scratch, stream)

    def allocate(self, size: int, stream: int) -> int:
        """The GPU must be current, as for `free`."""
        address, allocate = c_uint64(), native("cuMemAllocFromPoolAsync")
        status = allocate(byref(address), c_size_t(size), _handle(self._gpu), c_void_p(stream))
        check(status, "cuMemAllocFromPoolAsync")
        return address.value

    def free(self, address: int, stream: int) -> None:
        check(native("cuMemFreeAsync")(c_uint64(address), c_void_p(stream)), "cuMemFreeAsync")


@cache
def _lasting(gpu: Gpu, size_bits: int) -> int:
    return gpu.zeros(1 << size_bits)


@cache
def _handle(gpu: Gpu) -> Any:
    """A pool of bwgen's own, because the settings of the default one are the application's."""
    driver = api()
    properties = driver.CUmemPoolProps()
    properties.allocType = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = gpu.ordinal
    pool = call("cuMemPoolCreate", properties)
    threshold = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    call("cuMemPoolSetAttribute", pool, threshold, driver.cuuint64_t(_KEPT_BYTES))
    return c_void_p(int(pool))
