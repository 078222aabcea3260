"""Which neighbouring points of a thread share one access to memory."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from math import prod

from bwgen import tile
from bwgen.kernels.rows.nest import Axis, Nest, Place
from bwgen.kernels.rows.subscripts import Lines
from bwgen.lang.nodes import Read
from bwgen.tile import power_dividing

_LONGEST_STEP = 4  # elements between points, beyond which an access would be mostly gaps


@dataclass(frozen=True)
class Vector:
    """Each `group` of points has elements `step` apart, from `skip` elements into an access of `width`."""

    axis: Axis
    group: int
    step: int
    skip: int
    width: int


class Vectors:
    """`streams` has the accesses that make up the traffic, by the axis along which each visits neighbours."""

    def __init__(self, nest: Nest, arguments: tile.Arguments) -> None:
        self._nest, self._divisor = nest, arguments.divisor
        self._tensors = {tensor.name: tile.GlobalTensor(tensor, arguments) for tensor in nest.tensors}
        self._targets = [store.target for store in nest.stores if store.target.indices]
        self._accesses = [*self._targets, *nest.reads]
        self.lengths = {axis: 1 for loop in nest.loops for axis in loop.axes}
        self.streams: dict[Axis, list[Read]] = {}
        sizes = {access: Counter(axis.size for axis in access.axes) for access in self._accesses}
        for access, own in sizes.items():  # one that lacks a size of another is small, or comes from cache
            if not any(own < other for other in sizes.values()) and (axis := self._along(access)):
                self.streams.setdefault(axis, []).append(access)

    def choose(self, points: int) -> None:
        """Sets how many adjacent places a thread has along each axis: that many at most, or twice in all."""
        for axis, accesses in self.streams.items():
            bits = [access.tensor.format.bits for access in accesses]
            wanted = max(128 >> (max(bits) - 1).bit_length(), *(_filling(32, each) for each in bits))
            wanted = self._divisor(axis.size, min(wanted, points))
            widths = {access: self._width(access, self._vector(access, axis, wanted)) for access in accesses}
            # A store that is narrower than a thread's vector leaves gaps in each sector that it sends.
            stored = [2 * width for access, width in widths.items() if access in self._targets]
            self.lengths[axis] = min(max(widths.values()), wanted, *stored)
        for loop in self._nest.loops:
            axes = [axis for each in loop.path for axis in each.axes]
            while prod(self.lengths[axis] for axis in axes) > 2 * points:
                self.lengths[max(reversed(axes), key=self.lengths.__getitem__)] //= 2
        for target in self._targets:  # a thread writes whole bytes
            if along := self._along(target):
                self.lengths[along] = max(self.lengths[along], _filling(8, target.tensor.format.bits))

    def of_accesses(self) -> dict[Read, Vector]:
        chosen = {}
        for access in self._accesses:
            found = filter(
                None, (self._vector(access, a, self.lengths[a]) for a in self._inner_first(access))
            )
            if best := max(found, key=lambda vector: (vector.width, vector.group), default=None):
                chosen[access] = best
                self._width(access, best)  # which asks the call all that the kernel will
        return chosen

    def _inner_first(self, access: Read) -> list[Axis]:
        return [axis for axis in reversed(self.lengths) if axis in access.axes]

    def _along(self, access: Read) -> Axis | None:
        adjacent = self._tensors[access.tensor.name].adjacent
        subscript = access.indices[-1 if adjacent is None else adjacent]
        lines = {axis: Lines(axis, 2, self._divisor).of(subscript) for axis in self._inner_first(access)}
        steps = {
            a: abs(line.step) for a, line in lines.items() if line and 0 < abs(line.step) <= _LONGEST_STEP
        }
        return min(steps, key=steps.__getitem__, default=None)

    def _width(self, access: Read, vector: Vector | None) -> int:
        """The elements that one instruction moves."""
        tensor = self._tensors[access.tensor.name]
        if vector is None or vector.width * tensor.format.bits % 8:
            return 1
        return min(_filling(8 * tensor.access_size(vector.width)[0], tensor.format.bits), vector.width)

    def _vector(self, access: Read, axis: Axis, group: int) -> Vector | None:
        if group == 1:
            return None
        tensor, lines = self._tensors[access.tensor.name], Lines(axis, group, self._divisor)
        moving = [number for number, index in enumerate(access.indices) if not lines.is_constant(index)]
        if not moving and access not in self._targets:
            return Vector(axis, group, 0, 0, 1)
        if moving == [tensor.adjacent] and not access.tensor.sparse:
            subscript, size = access.indices[moving[0]], access.tensor.shape[moving[0]]
            line = lines.of(subscript)
            if line and access.tensor.role == "in" and abs(line.step) <= _LONGEST_STEP and line.power > 1:
                width = min(line.power, group)
                return Vector(axis, group, line.step, line.first % width, width)
            # In a tensor that is written, the neighbouring elements may be another thread's.
            ends_alike = isinstance(subscript, Place) and size == axis.size
            is_exact = line and line.step == 1 and line.divisor >= group
            if is_exact and (ends_alike or self._divisor(axis.size, group) == group):
                return Vector(axis, group, 1, 0, group)
        return self._vector(access, axis, group // 2)


def _filling(unit: int, bits: int) -> int:
    """The fewest elements that fill whole units of that many bits."""
    return unit // power_dividing(bits, unit)
