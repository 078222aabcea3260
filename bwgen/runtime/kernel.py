"""`bwgen.build`, and the kernel that it returns."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any

from bwgen.compiler import Compiled, Compiler, find_target
from bwgen.errors import ArgumentError, Error
from bwgen.isa.targets import Target
from bwgen.plan.call import Call
from bwgen.plan.launch import Address
from bwgen.runtime import devices, tuned
from bwgen.runtime.arguments import Arguments, complete, inspect, named
from bwgen.runtime.devices import Place
from bwgen.runtime.hosted import host_values
from bwgen.runtime.repeats import Probes, Repeat, bound, probes_for
from bwgen.runtime.sizes import check_room
from bwgen.spec import Spec, load
from bwgen.spec.examples import example_inputs
from bwgen.spec.judge import Verdict, judge
from bwgen.spec.reference import reference

if TYPE_CHECKING:
    from bwgen.runtime.simulated import Simulation
    from bwgen.sim import Report

_MOST_REPEATS = 8192  # distinct shapes; past that a kernel forgets them all


def build(
    spec: str | os.PathLike[str] | Spec,
    arch: str | None = None,
    device: str = "auto",
    schedule: Mapping[str, object] | None = None,
    dims: Mapping[str, int] | None = None,
    *,
    seed: int = 0,
    sms: int | None = None,
) -> Kernel:
    """A kernel from a spec's path or text.

    `arch` defaults to the GPU's, and to sm_100a without a usable one. `device` is "gpu", "sim" or "auto".
    `schedule` overrides the spec's keys, and `dims` its example sizes. In the simulator, `seed` chooses the
    order of events, and `sms` is how many SMs the GPU has.
    """
    return Kernel(load(spec), None if arch is None else find_target(arch), device, schedule, dims, seed, sms)


class Kernel:
    """A spec as a function. It compiles what each call's sizes and layouts need, and keeps that."""

    def __init__(
        self,
        spec: Spec,
        target: Target | None,
        device: str,
        schedule: Mapping[str, object] | None,
        dims: Mapping[str, int] | None,
        seed: int,
        sms: int | None,
    ) -> None:
        if sms is not None and not (isinstance(sms, int) and sms > 0):
            raise ArgumentError(f"`sms` must be a positive whole number, not {sms!r}", code="bad-size")
        self.spec, self.device, self.seed = spec, device, _whole_seed(seed)
        self.dims = spec.with_dims(dims)
        self.place = devices.home(device, target)
        """Where a call with host arrays runs."""
        self.last_report: Report | None = None
        """What the simulator said of the last call."""
        self._wanted, self._sms = target, sms
        self._schedule = dict(schedule) if isinstance(schedule, Mapping) else schedule
        self._compilers: dict[Target, Compiler] = {}
        self._probes = Probes()
        self._repeats: dict[tuple[object, ...], Repeat] = {}
        self.compiled = self._compile(self.place, Call(self.dims, self._sms_of(self.place)))
        """The kernel for dense arguments of the example sizes."""

    def __repr__(self) -> str:
        return f"<Kernel {self.spec.name} {self.place}>"

    @property
    def arch(self) -> str:
        return self.place.target.name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Launch, and return the `out` and `inout` tensors. With no arguments, use the example inputs."""
        objects, probes = [*args, *kwargs.values()], self._probes
        key: list[object] = [*kwargs]
        values: list[Any] = []
        try:
            for value in objects:
                probes[type(value)](value, key, values)
            repeat = self._repeats[tuple(key)]
        except (KeyError, RuntimeError, TypeError):  # a new kind of call, which the full check judges
            pass
        else:
            return repeat(objects, values)
        return self._check_and_call(args, kwargs)

    def bind(self, /, *args: Any, **kwargs: Any) -> Callable[[], Any]:
        """A function that repeats this call, on the stream that is current then, into the same outputs."""
        given = self._named(args, kwargs)
        arguments, place, call = self._check(given)
        compiled, libraries = (
            self._compile(place, call),
            {stored.library for stored in arguments.arrays.values()},
        )
        if any(library.immutable for library in libraries):
            return partial(self, **given)
        if place.gpu and arguments.gpu is not None and len(libraries) == 1:
            return bound(place.gpu, compiled, arguments, self._results(arguments))
        return partial(
            self, **given, **{name: arguments.arrays[Address(name)].value for name in arguments.allocators}
        )

    def example_inputs(self, /, seed: int = 0, **dims: int) -> dict[str, Any]:
        """Valid random inputs, as NumPy arrays. A dim that is not given has its example size."""
        sizes = self.spec.with_dims(self.dims | dims)
        check_room(self.spec.tensors, sizes)
        return example_inputs(self.spec, sizes, _whole_seed(seed))

    def reference(self, /, *args: Any, **kwargs: Any) -> Any:
        """What a call returns, evaluated by NumPy in float64. It changes none of its arguments."""
        arguments = inspect(self.spec, self.dims, self._named(args, kwargs))
        results = reference(self.spec, arguments.dims, host_values(arguments, but="out"))
        return _one_or_all(list(results.values()))

    def check(self, /, *args: Any, **kwargs: Any) -> Verdict:
        """Launch, and judge each element of the results against the reference, as `bwgen run` does."""
        given = self._named(args, kwargs)
        before = inspect(self.spec, self.dims, given)
        sum_bits = self.compiled_for(**given).plan.sum_bits
        inputs, results = host_values(before, but="out"), self(**given)
        names = [tensor.name for tensor in self.spec.tensors if tensor.role != "in"]
        given |= zip(names, results if len(names) > 1 else [results], strict=True)
        outputs = host_values(inspect(self.spec, self.dims, given), but="in")
        return judge(self.spec, before.dims, inputs, outputs, sum_bits=sum_bits)

    def call_for(self, /, *args: Any, **kwargs: Any) -> Call:
        """All that the compiler is told of a call with these arguments."""
        return self._check(self._named(args, kwargs))[2]

    def compiled_for(self, /, *args: Any, **kwargs: Any) -> Compiled:
        """The kernel that a call with these arguments launches."""
        return self._compile(*self._check(self._named(args, kwargs))[1:])

    def simulation(self, /, *args: Any, **kwargs: Any) -> Simulation | None:
        """A call with host arrays, ready for the simulator but not run. None if it would launch nothing."""
        from bwgen.runtime.simulated import simulation

        arguments, place, call = self._check(self._named(args, kwargs))
        if arguments.gpu is not None:
            raise ArgumentError("a simulation takes arrays in host memory", code="argument-device")
        return simulation(self._compile(place, call), call, arguments, arguments.views)

    def _named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return named(self.spec, args, kwargs) if args or kwargs else self.example_inputs()

    def _check(self, given: Mapping[str, Any]) -> tuple[Arguments, Place, Call]:
        arguments = inspect(self.spec, self.dims, given)
        follows_arrays = arguments.gpu is not None and self.device != "sim"
        place = devices.on(arguments.gpu or 0, self._wanted) if follows_arrays else self.place
        complete(self.spec, arguments)
        return arguments, place, arguments.call(self._sms_of(place))

    def _check_and_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = self._named(args, kwargs)
        arguments, place, call = self._check(given)
        compiled = self._compile(place, call)
        if place.gpu and arguments.gpu is not None and (probes := probes_for(arguments, given)):
            repeat = Repeat(place.gpu, compiled, arguments, list(given))
            del arguments  # with its outputs, since a repeat makes its own
            self._probes.update(probes)
            objects = list(given.values())
            key: list[object] = [name for name in kwargs if name in given]
            values: list[Any] = []
            for value in objects:
                self._probes[type(value)](value, key, values)
            if len(self._repeats) >= _MOST_REPEATS:
                self._repeats.clear()
            self._repeats[tuple(key)] = repeat
            return repeat(objects, values)
        return self._launch(compiled, place, call, arguments)

    def _launch(self, compiled: Compiled, place: Place, call: Call, arguments: Arguments) -> Any:
        if arguments.gpu is None:
            devices.poison(arguments)
        if place.gpu:
            devices.launch_on_gpu(place.gpu, compiled, arguments)
        else:
            if place.reason:
                devices.announce(place.reason)
            self.last_report = devices.simulate(compiled, call, arguments, self.seed)
        for address in arguments.written:
            arguments.arrays[address].library.changed(arguments.arrays[address].value)
        return self._results(arguments)

    def _results(self, arguments: Arguments) -> Any:
        results = []
        for tensor in self.spec.tensors:
            if tensor.role != "in":
                value, like = arguments.arrays[Address(tensor.name)].value, arguments.models.get(tensor.name)
                results.append(like.library.result(like.value, value) if like else value)
        return _one_or_all(results)

    def _sms_of(self, place: Place) -> int:
        return place.gpu.sms if place.gpu else self._sms or place.target.sms

    def _compile(self, place: Place, call: Call) -> Compiled:
        if place.target not in self._compilers:
            self._compilers[place.target] = Compiler(self.spec, place.target, self._schedule)
        compiler = self._compilers[place.target]
        if place.gpu and (schedule := tuned.lookup(self.spec, place.target, place.gpu.name, call)):
            with contextlib.suppress(Error):  # another version of bwgen may have stored it
                return compiler.compile(call, schedule)
        return compiler.compile(call)


def _whole_seed(seed: object) -> int:
    if not isinstance(seed, Integral):
        raise ArgumentError(f"a seed is a whole number, not {seed!r}", code="bad-seed")
    return int(seed)


def _one_or_all(results: list[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)
