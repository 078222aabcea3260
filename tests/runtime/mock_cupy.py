"""As much of CuPy as bwgen uses, over the mock driver's memory."""

import sys
import threading
import weakref
from collections import defaultdict
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np


class ndarray:
    def __init__(self, memory, device):
        self.memory, self.shape, self.strides = memory, memory.shape, memory.strides
        self.dtype, self.itemsize = memory.dtype, memory.itemsize
        self.data = SimpleNamespace(ptr=memory.ctypes.data if memory.size else 0, device_id=device)

    def __deepcopy__(self, memo):
        return sys.modules["cupy"].array(self.memory, self.data.device_id)

    def __getitem__(self, index):
        return ndarray(self.memory[index], self.data.device_id)


class Foreign:
    """An array of a library that bwgen does not know."""

    def __init__(self, driver, host, stream=None):
        self.memory = driver.cupy.array(host).memory
        self.__cuda_array_interface__ = self.memory.__array_interface__ | {"stream": stream}


class Memory:
    def __init__(self, ptr):
        self.ptr = ptr


class Stream:
    def __init__(self, ptr):
        self.ptr, self.done = ptr, True

    def is_capturing(self):
        return self.ptr in sys.modules["cupy"].driver.captures


class ThreadState(threading.local):
    stream = Stream(0)


class MockCupy:
    ndarray = ndarray

    def __init__(self, driver):
        self.driver, self.device, self._thread = driver, 0, ThreadState()
        self.idle, self.lent = defaultdict(list), {}
        self.cuda = SimpleNamespace(
            Device=self._on,
            alloc=self._alloc,
            Stream=Stream,
            get_current_stream=lambda device: self._thread.stream,
            runtime=SimpleNamespace(getDevice=lambda: self.device),
        )

    @property
    def stream(self):
        return self._thread.stream.ptr

    @stream.setter
    def stream(self, handle):
        self._thread.stream = Stream(handle)

    def _alloc(self, size):
        """Like CuPy's pool, it gives memory again only to the stream that has freed it."""
        idle = self.idle[self.device, self.driver.stream_ids.get(self.stream), size]
        block = idle.pop() if idle else self.driver.allocate(size, self.device)
        block.fill(0xAB)
        memory = Memory(block.ctypes.data)
        self.lent[memory.ptr] = size
        weakref.finalize(memory, lambda: (idle.append(block), self.lent.pop(block.ctypes.data)))
        return memory

    @contextmanager
    def _on(self, device):
        before, self.device = self.device, device
        yield
        self.device = before

    def empty(self, shape, dtype):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        return ndarray(self.driver.allocate(size, self.device).view(dtype).reshape(shape), self.device)

    def array(self, host, device=0):
        with self._on(device):
            copy = self.empty(host.shape, host.dtype)
        copy.memory[...] = host
        return copy
