"""A launch's arguments, as global memory and the bytes of parameter space."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from bwgen.errors import ArgumentError
from bwgen.sim import names, tensormaps
from bwgen.sim.faults import Fault
from bwgen.sim.kernel import Kernel
from bwgen.sim.memory import WIDEST, GlobalMemory, Region
from bwgen.sim.syntax import Variable
from bwgen.sim.tensormaps import IMAGE, TensorMap
from bwgen.sim.values import Array

_POINTER_BYTES = 8


@dataclass(frozen=True)
class Struct:
    """A C struct: its bytes, with tensor maps, pointers or scalars written at offsets."""

    data: bytes
    fields: Mapping[int, Any] = field(default_factory=dict)


class _Reference(NamedTuple):
    """A pointer or a tensor map, whose bytes are known once global memory has been laid out."""

    place: Array
    name: str
    to: Array | TensorMap

    @property
    def array(self) -> tuple[str, Array]:
        if isinstance(self.to, TensorMap):
            return f"the tensor of `{self.name}`", self.to.array
        return f"`{self.name}`", self.to

    def resolve(self, memory: GlobalMemory) -> None:
        address = memory.pointer(self.array[1])
        data = address.to_bytes(_POINTER_BYTES, "little")
        if isinstance(self.to, TensorMap):
            try:
                data = tensormaps.encode(self.to, address)
            except Fault as fault:
                raise fault.adding(f" (`{self.name}`)") from None
        self.place[:] = list(data)


def _size(name: str, value: object) -> int:
    if isinstance(value, np.ndarray | list):
        return _POINTER_BYTES
    if isinstance(value, np.generic):
        return value.nbytes
    if isinstance(value, Struct):
        return len(value.data)
    if not isinstance(value, TensorMap):
        raise ArgumentError(
            f"`{name}` was given a {type(value).__name__}",
            fix="pass a NumPy array, a NumPy scalar such as np.int32(4), a TensorMap, a Struct or a list",
        )
    if not isinstance(value.array, np.ndarray):
        raise ArgumentError(f"the tensor map `{name}` needs a NumPy array")
    return IMAGE.itemsize


def _allocate(size: int) -> Array:
    room = np.zeros(size + 256, np.uint8)
    return room[-room.ctypes.data % 256 :][:size]


def _joined(name: str, values: list[object]) -> Struct:
    """The values, one after another."""
    size, fields = 0, {}
    for index, value in enumerate(values):
        fields[size] = value
        size += _size(f"{name}[{index}]", value)
    return Struct(bytes(size), fields)


def _write(place: Array, name: str, value: Any) -> list[_Reference]:
    """Fill those bytes with a value, as far as can be done before its arrays have addresses."""
    if len(place) != (size := _size(name, value)):
        raise ArgumentError(f"`{name}` takes {len(place)} bytes, and was given {size}")
    if isinstance(value, list):
        pointee = _joined(name, value)
        copy = _allocate(len(pointee.data))
        return [_Reference(place, name, copy), *_write(copy, name, pointee)]
    if isinstance(value, np.ndarray | TensorMap):
        return [_Reference(place, name, value)]
    if isinstance(value, np.generic):
        place[:] = list(value.tobytes())
        return []
    place[:], references = list(value.data), []
    for offset, member in value.fields.items():
        length = _size(f"{name}+{offset}", member)
        if not 0 <= offset <= size - length:
            raise ArgumentError(f"{length} bytes at offset {offset} do not fit the {size} of `{name}`")
        references += _write(place[offset : offset + length], f"{name}+{offset}", member)
    return references


def _initialise(owned: dict[Variable, Array], values: Mapping[str, object]) -> list[_Reference]:
    """As cudaMemcpyToSymbol does. An array or a list that is given for a variable is its contents."""
    by_symbol, references = {variable.symbol: variable for variable in owned}, []
    for variable, array in owned.items():
        array[: len(variable.initial)] = list(variable.initial)
    for name, value in values.items():
        variable = by_symbol[names.choose(name, by_symbol, ".global or .const variable")]
        if isinstance(value, np.ndarray | list):
            value = _joined(name, value) if isinstance(value, list) else Struct(value.tobytes())
        references += _write(owned[variable], name, value)
    return references


def bind(
    kernel: Kernel, arguments: Sequence[object], variables: Mapping[str, object]
) -> tuple[GlobalMemory, Region, dict[Variable, int]]:
    """Global memory, parameter space, and the addresses of the module's own global variables."""
    parameters, layout = kernel.entry.parameters, kernel.layout
    if len(arguments) != len(parameters):
        raise ArgumentError(f"`{kernel.entry.name}` takes {len(parameters)} arguments, not {len(arguments)}")
    size, references = layout.sizes["param"], []
    data = np.zeros(size // WIDEST * WIDEST + WIDEST, np.uint8)
    for parameter, argument in zip(parameters, arguments, strict=True):
        by_pointer = isinstance(argument, TensorMap) and parameter.size == _POINTER_BYTES
        place = data[layout.offsets[parameter] :][: parameter.size]
        references += _write(place, parameter.name, [argument] if by_pointer else argument)
    owned = {variable: _allocate(variable.size) for variable in layout.globals}
    references += _initialise(owned, variables)
    for variable, array in owned.items():  # a reference's view of it stays writable
        array.flags.writeable = variable.space == "global"
    arrays = [reference.array for reference in references]
    memory = GlobalMemory(arrays + [(f"`{variable.name}`", array) for variable, array in owned.items()])
    for reference in references:
        reference.resolve(memory)
    addresses = {variable: memory.pointer(array) for variable, array in owned.items()}
    return memory, Region("param", "the parameters", data, 0, size, writable=False), addresses
