"""A call's launches on a GPU, with all worked out but their addresses, numbers and stream."""

from __future__ import annotations

import threading
from array import array
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from ctypes import addressof, byref, c_float, c_int32, c_uint32, c_uint64, c_void_p
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from bwgen.ir.launch import Address, Pointer, Scalar, TensorMap, Workspace
from bwgen.runtime.arrays.storage import number_of
from bwgen.runtime.cuda.driver import Gpu, check, native
from bwgen.runtime.cuda.modules import Config
from bwgen.runtime.cuda.workspace import Lender
from bwgen.runtime.formulas import ELEMENT_BITS, SMALL_TENSOR_BYTES, SPARE_BYTES, spare_extents
from bwgen.runtime.launchable import Launchable
from bwgen.runtime.launches import launch_order
from bwgen.runtime.recipes import KernelRecipe, Numbers, Strided, recipe_of

if TYPE_CHECKING:
    from bwgen.runtime.cuda.pools import Pool

Slot = Address | str  # a name is that of a number passed by value

_PITCH = 128  # of the parameters: the size and the alignment of a tensor map
_WORDS = _PITCH // 8
_MOST_AXES = 5  # of a tensor map
_ONES = (c_uint32 * _MOST_AXES)(*[1] * _MOST_AXES)


class Prepared:
    """Its tensor maps are encoded once, and only an address that has changed is written again."""

    def __init__(
        self,
        gpu: Gpu,
        compiled: Launchable,
        dims: Mapping[str, int],
        views: Mapping[Address, Strided],
        slots: Mapping[Slot, int],
        pool: Pool,
    ) -> None:
        """`slots` numbers the values that each launch is given, and `pool` lends its scratch."""
        recipe = recipe_of(compiled, gpu)
        if stored := recipe.temporary_bytes(dims):
            recipe.temporaries.require_room(dims, stored, str(gpu), gpu.memory)
        steps = {
            at: (each, numbers)
            for at, each in enumerate(recipe.kernels(compiled))
            if (numbers := each.numbers(dims, views))
        }
        self.is_empty, self._lender = not steps, None
        counter_bytes = scratch_bytes = 0
        for _, numbers in steps.values():  # each waits for the last, so they use one workspace in turn
            counter_bytes = max(counter_bytes, numbers.counter_bytes)
            scratch_bytes = max(scratch_bytes, stored + numbers.scratch_bytes)
        if counter_bytes or scratch_bytes:
            shortage = partial(recipe.temporaries.shortage, dims, scratch_bytes, gpu) if stored else None
            self._lender = Lender(gpu, pool, counter_bytes, scratch_bytes, shortage)
        self.is_fixed = self._lender is None
        """Whether `again` is all that a launch like the last one takes."""
        self._gpu, self._context = gpu, gpu.context
        self._tensors, self._slots, self._stored = recipe.tensors, slots, stored
        self._pointers: list[tuple[int, c_uint64]] = []
        self._maps: list[tuple[int, int, Any]] = []
        self._numbers: list[tuple[int, c_float | c_int32, Callable[[Any], Any]]] = []
        self._chunk_cells: list[c_int32] = []
        # What points into the workspace, and how far into the scratch.
        self._counters: list[c_uint64] = []
        self._scratch_pointers: list[tuple[int, c_uint64]] = []
        self._scratch_maps: list[tuple[int, Any]] = []
        self._workspace: tuple[int, int] | None = None
        self._memory: list[Any] = []
        self._configs: list[Config] = []
        self._last: list[Any] = [None] * len(slots)
        self._stream, self._lock = 0, threading.Lock()
        self._current = c_void_p()
        self._read_current = partial(native("cuCtxGetCurrent"), byref(self._current))
        self._read_current()
        with nullcontext() if self._current.value == self._context else gpu.current():
            kernels = {at: self._add(each, numbers, views) for at, (each, numbers) in steps.items()}
        starts = list(kernels.values())
        if chunks := recipe.temporaries.chunks:
            starts = [
                partial(_on_chunk, kernels[at], self._chunk_cells, *lap.values()) if lap else kernels[at]
                for at, lap in launch_order(kernels, chunks, dims)
            ]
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

    def _add(
        self, recipe: KernelRecipe, numbers: Numbers, views: Mapping[Address, Strided]
    ) -> Callable[[], int]:
        """Writes one kernel's parameters, and gives what launches it."""
        memory, config = (c_uint64 * (_WORDS * (recipe.count + 1)))(), Config.from_buffer_copy(recipe.config)
        config.grid[:2] = numbers.grid
        self._memory += memory, recipe  # which holds the attributes that the config points to
        self._configs.append(config)
        skipped = -addressof(memory) % _PITCH
        first = addressof(memory) + skipped
        places = range(first, first + _PITCH * recipe.count, _PITCH)
        for number, value in zip(recipe.integers, numbers.integers, strict=True):
            memory[skipped // 8 + _WORDS * number] = value
        for number, offset in zip(recipe.temporaries, numbers.temporaries, strict=True):
            self._scratch_pointers.append((offset, c_uint64.from_address(places[number])))
        for (number, tensor_map, is_temporary), extents in zip(recipe.maps, numbers.maps, strict=True):
            self._write_map(places[number], tensor_map, None if is_temporary else views, *extents)
        for number, value in recipe.others:
            self._note(value, places[number])
        parameters = (c_void_p * recipe.count)()
        parameters[:] = [*places]
        function = c_void_p.from_param(recipe.function)
        return partial(native("cuLaunchKernelEx"), byref(config), function, byref(parameters), None)

    def _note(self, value: Pointer | Scalar, place: int) -> None:
        """A parameter that each launch writes."""
        if isinstance(value, Scalar) and value.tensor not in self._tensors:
            self._chunk_cells.append(c_int32.from_address(place))
        elif isinstance(value, Scalar):
            cell = (c_float if value.type == "f32" else c_int32).from_address(place)
            convert = partial(number_of, self._tensors[value.tensor])
            self._numbers.append((self._slots[value.tensor], cell, convert))
        elif not isinstance(value.value, Workspace):
            self._pointers.append((self._slots[value.value], c_uint64.from_address(place)))
        elif value.value.part == "counters":
            self._counters.append(c_uint64.from_address(place))
        else:
            self._scratch_pointers.append((self._stored, c_uint64.from_address(place)))

    def _write_map(
        self,
        place: int,
        tensor_map: TensorMap,
        views: Mapping[Address, Strided] | None,
        offset: int | None,
        sizes: Sequence[int],
        strides: Sequence[int],
        box: Sequence[int],
    ) -> None:
        """Without `views`, it is of a temporary."""
        handle = c_void_p.from_param(place)
        if offset is None:
            base, (sizes, strides) = _spare(self._gpu, tensor_map.written), spare_extents(len(sizes))
        elif views is None:
            base = _spare(self._gpu, True)  # until there is a workspace
            self._scratch_maps.append((offset, handle))
        else:
            slot = self._slots[tensor_map.base]
            self._last[slot] = views[tensor_map.base].address
            base = self._last[slot] + offset
            self._maps.append((slot, offset, handle))
        _encode(self._gpu, place, tensor_map, base, sizes, strides, box)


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


def _encode(
    gpu: Gpu,
    place: int,
    tensor_map: TensorMap,
    base: int,
    sizes: Sequence[int],
    strides: Sequence[int],
    box: Sequence[int],
) -> None:
    rank = len(sizes)
    status = native("cuTensorMapEncodeTiled")(
        c_void_p(place),
        tensor_map.data_type,
        rank,
        c_void_p(base),
        array("Q", sizes).tobytes(),
        array("Q", (*strides, 0)).tobytes(),
        array("I", box).tobytes(),
        _ONES,
        0,  # no interleave
        tensor_map.swizzle.value,
        tensor_map.l2_promotion,
        0,  # zeros outside the tensor
    )
    if status:
        check(status, f"cuTensorMapEncodeTiled for `{tensor_map.base.tensor}`")
    if gpu.capability[0] == 10 and _reach(tensor_map, sizes, strides) < SMALL_TENSOR_BYTES:
        # The driver may set bit 85 for a small view, and a Blackwell then faults outside its allocation.
        # NVIDIA's release notes for driver 595.71 give this remedy.
        c_uint64.from_address(place + 8).value &= ~(1 << 21)


def _reach(tensor_map: TensorMap, sizes: Sequence[int], strides: Sequence[int]) -> int:
    outer = sum((size - 1) * stride for size, stride in zip(sizes[1:], strides, strict=True))
    return outer + sizes[0] * ELEMENT_BITS[tensor_map.data_type] // 8
