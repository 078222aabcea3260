"""A launch's arguments, as global memory and the bytes of parameter space."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bwgen.errors import ArgumentError
from bwgen.sim import tensormaps
from bwgen.sim.faults import Fault
from bwgen.sim.memory import WIDEST, GlobalMemory, Region
from bwgen.sim.program import Program
from bwgen.sim.syntax import Variable
from bwgen.sim.tensormaps import TensorMap
from bwgen.sim.values import Array


@dataclass(frozen=True)
class Struct:
    """A parameter passed by value: its bytes, with tensor maps, pointers or scalars written at offsets."""

    data: bytes
    fields: Mapping[int, Any] = field(default_factory=dict)


def _arrays(name: str, argument: object) -> Iterator[tuple[str, Array]]:
    if isinstance(argument, Struct):
        for offset, member in argument.fields.items():
            yield from _arrays(f"{name}+{offset}", member)
    elif isinstance(argument, TensorMap):
        if not isinstance(argument.array, np.ndarray):
            raise ArgumentError(f"the tensor map `{name}` needs a NumPy array")
        yield f"the tensor of `{name}`", argument.array
    elif isinstance(argument, np.ndarray):
        yield f"`{name}`", argument


def _encode(name: str, argument: object, memory: GlobalMemory) -> bytes:
    if isinstance(argument, np.ndarray):
        return memory.pointer(argument).to_bytes(8, "little")
    if isinstance(argument, np.generic):
        return argument.tobytes()
    if isinstance(argument, TensorMap):
        try:
            return tensormaps.encode(argument, memory.pointer(argument.array))
        except Fault as fault:
            raise fault.adding(f" (`{name}`)") from None
    if not isinstance(argument, Struct):
        raise ArgumentError(
            f"`{name}` was given a {type(argument).__name__}",
            fix="pass a NumPy array, a NumPy scalar such as np.int32(4), a TensorMap or a Struct",
        )
    data = bytearray(argument.data)
    for offset, member in argument.fields.items():
        encoded = _encode(f"{name}+{offset}", member, memory)
        if not 0 <= offset <= len(data) - len(encoded):
            raise ArgumentError(
                f"{len(encoded)} bytes at offset {offset} do not fit the {len(data)} of `{name}`"
            )
        data[offset : offset + len(encoded)] = encoded
    return bytes(data)


def _storage(variable: Variable) -> Array:
    room = np.zeros(variable.size + 256, np.uint8)
    array = room[-room.ctypes.data % 256 :][: variable.size]
    array[: len(variable.initial)] = list(variable.initial)
    array.flags.writeable = variable.space == "global"
    return array


def bind(program: Program, arguments: Sequence[object]) -> tuple[GlobalMemory, Region, dict[Variable, int]]:
    """Global memory, parameter space, and the addresses of the module's own global variables."""
    parameters = program.entry.parameters
    if len(arguments) != len(parameters):
        raise ArgumentError(f"`{program.entry.name}` takes {len(parameters)} arguments, not {len(arguments)}")
    given = list(zip(parameters, arguments, strict=True))
    owned = {variable: _storage(variable) for variable in program.layout.globals}
    arrays = [found for parameter, argument in given for found in _arrays(parameter.name, argument)]
    memory = GlobalMemory(arrays + [(f"`{variable.name}`", array) for variable, array in owned.items()])
    size = program.layout.sizes["param"]
    data = np.zeros(size // WIDEST * WIDEST + WIDEST, np.uint8)
    for parameter, argument in given:
        encoded = _encode(parameter.name, argument, memory)
        if len(encoded) != parameter.size:
            raise ArgumentError(
                f"`{parameter.name}` takes {parameter.size} bytes, and was given {len(encoded)}"
            )
        offset = program.layout.offsets[parameter]
        data[offset : offset + parameter.size] = np.frombuffer(encoded, np.uint8)
    addresses = {variable: memory.pointer(array) for variable, array in owned.items()}
    return memory, Region("param", "the parameters", data, 0, size, writable=False), addresses
