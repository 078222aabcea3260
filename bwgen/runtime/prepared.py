"""A call's launches on a GPU, with all worked out but their addresses, numbers and stream."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from ctypes import byref, c_float, c_int32, c_uint32, c_uint64, c_void_p
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from bwgen.ir.launch import Address, Integer, Parameter, Pointer, Scalar, TensorMap, Workspace
from bwgen.runtime.arrays.storage import number_of
from bwgen.runtime.arrays.views import Array, aligned_bytes
from bwgen.runtime.cuda.driver import Gpu, check, native
from bwgen.runtime.cuda.modules import Config, config_of, load
from bwgen.runtime.cuda.workspace import Lender
from bwgen.runtime.formulas import ELEMENT_BITS, SMALL_TENSOR_BYTES, SPARE_BYTES, Evaluator, Extents
from bwgen.runtime.launchable import Launchable
from bwgen.runtime.launches import Launches, Step, launch_order

if TYPE_CHECKING:
    from collections.abc import Mapping

    from bwgen.runtime.arrays.views import View
    from bwgen.runtime.cuda.pools import Pool

Slot = Address | str  # a name is that of a number passed by value

_PITCH = 128  # of the parameters: the size and the alignment of a tensor map


class Prepared:
    """Its tensor maps are encoded once, and only an address that has changed is written again."""

    def __init__(
        self,
        gpu: Gpu,
        compiled: Launchable,
        dims: Mapping[str, int],
        views: Mapping[Address, View],
        slots: Sequence[Slot],
        pool: Pool,
    ) -> None:
        """`slots` names the values that each launch is given, and `pool` lends its scratch."""
        launches = Launches(
            compiled, dims, views, lambda kernel: load(kernel, gpu).resident, lambda: (str(gpu), gpu.memory)
        )
        self.is_empty = not launches.steps
        workspace_bytes = launches.counter_bytes, launches.scratch_bytes
        self._lender = None
        if any(workspace_bytes):
            self._lender = Lender(gpu, pool, *workspace_bytes, launches.shortage(str(gpu)))
        self.is_fixed = self._lender is None
        """Whether `again` is all that a launch like the last one takes."""
        self._gpu, self._context = gpu, gpu.context
        self._tensors = {tensor.name: tensor for tensor in compiled.spec.tensors}
        self._slots = list(slots)
        self._pointers: list[tuple[int, c_uint64]] = []
        self._maps: list[tuple[int, int, Any]] = []
        self._numbers: list[tuple[int, c_float | c_int32, Callable[[Any], Any]]] = []
        self._chunk_cells: list[c_int32] = []
        # What points into the workspace, and how far into the scratch.
        self._counters: list[c_uint64] = []
        self._scratch_pointers: list[tuple[int, c_uint64]] = []
        self._scratch_maps: list[tuple[int, Any]] = []
        self._workspace: tuple[int, int] | None = None
        self._memory: list[Array] = []
        self._configs: list[Config] = []
        with gpu.current():
            kernels = {step.number: self._add(step, launches) for step in launches.steps}
        starts = [
            partial(_on_chunk, kernels[at], self._chunk_cells, *lap.values()) if lap else kernels[at]
            for at, lap in launch_order(kernels, compiled.temporaries.chunks, dims)
        ]
        self._last: list[Any] = [views[slot].address if isinstance(slot, Address) else None for slot in slots]
        self._stream, self._lock = 0, threading.Lock()
        self._current = c_void_p()
        self._read_current = partial(native("cuCtxGetCurrent"), byref(self._current))
        self._replace_address = native("cuTensorMapReplaceAddress")
        self.again = starts[0] if len(starts) == 1 else partial(_in_turn, starts)
        """Repeats the last launch, in the same workspace, and returns the driver's status."""

    def launch(self, values: list[Any], stream: int) -> None:
        """It keeps `values`. Each address must equal the first call's modulo `ALIGNMENT`."""
        if self.is_empty:
            return
        with self._lock:
            self._read_current()
            if self._current.value == self._context:
                self._launch(values, stream)
            else:
                with self._gpu.current():
                    self._launch(values, stream)

    def hold(self, stream: int) -> None:
        """For a launch that stays on this stream, which is the current one."""
        if self._lender:
            with self._gpu.current():
                self.is_fixed = self._lender.hold(stream)

    def relaunch(self) -> None:
        """Repeats the last launch, in a workspace that is free now."""
        with self._lock:
            lender = self._lender
            if not lender or lender.lend(self._stream, self._start):  # refused if another GPU is current
                with self._gpu.current():
                    status = lender.lend(self._stream, self._start) if lender else self.again()
                    check(status, "cuLaunchKernelEx")

    def _launch(self, values: list[Any], stream: int) -> None:
        for slot, cell, convert in self._numbers:
            cell.value = convert(values[slot])
        for slot, pointer in self._pointers:
            pointer.value = values[slot]
        last, self._last = self._last, []  # if this is interrupted, the next launch writes every map
        for slot, offset, tensor_map in self._maps:
            if (not last or values[slot] != last[slot]) and (
                status := self._replace_address(tensor_map, c_void_p(values[slot] + offset))
            ):
                check(status, "cuTensorMapReplaceAddress")
        self._last = values
        self._stream = stream
        for config in self._configs:
            config.stream = stream
        if status := self._lender.lend(stream, self._start) if self._lender else self.again():
            check(status, "cuLaunchKernelEx")

    def _start(self, counters: int, scratch: int) -> int:
        if (counters, scratch) != self._workspace:
            self._workspace = None  # in case this is interrupted
            for pointer in self._counters:
                pointer.value = counters
            for offset, pointer in self._scratch_pointers:
                pointer.value = scratch + offset
            for offset, tensor_map in self._scratch_maps:
                if status := self._replace_address(tensor_map, c_void_p(scratch + offset)):
                    return int(status)
            self._workspace = counters, scratch
        return self.again()

    def _add(self, step: Step, launches: Launches) -> Callable[[], int]:
        """Writes one kernel's parameters, and gives what launches it."""
        launch = step.kernel.launch
        memory, config = aligned_bytes(_PITCH * len(launch.parameters)), config_of(launch, step.grid)
        self._memory.append(memory)
        self._configs.append(config)
        memory.fill(0)
        places = range(memory.ctypes.data, memory.ctypes.data + memory.size, _PITCH)
        for parameter, place in zip(launch.parameters, places, strict=True):
            self._write(parameter, place, step.evaluate, launches)
        function = c_void_p.from_param(load(step.kernel, self._gpu).function)
        parameters = (c_void_p * len(places))(*places)
        return partial(native("cuLaunchKernelEx"), byref(config), function, byref(parameters), None)

    def _write(self, parameter: Parameter, place: int, evaluate: Evaluator, launches: Launches) -> None:
        word = c_uint64.from_address(place)
        match value := parameter.value:
            case Integer():
                word.value = evaluate.integer(parameter.name, value)
            case Scalar() if value.tensor not in self._tensors:
                self._chunk_cells.append(c_int32.from_address(place))
            case Scalar():
                cell = (c_float if value.type == "f32" else c_int32).from_address(place)
                convert = partial(number_of, self._tensors[value.tensor])
                self._numbers.append((self._slots.index(value.tensor), cell, convert))
            case Pointer(Address() as address) if address in launches.temporaries:
                self._scratch_pointers.append((evaluate(address), word))
            case Pointer(Address() as address):
                self._pointers.append((self._slots.index(address), word))
            case Pointer(Workspace("counters")):
                self._counters.append(word)
            case Pointer(Workspace("scratch")):
                self._scratch_pointers.append((launches.temporary_bytes, word))
            case TensorMap():
                extents, handle = evaluate.extents(value), c_void_p.from_param(place)
                if extents.offset is None:
                    base = _spare(self._gpu, value.written)
                elif value.base in launches.temporaries:
                    base = _spare(self._gpu, True)  # until there is a workspace
                    self._scratch_maps.append((evaluate(value.base) + extents.offset, handle))
                else:
                    base = evaluate(value.base) + extents.offset
                    self._maps.append((self._slots.index(value.base), extents.offset, handle))
                _encode(self._gpu, place, value, base, extents)


def _on_chunk(start: Callable[[], int], cells: Sequence[c_int32], number: int) -> int:
    """The driver copies a launch's parameters, so every chunk can use the same ones."""
    for cell in cells:
        cell.value = number
    return start()


def _in_turn(starts: Sequence[Callable[[], int]]) -> int:
    for start in starts:
        if status := start():
            return status
    return 0


@cache
def _spare(gpu: Gpu, written: bool) -> int:
    """One for the maps that are written, and one that stays zero."""
    return gpu.zeros(SPARE_BYTES)


def _encode(gpu: Gpu, place: int, tensor_map: TensorMap, base: int, extents: Extents) -> None:
    rank = len(extents.sizes)
    status = native("cuTensorMapEncodeTiled")(
        c_void_p(place),
        tensor_map.data_type,
        rank,
        c_void_p(base),
        (c_uint64 * rank)(*extents.sizes),
        (c_uint64 * rank)(*extents.strides),
        (c_uint32 * rank)(*extents.box),
        (c_uint32 * rank)(*[1] * rank),
        0,  # no interleave
        tensor_map.swizzle.value,
        tensor_map.l2_promotion,
        0,  # zeros outside the tensor
    )
    check(status, f"cuTensorMapEncodeTiled for `{tensor_map.base.tensor}`")
    outer = sum((size - 1) * stride for size, stride in zip(extents.sizes[1:], extents.strides, strict=True))
    reach = outer + extents.sizes[0] * ELEMENT_BITS[tensor_map.data_type] // 8
    if gpu.capability[0] == 10 and reach < SMALL_TENSOR_BYTES:
        # The driver may set bit 85 for a small view, and a Blackwell then faults outside its allocation.
        # NVIDIA's release notes for driver 595.71 give this remedy.
        c_uint64.from_address(place + 8).value &= ~(1 << 21)
