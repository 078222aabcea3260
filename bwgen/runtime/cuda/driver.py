"""The CUDA driver, and the GPUs that it offers."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from bwgen.errors import DeviceError
from bwgen.isa.targets import TARGETS, Target

VERSION = 13_000  # of the API as bwgen calls it, and the oldest that loads NVRTC 13's cubins
LEGACY_STREAM = 1  # the same stream as 0, in a spelling that no per-thread setting changes
_LEGACY_ENTRY_POINTS = 1  # CU_GET_PROC_ADDRESS_LEGACY_STREAM
_SIMULATE = 'simulate the kernel, with `device="sim"` or `bwgen run --device sim`'
CAPTURE_INVALIDATED = 901
_NOT_INITIALIZED = 3  # once `cuInit` has been called, only a forked process is told this
_RELAXED_CAPTURE = 2  # CU_STREAM_CAPTURE_MODE_RELAXED

# The failures that a user can bring about: their statuses, and the error's code, message and fix.
_FAILURES = (
    (
        {2},
        "memory",
        "the GPU is out of memory",
        "free some, as with `torch.cuda.empty_cache()`, or use smaller sizes",
    ),
    (
        {_NOT_INITIALIZED},
        "forked",
        "CUDA cannot be used in a process that was forked after it had started",
        'start the process with `multiprocessing.get_context("spawn")`',
    ),
    (
        {46},
        "gpu-busy",
        "the GPU is not available to this process",
        "end the process that has it in exclusive mode, or choose another GPU with CUDA_VISIBLE_DEVICES",
    ),
    ({400, 709}, "driver", "a stream or context of this call has been destroyed, or is another GPU's", ""),
    (
        {700, 702, 710, 714, 715, 716, 717, 718, 719, 721},
        "kernel-fault",
        "a kernel has faulted, and this process has lost the GPU",
        "it may be any earlier kernel; to find which, run again with CUDA_LAUNCH_BLOCKING=1",
    ),
    (
        {900, CAPTURE_INVALIDATED, 905, 906},
        "capture",
        "a CUDA graph is being captured, and this call or an earlier one cannot be part of it",
        "during a capture, pass only arrays that are on the GPU and on the captured stream",
    ),
)


@cache
def api() -> Any:
    """`cuda.bindings.driver`, started."""
    missing = DeviceError("there is no NVIDIA driver on this machine", code="no-driver", fix=_SIMULATE)
    try:
        from cuda.bindings import driver

        status, version = driver.cuDriverGetVersion()
    except (ImportError, OSError, RuntimeError) as error:
        raise missing from error
    if status:  # as from the toolkit's stub of the library
        raise missing
    if version < VERSION:
        raise DeviceError(
            f"the NVIDIA driver supports CUDA {version // 1000}.{version % 1000 // 10}, and bwgen needs 13.0",
            code="old-driver",
            fix="install driver 580 or later",
        )
    (status,) = driver.cuInit(0)
    if status == _NOT_INITIALIZED:
        raise failure(status, "cuInit")
    if status:
        raise DeviceError(
            f"the NVIDIA driver found no usable GPU ({status.name})", code="no-gpu", fix=_SIMULATE
        )
    return driver


def check(status: int, function: str) -> None:
    if status:
        raise failure(status, function)


def failure(status: int, function: str) -> DeviceError:
    from cuda.bindings import driver

    result = next((each for each in driver.CUresult if each == status), None)
    report = f"{function} failed with {status if result is None else result.name}"
    for statuses, code, message, fix in _FAILURES:
        if status in statuses:
            return DeviceError(message, code=code, cause=report, fix=fix)
    _, words = (None, None) if result is None else driver.cuGetErrorString(result)
    return DeviceError(report, code="driver", cause=words.decode() if words else "")


def call(function: str, *arguments: object) -> Any:
    """A driver function's first result, if it has any."""
    status, *results = getattr(api(), function)(*arguments)
    check(status, function)
    return results[0] if results else None


@cache
def native(function: str) -> Any:
    """A driver function that takes ctypes values and returns its status, at a tenth of the bindings' cost."""
    address = call("cuGetProcAddress", function.encode(), VERSION, _LEGACY_ENTRY_POINTS)
    return ctypes.CFUNCTYPE(ctypes.c_int)(int(address))


@dataclass(frozen=True, eq=False)
class Gpu:
    ordinal: int
    name: str
    capability: tuple[int, int]
    sms: int

    @property
    def target(self) -> Target | None:
        return next((target for target in TARGETS.values() if target.capability == self.capability), None)

    @cached_property
    def context(self) -> int:
        """The primary context, which torch, CuPy and JAX use too."""
        return int(call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", self.ordinal)))

    @cached_property
    def memory(self) -> int:
        """In bytes."""
        return int(call("cuDeviceTotalMem", call("cuDeviceGet", self.ordinal)))

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make this GPU current, and allow calls such as cuMemAlloc even if a graph is being captured."""
        mode, exchange = ctypes.c_int(_RELAXED_CAPTURE), native("cuThreadExchangeStreamCaptureMode")
        check(native("cuCtxPushCurrent")(ctypes.c_void_p(self.context)), "cuCtxPushCurrent")
        exchange(ctypes.byref(mode))
        try:
            yield
        finally:
            exchange(ctypes.byref(mode))
            native("cuCtxPopCurrent")(ctypes.byref(ctypes.c_void_p()))

    def zeros(self, size: int) -> int:
        """New memory that is already zero, whichever stream or graph reads it next."""
        with self.current():
            address = int(call("cuMemAlloc", size))
            call("cuMemsetD8Async", address, 0, size, self.side_stream)
            call("cuStreamSynchronize", self.side_stream)
        return address

    @cached_property
    def side_stream(self) -> int:
        """One that waits for no other, and is never captured."""
        with self.current():
            return int(call("cuStreamCreate", api().CUstream_flags.CU_STREAM_NON_BLOCKING))

    def order(self, first: int, then: int) -> None:
        """Make the stream `then` wait for what `first` holds now."""
        with self.current():
            event = call("cuEventCreate", api().CUevent_flags.CU_EVENT_DISABLE_TIMING)
            call("cuEventRecord", event, first or LEGACY_STREAM)
            call("cuStreamWaitEvent", then or LEGACY_STREAM, event, 0)
            call("cuEventDestroy", event)

    def synchronize(self, stream: int) -> None:
        with self.current():
            call("cuStreamSynchronize", stream or LEGACY_STREAM)

    def __str__(self) -> str:
        return f"GPU {self.ordinal} ({self.name}, capability {self.capability[0]}.{self.capability[1]})"


@cache
def gpus() -> tuple[Gpu, ...]:
    return tuple(_describe(ordinal) for ordinal in range(call("cuDeviceGetCount")))


def _describe(ordinal: int) -> Gpu:
    device = call("cuDeviceGet", ordinal)
    major, minor, sms = (
        call("cuDeviceGetAttribute", getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device)
        for name in ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT")
    )
    name = call("cuDeviceGetName", 256, device).partition(b"\0")[0].decode()
    return Gpu(ordinal, name, (major, minor), sms)


def target_on(gpu: Gpu, wanted: Target | None) -> Target:
    """The GPU's own target, which must be `wanted` if that is given."""
    if gpu.target is None:
        supported = ", ".join(f"{target.gpu} ({target})" for target in TARGETS.values())
        raise DeviceError(
            f"bwgen has no target for {gpu}",
            code="unsupported-gpu",
            cause=f"it compiles for {supported}",
            fix=_SIMULATE,
        )
    if wanted not in (None, gpu.target):
        raise DeviceError(
            f"{gpu} cannot run {wanted} code",
            code="wrong-arch",
            fix=f"build for {gpu.target}, or {_SIMULATE}",
        )
    return gpu.target


def find_gpu(wanted: Target | None = None) -> Gpu:
    """A GPU that runs `wanted`, or any target: the current one if it can, or else the first that can."""
    found = gpus()
    status, current = api().cuCtxGetDevice()
    in_use = -1 if status else int(current)
    gpu = min(
        found, key=lambda gpu: (gpu.target is None, wanted not in (None, gpu.target), gpu.ordinal != in_use)
    )
    target_on(gpu, wanted)
    return gpu
