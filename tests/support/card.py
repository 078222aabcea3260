"""`sim.launch` for one CTA, on a real GPU."""

import ctypes
from ctypes import c_uint32, c_uint64, c_void_p

import numpy as np

from bwgen import sim
from bwgen.measure.guards import mirrored
from bwgen.runtime.arrays.views import View, aligned_bytes
from bwgen.runtime.cuda.driver import call, check, find_gpu, native


def launch(ptx, args, block, shared_bytes):
    """Every byte of the allocations that the arrays lie in goes to the GPU, and comes back."""
    gpu = find_gpu()
    arrays = [arg.array if isinstance(arg, sim.TensorMap) else arg for arg in args]
    views = [View.of(array) for array in arrays if isinstance(array, np.ndarray)]
    with mirrored(gpu, views) as twin:
        function = call("cuModuleGetFunction", call("cuModuleLoadData", ptx.encode() + b"\0"), b"test")
        values = [_parameter(arg, twin) for arg in args]
        pointers = (c_void_p * len(values))(*(value.ctypes.data for value in values))
        shape = (1, 1, 1, block, 1, 1, shared_bytes)
        call("cuLaunchKernel", function, *shape, 0, ctypes.addressof(pointers), 0)


def _parameter(arg, twin):
    if isinstance(arg, np.ndarray):
        return np.array(twin(View.of(arg)).address, np.uint64)
    if not isinstance(arg, sim.TensorMap):
        return np.array(arg)
    image, rank = aligned_bytes(128), len(arg.dims)
    status = native("cuTensorMapEncodeTiled")(
        c_void_p(image.ctypes.data),
        arg.dtype,
        rank,
        c_void_p(twin(View.of(arg.array)).address),
        (c_uint64 * rank)(*arg.dims),
        (c_uint64 * rank)(*arg.strides),
        (c_uint32 * rank)(*arg.box),
        (c_uint32 * rank)(*arg.element_strides or [1] * rank),
        arg.interleave,
        arg.swizzle,
        arg.l2_promotion,
        arg.oob_fill,
    )
    check(status, "cuTensorMapEncodeTiled")
    return image
