"""A launch on a GPU with all worked out but its addresses, numbers and stream."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from ctypes import byref, c_float, c_int32, c_uint32, c_uint64, c_void_p
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from bwgen.ir.launch import Address, Integer, Parameter, Pointer, Scalar, TensorMap, Workspace
from bwgen.runtime.arrays.storage import number_of
from bwgen.runtime.arrays.views import aligned_bytes
from bwgen.runtime.cuda.driver import Gpu, check, native
from bwgen.runtime.cuda.modules import config_of, load
from bwgen.runtime.cuda.workspace import Lender
from bwgen.runtime.formulas import ELEMENT_BITS, SMALL_TENSOR_BYTES, SPARE_BYTES, Evaluator, Extents
from bwgen.runtime.launchable import Launchable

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
        launch, loaded = compiled.launch, load(compiled, gpu)
        evaluate = Evaluator(dims, views, loaded.resident)
        grid = evaluate.grid(launch)
        self.is_empty = grid is None
        workspace_bytes = evaluate(launch.counter_bytes), evaluate(launch.scratch_bytes)
        self._lender = Lender(gpu, pool, *workspace_bytes) if any(workspace_bytes) else None
        self.is_fixed = self._lender is None
        """Whether `again` is all that a launch like the last one takes."""
        self._counters, self._scratch = c_uint64(), c_uint64()  # until `_write` finds their parameters
        self._gpu, self._context = gpu, gpu.context
        self._tensors = {tensor.name: tensor for tensor in compiled.spec.tensors}
        self._slots = list(slots)
        self._pointers: list[tuple[int, c_uint64]] = []
        self._maps: list[tuple[int, int, Any]] = []
        self._numbers: list[tuple[int, c_float | c_int32, Callable[[Any], Any]]] = []
        self._memory = aligned_bytes(_PITCH * len(launch.parameters))
        self._memory.fill(0)
        places = range(self._memory.ctypes.data, self._memory.ctypes.data + self._memory.size, _PITCH)
        if grid:
            with gpu.current():
                for parameter, place in zip(launch.parameters, places, strict=True):
                    self._write(parameter, place, evaluate)
        self._last: list[Any] = [views[slot].address if isinstance(slot, Address) else None for slot in slots]
        self._config = config_of(launch, grid or (0, 0))
        self._stream, self._lock = 0, threading.Lock()
        self._current = c_void_p()
        self._read_current = partial(native("cuCtxGetCurrent"), byref(self._current))
        self._replace_address = native("cuTensorMapReplaceAddress")
        function, parameters = c_void_p.from_param(loaded.function), (c_void_p * len(places))(*places)
        # Repeats the last launch, in the same workspace, and returns the driver's status.
        self.again = partial(
            native("cuLaunchKernelEx"), byref(self._config), function, byref(parameters), None
        )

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
        self._config.stream = self._stream = stream
        if status := self._lender.lend(stream, self._start) if self._lender else self.again():
            check(status, "cuLaunchKernelEx")

    def _start(self, counters: int, scratch: int) -> int:
        self._counters.value, self._scratch.value = counters, scratch
        status: int = self.again()
        return status

    def _write(self, parameter: Parameter, place: int, evaluate: Evaluator) -> None:
        match value := parameter.value:
            case Integer():
                c_uint64.from_address(place).value = evaluate.integer(parameter.name, value)
            case Scalar():
                cell = (c_float if value.type == "f32" else c_int32).from_address(place)
                convert = partial(number_of, self._tensors[value.tensor])
                self._numbers.append((self._slots.index(value.tensor), cell, convert))
            case Pointer(Address() as address):
                self._pointers.append((self._slots.index(address), c_uint64.from_address(place)))
            case Pointer(Workspace("counters")):
                self._counters = c_uint64.from_address(place)
            case Pointer(Workspace("scratch")):
                self._scratch = c_uint64.from_address(place)
            case TensorMap():
                extents = evaluate.extents(value)
                if extents.offset is None:
                    base = _spare(self._gpu, value.written)
                else:
                    base = evaluate(value.base) + extents.offset
                    self._maps.append(
                        (self._slots.index(value.base), extents.offset, c_void_p.from_param(place))
                    )
                _encode(self._gpu, place, value, base, extents)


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
