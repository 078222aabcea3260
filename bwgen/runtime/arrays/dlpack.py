"""Views of arrays that speak DLPack or the CUDA array interface."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from bwgen.runtime.arrays.views import View, dense_strides
from bwgen.runtime.cuda import driver

_HOST_DEVICES = (1, 3)  # kDLCPU, kDLCUDAHost
_GPU_DEVICES = (2, 13)  # kDLCUDA, kDLCUDAManaged
_SIZED_TYPES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_BYTE_TYPES = {6: "bool", 10: "float8_e4m3fn", 12: "float8_e5m2", 14: "float8_e8m0fnu"}
_PACKED_E2M1 = (17, 4, 2)  # code, bits, lanes
_READ_ONLY = 1


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def from_dlpack(value: Any) -> View:
    """A view that is ready on the legacy stream. It keeps the capsule, whose destructor frees the array."""
    device, ordinal = value.__dlpack_device__()
    if device not in _HOST_DEVICES + _GPU_DEVICES:
        raise ValueError("it is neither in host memory nor on an NVIDIA GPU")
    gpu = int(ordinal) if device in _GPU_DEVICES else None
    stream = None if gpu is None else driver.LEGACY_STREAM
    try:
        capsule = value.__dlpack__(stream=stream, max_version=(1, 1))
    except TypeError:  # how the standard tells a producer from before DLPack 1.0
        capsule = value.__dlpack__(stream=stream)
    name = _capsule_name(capsule)
    if name == b"dltensor":
        tensor, flags = _Tensor.from_address(_capsule_pointer(capsule, name)), 0
    else:
        managed = _Versioned.from_address(_capsule_pointer(capsule, name))
        tensor, flags = managed.tensor, managed.flags
    itemsize, partial = divmod(tensor.bits * tensor.lanes, 8)
    if partial:
        raise ValueError("its elements are not whole bytes; pass them packed, as uint8")
    shape = tuple(tensor.shape[: tensor.ndim])
    if tensor.strides:
        strides = tuple(stride * itemsize for stride in tensor.strides[: tensor.ndim])
    else:
        strides = dense_strides(shape, itemsize)
    address = tensor.data + tensor.byte_offset
    return View(address, shape, strides, _type_name(tensor), itemsize, gpu, not flags & _READ_ONLY, capsule)


def _type_name(tensor: _Tensor) -> str:
    if (tensor.code, tensor.bits, tensor.lanes) == _PACKED_E2M1:
        return "float4_e2m1fn_x2"
    if tensor.code in _SIZED_TYPES:
        name = f"{_SIZED_TYPES[tensor.code]}{tensor.bits}"
    else:
        name = _BYTE_TYPES.get(tensor.code, f"DLPack type {tensor.code}")
    return name if tensor.lanes == 1 else f"{name}_x{tensor.lanes}"


def from_cuda_interface(value: Any) -> View:
    interface = value.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise ValueError("it is masked")
    dtype, shape = np.dtype(interface["typestr"]), tuple(interface["shape"])
    address, read_only = interface["data"]
    strides = tuple(interface.get("strides") or dense_strides(shape, dtype.itemsize))
    gpu = _gpu_at(address) if address else 0
    return View(address, shape, strides, str(dtype), dtype.itemsize, gpu, not read_only, value)


def _gpu_at(address: int) -> int:
    api = driver.api()
    status, ordinal = api.cuPointerGetAttribute(
        api.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address
    )
    if status == api.CUresult.CUDA_ERROR_INVALID_VALUE:
        raise ValueError("its address is not in a GPU's memory; it may have been freed")
    driver.check(status, "cuPointerGetAttribute")
    return int(ordinal)
