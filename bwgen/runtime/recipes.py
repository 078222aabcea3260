"""A kernel's launch formulas as Python functions, so that a call of a new size need not walk them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary

from bwgen.ir.launch import Address, Binary, Dim, Integer, Launch, Pointer, Resident, Stride, TensorMap, Term
from bwgen.runtime.cuda.driver import Gpu
from bwgen.runtime.cuda.modules import config_of, load
from bwgen.runtime.formulas import too_large, unmet
from bwgen.runtime.launchable import Launchable
from bwgen.runtime.temporaries import Temporaries


class Strided(Protocol):
    @property
    def address(self) -> int: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def strides(self) -> tuple[int, ...]: ...


class Numbers(NamedTuple):
    """Of one launch. Each list is in the order of the parameters."""

    grid: tuple[int, int]
    counter_bytes: int
    scratch_bytes: int
    integers: tuple[int, ...]
    temporaries: tuple[int, ...]  # where each pointer to one starts in the scratch
    # A map's offset from its argument or the scratch, its sizes, strides and box. An empty one has no offset.
    maps: tuple[tuple[int | None, tuple[int, ...], tuple[int, ...], tuple[int, ...]], ...]


class Recipe:
    """All that is the same for every call of a compiled spec on one GPU."""

    def __init__(self, compiled: Launchable, gpu: Gpu) -> None:
        self.tensors = {tensor.name: tensor for tensor in compiled.spec.tensors}
        self.temporaries = compiled.temporaries
        code = _Code(self.temporaries, 0)
        self.temporary_bytes: Callable[..., int] = code.function(code.of(self.temporaries.size))
        self._kernels: list[KernelRecipe] | None = None
        self._gpu = gpu

    def kernels(self, compiled: Launchable) -> list[KernelRecipe]:
        """It loads them, so a call that is too large is refused first."""
        if self._kernels is None:
            self._kernels = [KernelRecipe(each, self.temporaries, self._gpu) for each in compiled.passes]
        return self._kernels


class KernelRecipe:
    """Each list has the numbers of the parameters of one kind."""

    def __init__(self, kernel: Launchable, temporaries: Temporaries, gpu: Gpu) -> None:
        loaded, launch = load(kernel, gpu), kernel.launch
        self.function, self.count, self.config = (
            loaded.function,
            len(launch.parameters),
            config_of(launch, (1, 1)),
        )
        self.integers: list[int] = []
        self.temporaries: list[int] = []
        self.maps: list[tuple[int, TensorMap, bool]] = []  # and whether it is of a temporary
        self.others: list[tuple[int, Any]] = []
        code = _Code(temporaries, loaded.resident)
        grid = code.opening(launch)
        integers, starts, maps = [], [], []
        for number, parameter in enumerate(launch.parameters):
            match value := parameter.value:
                case Integer():
                    self.integers.append(number)
                    integers.append(code.integer(parameter.name, value))
                case Pointer(Address() as address) if address.tensor in code.temporaries:
                    self.temporaries.append(number)
                    starts.append(code.of(address))
                case TensorMap():
                    self.maps.append((number, value, value.base.tensor in code.temporaries))
                    maps.append(code.tensor_map(value))
                case _:
                    self.others.append((number, value))
        workspace = map(code.of, (launch.counter_bytes, launch.scratch_bytes))
        parts = grid, *workspace, *map(_tuple, (integers, starts, maps))
        self.numbers: Callable[[Mapping[str, int], Mapping[Address, Strided]], Numbers | None]
        self.numbers = code.function(f"Numbers{_tuple(parts)}")
        """None if there is nothing to launch. It raises unless the launch's requirements hold."""


_recipes: WeakKeyDictionary[Launchable, dict[Gpu, Recipe]] = WeakKeyDictionary()


def recipe_of(compiled: Launchable, gpu: Gpu) -> Recipe:
    known = _recipes.setdefault(compiled, {})
    return known.get(gpu) or known.setdefault(gpu, Recipe(compiled, gpu))


def _tuple(items: Iterable[str]) -> str:
    return "(" + "".join(f"{item}, " for item in items) + ")"


class _Code:
    """A function of `dims` and `views` that works each value out once. They mean what `Evaluator` says."""

    def __init__(self, temporaries: Temporaries, resident: int) -> None:
        self.temporaries = {each.tensor.name: each for each in temporaries.placed}
        self._resident, self._lines = resident, list[str]()
        self._names: dict[str, str] = {}
        self._globals: dict[str, Any] = {"Numbers": Numbers, "unmet": unmet, "too_large": too_large}

    def function(self, result: str) -> Any:
        exec(
            "\n  ".join(["def function(dims, views=None):", *self._lines, f"return {result}"]), self._globals
        )
        return self._globals["function"]

    def opening(self, launch: Launch) -> str:
        """The grid, once it is known to have work that the kernel can do."""
        x, y = map(self.of, launch.grid)
        self._lines.append(f"if not {x} * {y}: return None")
        for each in launch.requirements:
            self._lines.append(f"if {self.of(each.zero)}: raise unmet({each.text!r})")
        return _tuple((x, y))

    def integer(self, name: str, integer: Integer) -> str:
        value, bits = self.of(integer.value), integer.bits
        fits = f"{-(1 << bits - 1)} <= {value} < {1 << bits}"
        self._lines.append(f"if not {fits}: raise too_large({name!r}, {value}, {bits})")
        return f"{value} % {1 << bits}"

    def tensor_map(self, tensor_map: TensorMap) -> str:
        base, offset = tensor_map.base, tensor_map.offset
        lists = [
            _tuple(map(self.of, each)) for each in (tensor_map.sizes, tensor_map.strides, tensor_map.box)
        ]
        if temporary := self.temporaries.get(base.tensor):
            shape, offset = _tuple(map(self.of, temporary.shape)), offset + temporary.offset
        else:
            shape = f"{self._view(base)}.shape"
        return _tuple([f"None if 0 in {lists[0]} or 0 in {shape} else {self.of(offset)}", *lists])

    def of(self, term: Term) -> str:
        match term:
            case Binary("min" | "max" as function, left, right):
                a, b = self.of(left), self.of(right)
                return self._named(f"{a} if {a} {'<' if function == 'min' else '>'} {b} else {b}")
            case Binary(symbol, left, right):
                return self._named(f"{self.of(left)} {symbol.replace('/', '//')} {self.of(right)}")
            case Dim(name):
                return self._named(f"dims[{name!r}]")
            case Address(tensor) if tensor in self.temporaries:
                return self.of(self.temporaries[tensor].offset)
            case Address():
                return self._named(f"{self._view(term)}.address")
            case Stride(tensor, axis) if temporary := self.temporaries.get(tensor):
                return self._named(
                    f"{self.of(temporary.strides[axis])} if {self.of(temporary.shape[axis])} > 1 else 0"
                )
            case Stride(tensor, axis):
                view = self._view(Address(tensor))
                return self._named(f"{view}.strides[{axis}] if {view}.shape[{axis}] > 1 else 0")
            case Resident():
                return str(self._resident)
        assert isinstance(term, int), term
        return f"({int(term)})"

    def _view(self, address: Address) -> str:
        key = f"{'metadata' if address.metadata else 'elements'}_{address.tensor.encode().hex()}"
        self._globals[key] = address
        return self._named(f"views[{key}]")

    def _named(self, expression: str) -> str:
        if expression not in self._names:
            name = self._names[expression] = f"t{len(self._names)}"
            self._lines.append(f"{name} = {expression}")
        return self._names[expression]
