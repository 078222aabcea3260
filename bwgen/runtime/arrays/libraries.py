"""What bwgen needs of each array library. It imports none: a caller with their arrays already has."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import prod
from operator import attrgetter, methodcaller
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the names of the narrow types)
import numpy as np

from bwgen.errors import ArgumentError
from bwgen.runtime.arrays.dlpack import from_cuda_interface, from_dlpack
from bwgen.runtime.arrays.views import ALIGNMENT, Array, View, aligned_bytes, dense_strides
from bwgen.runtime.cuda.driver import Gpu
from bwgen.runtime.cuda.pools import CuPyPool, DriverPool, Pool, TorchPool

# Appends a value's address to the second list, and to the first its shape, strides and all else that counts.
Probe = Callable[[Any, list[object], list[Any]], None]
Stream = Callable[[], int]
Allocator = Callable[[], Any]

_LOW_BITS = ALIGNMENT - 1


class Library:
    """Any array that speaks DLPack or the CUDA array interface."""

    probe: Probe | None = None  # with one, a repeated call skips the checks that it has passed
    address: Callable[[Any], int]
    counts_elements = False  # in the strides that its probe gives, rather than bytes
    immutable = False  # if so, nothing is written in place, and results are complete when they are returned

    def view(self, value: Any) -> View:
        return from_dlpack(value) if hasattr(value, "__dlpack__") else from_cuda_interface(value)

    def stream(self, value: Any, gpu: int) -> Stream:
        """Reads the stream that the array's work is on."""
        named = not hasattr(value, "__dlpack__") and value.__cuda_array_interface__.get("stream")
        return lambda: named or 0

    def allocator(self, like: Any, gpu: int | None, shape: tuple[int, ...], dtype: str) -> Allocator:
        if gpu is not None:
            raise ArgumentError(
                f"bwgen cannot make an output of the type {type(like).__name__}",
                code="argument-missing",
                fix="pass each output by name",
            )
        return partial(_host_array, shape, np.dtype(dtype))

    def pool(self, gpu: Gpu) -> Pool:
        """Where a call's scratch comes from."""
        return DriverPool(gpu)

    def copy(self, value: Any) -> Any:
        """Of an immutable array, one that a kernel may write."""
        raise NotImplementedError

    def result(self, like: Any, written: Any) -> Any:
        """What the caller gets for an array from `allocator` or `copy`."""
        return written

    def changed(self, value: Any) -> None:
        """Note that the caller's array has been written."""


class NumPy(Library):
    def view(self, value: Any) -> View:
        return View.of(np.asarray(value))


def _probe_torch(value: Any, key: list[object], addresses: list[Any]) -> None:
    addresses.append(address := value.data_ptr())
    key.append((value.shape, value.stride(), value.dtype, value.device, address & _LOW_BITS, not address))
    if value.requires_grad and awaits_gradient(value):  # the full check says that it will get none
        key.append(True)


def awaits_gradient(value: Any) -> bool:
    return bool(getattr(value, "requires_grad", False) and sys.modules["torch"].is_grad_enabled())


class Torch(Library):
    counts_elements = True

    def __init__(self) -> None:
        self.probe, self.address = _probe_torch, methodcaller("data_ptr")

    def view(self, value: Any) -> View:
        if not (value.is_cpu or value.is_cuda):
            raise ValueError(f"it is on the device `{value.device}`")
        if value.is_neg():
            raise ValueError("its negation is still pending; call `resolve_neg()`")
        itemsize = value.element_size()
        strides = tuple(stride * itemsize for stride in value.stride())
        dtype = str(value.dtype).removeprefix("torch.")
        gpu = value.get_device() if value.is_cuda else None
        return View(value.data_ptr(), tuple(value.shape), strides, dtype, itemsize, gpu, True, value.detach())

    def stream(self, value: Any, gpu: int) -> Stream:
        # torch.cuda.current_stream builds an object, which alone takes most of a launch's time.
        return partial(sys.modules["torch"]._C._cuda_getCurrentRawStream, gpu)

    def allocator(self, like: Any, gpu: int | None, shape: tuple[int, ...], dtype: str) -> Allocator:
        torch = sys.modules["torch"]
        shape, element = tuple(map(int, shape)), getattr(torch, dtype)
        anywhere = partial(torch.empty, shape, dtype=element, device=like.device)
        if gpu is None:
            return anywhere
        # What Inductor's code calls. It skips the dispatcher, and takes only the current device.
        here = partial(torch._C._dynamo.guards._empty_strided_cuda, shape, dense_strides(shape, 1), element)
        current = torch._C._cuda_getDevice
        return lambda: here() if current() == gpu else anywhere()

    def pool(self, gpu: Gpu) -> Pool:
        return TorchPool(gpu)

    def changed(self, value: Any) -> None:
        sys.modules["torch"].autograd.graph.increment_version(value)


def torch_is_deterministic() -> bool:
    enabled = getattr(sys.modules.get("torch"), "are_deterministic_algorithms_enabled", None)
    return bool(enabled and enabled())


def _probe_cupy(value: Any, key: list[object], addresses: list[Any]) -> None:
    addresses.append(address := value.data.ptr)
    key.append((value.shape, value.strides, value.dtype, value.data.device_id, address & _LOW_BITS))


class CuPy(Library):
    def __init__(self) -> None:
        self.probe, self.address = _probe_cupy, attrgetter("data.ptr")

    def view(self, value: Any) -> View:
        data = value.data
        return View(
            data.ptr,
            value.shape,
            value.strides,
            str(value.dtype),
            value.itemsize,
            data.device_id,
            True,
            value,
        )

    def stream(self, value: Any, gpu: int) -> Stream:
        current = sys.modules["cupy"].cuda.get_current_stream
        return lambda: current(gpu).ptr

    def allocator(self, like: Any, gpu: int | None, shape: tuple[int, ...], dtype: str) -> Allocator:
        cupy, element = sys.modules["cupy"], np.dtype(dtype)

        def allocate() -> Any:
            if cupy.cuda.runtime.getDevice() == gpu:
                return cupy.empty(shape, element)
            with cupy.cuda.Device(gpu):
                return cupy.empty(shape, element)

        return allocate

    def pool(self, gpu: Gpu) -> Pool:
        return CuPyPool(gpu)


class Jax(Library):
    """JAX shows no stream, so a call waits for its inputs, and for its results."""

    immutable = True

    def view(self, value: Any) -> View:
        if isinstance(value, sys.modules["jax"].core.Tracer):
            raise ValueError("it is being traced; call the kernel outside `jax.jit`")
        if self._on_host(value):
            return View.of(np.asarray(value))
        return replace(from_dlpack(value.block_until_ready()), writable=True)

    def allocator(self, like: Any, gpu: int | None, shape: tuple[int, ...], dtype: str) -> Allocator:
        if gpu is None:
            return super().allocator(like, gpu, shape, dtype)
        return partial(sys.modules["jax"].numpy.empty, shape, dtype, device=like.sharding)

    def copy(self, value: Any) -> Any:
        return np.array(value) if self._on_host(value) else value.copy()

    def result(self, like: Any, written: Any) -> Any:
        on_host = isinstance(written, np.ndarray)
        return sys.modules["jax"].device_put(written, like.sharding) if on_host else written

    @staticmethod
    def _on_host(value: Any) -> bool:
        return all(device.platform == "cpu" for device in value.devices())


FOREIGN, NUMPY = Library(), NumPy()
_KNOWN = (("torch", "Tensor", Torch()), ("cupy", "ndarray", CuPy()), ("jax", "Array", Jax()))


def library_of(value: object) -> Library | None:
    """None if it is no array."""
    if isinstance(value, np.ndarray | np.generic):
        return NUMPY
    for module, array_type, library in _KNOWN:
        if isinstance(value, getattr(sys.modules.get(module), array_type, ())):
            return library
    return FOREIGN if hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__") else None


def _host_array(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    return aligned_bytes(prod(shape) * dtype.itemsize).view(dtype).reshape(shape)
