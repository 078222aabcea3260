"""The CUDA driver's C interface, with host memory for GPU memory and the simulator for a GPU.

It stands behind the real bindings, and refuses what the driver's documentation says is refused.
"""

import ctypes
import itertools
import struct
import threading
from ctypes import CFUNCTYPE, c_char_p, c_int, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass, field
from inspect import signature
from math import prod

import numpy as np

from bwgen import sim
from bwgen.ir.launch import Integer, Pointer, Scalar
from bwgen.runtime.arrays.views import View

INVALID_VALUE, NO_DEVICE, INVALID_CONTEXT, INVALID_HANDLE, CAPTURE_UNSUPPORTED = 1, 100, 201, 400, 900
RELAXED = 2
CLUSTER, SERIALIZATION, PREFERRED_CLUSTER = 4, 6, 11
FIRST_CONTEXT = 0x1000
TOTAL_BYTES = 1 << 30
NAMES = ctypes.create_string_buffer(b"an error of the mock")


class Refused(Exception):
    pass


def require(condition, status=INVALID_VALUE):
    if not condition:
        raise Refused(status)


def put(address, value, kind=c_uint64):
    if address:
        kind.from_address(address).value = value


def read(address, count, kind):
    return list((kind * count).from_address(address))


@dataclass
class Function:
    compiled: object
    device: int
    shared_bytes: int = 48 << 10


@dataclass
class Launched:
    function: Function
    stream: int
    grid: tuple
    attributes: dict
    arguments: dict  # by parameter: a number, or a tensor map's address and numbers


@dataclass
class Graph:
    handle: int
    nodes: list = field(default_factory=list)
    objects: list = field(default_factory=list)


class ThreadState(threading.local):
    def __init__(self):
        self.contexts, self.mode = [], 0


class MockDriver:
    def __init__(self, capabilities=((9, 0),), version=13_000, sms=4, clusters=99, executes=True):
        self.capabilities, self.version, self.sms, self.clusters = capabilities, version, sms, clusters
        self.executes = executes
        self.thread, self.handles = ThreadState(), itertools.count(0x10000, 16)
        self.memory, self.modules, self.functions, self.objects = {}, {}, {}, {}
        self.stream_ids, self.captures, self.tilings = {}, {}, []
        self.refusals = {}  # by function, the status with which it fails
        self.compiled, self.launches, self.calls, self.errors = [], [], [], []

    # What a test does, as another library would.

    def allocate(self, size, device=0):
        room = np.full(size + 256, 0xAB, np.uint8)
        block = room[-room.ctypes.data % 256 :][:size]
        self.memory[block.ctypes.data] = block, device
        return block

    def stream(self, handle=None):
        handle = handle or next(self.handles)
        self.stream_ids[handle] = next(self.handles)
        return handle

    def begin_capture(self, stream):
        self.captures[stream] = Graph(next(self.handles))

    def end_capture(self, stream):
        return self.captures.pop(stream)

    def replay(self, graph):
        for node in graph.nodes:
            self._execute(node)

    def destroy(self, graph):
        for destructor, pointer in graph.objects:
            CFUNCTYPE(None, c_void_p)(destructor)(pointer)

    # The driver. Each parameter arrives as 64 bits, of which an int has only the low half.

    def cuDriverGetVersion(self, out):
        put(out, self.version, c_int)

    def cuInit(self, flags):
        require(self.capabilities, NO_DEVICE)

    def cuGetErrorString(self, status, out):
        put(out, ctypes.addressof(NAMES))

    def cuDeviceGetCount(self, out):
        put(out, len(self.capabilities), c_int)

    def cuDeviceGet(self, out, ordinal):
        put(out, c_int(ordinal).value, c_int)

    def cuDeviceGetName(self, out, size, device):
        ctypes.memmove(out, b"Mock\0", 5)

    def cuDeviceGetAttribute(self, out, attribute, device):
        major, minor = self.capabilities[c_int(device).value]
        put(out, {16: self.sms, 75: major, 76: minor}[c_int(attribute).value], c_int)

    def cuDeviceTotalMem(self, out, device):
        put(out, TOTAL_BYTES)

    def cuDevicePrimaryCtxRetain(self, out, device):
        put(out, FIRST_CONTEXT + c_int(device).value)

    def cuCtxPushCurrent(self, context):
        self.thread.contexts.append(context)

    def cuCtxPopCurrent(self, out):
        put(out, self.thread.contexts.pop())

    def cuCtxGetCurrent(self, out):
        put(out, self.thread.contexts[-1] if self.thread.contexts else 0)

    def cuCtxGetDevice(self, out):
        put(out, self._device(), c_int)

    def cuThreadExchangeStreamCaptureMode(self, mode):
        cell = c_int.from_address(mode)
        cell.value, self.thread.mode = self.thread.mode, cell.value

    def cuMemAlloc(self, out, size):
        require(size)
        require(not self.captures or self.thread.mode == RELAXED, CAPTURE_UNSUPPORTED)
        put(out, self.allocate(size, self._device()).ctypes.data)

    def cuMemFree(self, address):
        require(not self.captures, CAPTURE_UNSUPPORTED)
        del self.memory[address]

    def cuMemPoolCreate(self, out, properties):
        kind, handles, location, device = read(properties, 4, c_int)
        require((kind, handles, location, device) == (1, 0, 1, self._device()))
        put(out, next(self.handles))

    def cuMemPoolSetAttribute(self, pool, attribute, value):
        require(c_int(attribute).value == 4)

    def cuMemAllocFromPoolAsync(self, out, size, pool, stream):
        require(stream not in self.captures, CAPTURE_UNSUPPORTED)  # legal, but it would add a node
        self.cuMemAlloc(out, size)

    def cuMemFreeAsync(self, address, stream):
        require(stream not in self.captures, CAPTURE_UNSUPPORTED)
        require(not self.captures or self.thread.mode == RELAXED, CAPTURE_UNSUPPORTED)
        del self.memory[address]

    def cuPointerGetAttribute(self, out, attribute, address):
        require(c_int(attribute).value == 9)
        put(out, self._block(address)[1], c_int)

    def cuMemsetD8Async(self, address, byte, size, stream):
        require(stream not in self.captures, CAPTURE_UNSUPPORTED)  # legal, but it would add a node
        self._bytes(address, size).fill(byte & 0xFF)

    def cuMemcpyHtoDAsync(self, address, host, size, stream):
        ctypes.memmove(self._bytes(address, size).ctypes.data, host, size)

    def cuMemcpyDtoHAsync(self, host, address, size, stream):
        ctypes.memmove(host, self._bytes(address, size).ctypes.data, size)

    def cuStreamCreate(self, out, flags):
        require(c_int(flags).value == 1)  # a blocking stream would wait for the legacy one
        put(out, self.stream())

    def cuStreamSynchronize(self, stream):
        require(stream not in self.captures, CAPTURE_UNSUPPORTED)

    def cuStreamGetId(self, stream, out):
        require(stream not in self.captures, CAPTURE_UNSUPPORTED)
        put(out, self.stream_ids[stream])

    def cuStreamGetCaptureInfo(self, stream, status, number, graph, nodes, edges, count):
        put(status, stream in self.captures, c_int)
        if stream in self.captures:
            put(number, self.captures[stream].handle)
            put(graph, self.captures[stream].handle)

    def cuEventCreate(self, out, flags):
        put(out, next(self.handles))

    def cuEventRecord(self, event, stream):
        pass

    def cuStreamWaitEvent(self, stream, event, flags):
        pass

    def cuEventDestroy(self, event):
        pass

    def cuUserObjectCreate(self, out, pointer, destructor, references, flags):
        require((c_int(references).value, c_int(flags).value) == (1, 1))
        self.objects[handle := next(self.handles)] = destructor, pointer
        put(out, handle)

    def cuGraphRetainUserObject(self, graph, handle, references, flags):
        (owner,) = (captured for captured in self.captures.values() if captured.handle == graph)
        require(c_int(flags).value == 1)  # or the caller's reference would keep it for ever
        owner.objects.append(self.objects.pop(handle))

    def cuModuleLoadData(self, out, image):
        ends = ctypes.string_at(image, 64)  # the ELF header, which says how long the rest is
        alike = (each for each in self.compiled if vars(each).get("cubin", b"").startswith(ends))
        compiled = next(each for each in alike if ctypes.string_at(image, len(each.cubin)) == each.cubin)
        require(compiled.target.capability == self.capabilities[self._device()])
        self.modules[handle := next(self.handles)] = Function(compiled, self._device())
        put(out, handle)

    def cuModuleGetFunction(self, out, module, name):
        require(ctypes.string_at(name).decode() == self.modules[module].compiled.launch.entry)
        self.functions[handle := next(self.handles)] = self.modules[module]
        put(out, handle)

    def cuFuncSetAttribute(self, function, attribute, value):
        require(c_int(attribute).value == 8)
        self.functions[function].shared_bytes = c_int(value).value

    def cuOccupancyMaxActiveClusters(self, out, function, config):
        *_, attributes = self._config(function, config)
        require(CLUSTER in attributes)
        put(out, self.clusters, c_int)

    def cuTensorMapEncodeTiled(
        self, out, dtype, rank, base, dims, strides, box, steps, interleave, swizzle, promotion, fill
    ):
        self._device()
        rank = c_int(rank).value
        require(read(steps, rank, c_uint32) == [1] * rank and not c_int(interleave) and not c_int(fill))
        numbers = read(dims, rank, c_uint64), read(strides, rank - 1, c_uint64), read(box, rank, c_uint32)
        require(out % 64 == 0 and all(numbers[0]) and not any(n % 16 for n in (base, *numbers[1])))
        ctypes.memmove(out, struct.pack("3Q104x", base, 1 << 21, len(self.tilings)), 128)
        self.tilings.append((c_int(dtype).value, *numbers, c_int(swizzle).value))

    def cuTensorMapReplaceAddress(self, tensor_map, base):
        self._device()
        require(base and base % 16 == 0)
        put(tensor_map, base)

    def cuLaunchKernelEx(self, config, handle, parameters, extra):
        function, grid, stream, attributes = self._config(handle, config)
        cluster = attributes.get(PREFERRED_CLUSTER) or attributes.get(CLUSTER, (1, 1, 1))
        require(not extra and prod(grid) and not any(np.mod(grid, cluster)))
        declared = function.compiled.launch.parameters
        places = read(parameters, len(declared), c_uint64)
        arguments = {each: self._parameter(each.value, at) for each, at in zip(declared, places, strict=True)}
        self.launches.append(launch := Launched(function, stream, grid, attributes, arguments))
        if stream in self.captures:
            self.captures[stream].nodes.append(launch)
        else:
            self._execute(launch)

    def _device(self):
        require(self.thread.contexts, INVALID_CONTEXT)
        return self.thread.contexts[-1] - FIRST_CONTEXT

    def _block(self, address):
        found = [pair for start, pair in self.memory.items() if 0 <= address - start < pair[0].size]
        require(found)
        return found[0]

    def _bytes(self, address, size):
        block, device = self._block(address)
        part = block[address - block.ctypes.data :][:size]
        require(part.size == size and device == self._device())
        return part

    def _config(self, handle, config):
        function = self.functions[handle]
        require(function.device == self._device(), INVALID_HANDLE)
        *shape, shared, stream, first, count = struct.unpack("7I2QI", ctypes.string_at(config, 52))
        launch = function.compiled.launch
        require(
            shape[3:] == [launch.threads, 1, 1] and launch.shared_bytes == shared <= function.shared_bytes
        )
        entries = (struct.unpack("I4x3I", ctypes.string_at(first + 72 * at, 20)) for at in range(count))
        return function, tuple(shape[:3]), stream, {name: tuple(value) for name, *value in entries}

    def _parameter(self, kind, place):
        if isinstance(kind, Integer | Scalar):
            dtype = (
                f"u{kind.bits // 8}" if isinstance(kind, Integer) else {"f32": "f4", "s32": "i4"}[kind.type]
            )
            return np.frombuffer(ctypes.string_at(place, 8), dtype)[0]
        base, flags, tiling = read(place, 3, c_uint64)
        return base if isinstance(kind, Pointer) else (base, flags, self.tilings[tiling])

    def _pointer(self, address, device):
        """An array that starts at the address, and whose bounds are those of its allocation."""
        if not address:
            return np.empty(0, np.uint8)
        block, owner = self._block(address)
        assert owner == device, "a kernel was given another GPU's memory"
        before = address - block.ctypes.data
        return View(address, (2, block.size - before), (-before, 1), "uint8", 1).array()

    def _execute(self, launch):
        if not self.executes:
            return
        compiled, device, args = launch.function.compiled, launch.function.device, []
        for value in launch.arguments.values():
            if isinstance(value, tuple):
                args.append(sim.TensorMap(self._pointer(value[0], device), *value[2]))
            else:
                args.append(self._pointer(value, device) if isinstance(value, int) else value)
        preferred, regular = launch.attributes.get(PREFERRED_CLUSTER), launch.attributes.get(CLUSTER)
        shape = (
            launch.grid,
            (compiled.launch.threads, 1, 1),
            compiled.launch.shared_bytes,
            preferred or regular,
        )
        sim.launch(compiled.ptx, args, *shape, fallback_cluster=preferred and regular)


class Library:
    """The shared library. The bindings keep its addresses for good, so it outlives each test's driver."""

    def __init__(self, path):
        self.driver = MockDriver(capabilities=())
        self._entries = {name: self._entry(name) for name in vars(MockDriver) if name.startswith("cu")}
        addresses = {
            name.encode(): ctypes.cast(entry, c_void_p).value for name, entry in self._entries.items()
        }
        self._find = CFUNCTYPE(c_void_p, c_char_p)(addresses.get)
        ctypes.CDLL(str(path)).mock_connect(self._find)

    def _entry(self, name):
        def enter(*arguments):
            self.driver.calls.append(name)
            try:
                require(name not in self.driver.refusals, self.driver.refusals.get(name))
                getattr(self.driver, name)(*arguments)
            except Refused as refusal:
                return refusal.args[0]
            except Exception as error:  # it cannot pass through C, so the fixture raises it
                self.driver.errors.append(error)
                return INVALID_VALUE
            return 0

        count = len(signature(getattr(MockDriver, name)).parameters) - 1
        return CFUNCTYPE(c_int, *[c_uint64] * count)(enter)
