"""As much of CuPy as bwgen uses, over the mock driver's memory."""

from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np


class ndarray:
    def __init__(self, memory, device):
        self.memory, self.shape, self.strides = memory, memory.shape, memory.strides
        self.dtype, self.itemsize = memory.dtype, memory.itemsize
        self.data = SimpleNamespace(ptr=memory.ctypes.data if memory.size else 0, device_id=device)

    def __getitem__(self, index):
        return ndarray(self.memory[index], self.data.device_id)


class MockCupy:
    ndarray = ndarray

    def __init__(self, driver):
        self.driver, self.device, self.stream = driver, 0, 0
        self.cuda = SimpleNamespace(
            Device=self._on, get_current_stream=lambda device: SimpleNamespace(ptr=self.stream)
        )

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
