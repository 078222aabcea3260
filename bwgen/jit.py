"""`bwgen.build`, and the kernel that it returns."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import wait
from functools import cache, cached_property, partial
from itertools import islice, product
from math import prod
from numbers import Integral
from typing import TYPE_CHECKING, Any

from bwgen import tuned
from bwgen.compiler import Compiled, Compiler, HandCompiler, compiler_for, elsewhere, find_target
from bwgen.errors import ArgumentError, Source
from bwgen.handwritten import Handwritten, KernelSource, load_kernel
from bwgen.ir.launch import Address
from bwgen.isa.targets import Target
from bwgen.lang import Spec
from bwgen.reference.examples import example_inputs
from bwgen.reference.judge import Verdict, judge
from bwgen.reference.reference import reference
from bwgen.runtime import devices
from bwgen.runtime.arrays.arguments import Arguments, complete, inspect, named
from bwgen.runtime.arrays.leading import unfolded_shape
from bwgen.runtime.arrays.libraries import awaits_gradient, torch_is_deterministic
from bwgen.runtime.arrays.sizes import check_room
from bwgen.runtime.devices import Place
from bwgen.runtime.hosted import host_values
from bwgen.runtime.notices import notice
from bwgen.runtime.recipes import recipe_of
from bwgen.runtime.repeats import Probes, Repeat, bound, probes_for
from bwgen.runtime.resizing import Resizer
from bwgen.serving import Launch, Server
from bwgen.signature import LARGEST_I32, Call

if TYPE_CHECKING:
    from bwgen.runtime.simulated import SimulatedPasses, Simulation
    from bwgen.sim import Report

_MOST_REPEATS = 8192  # distinct shapes; past that a kernel forgets them all
_MOST_KINDS = 16  # of call, by their types, ranks and alignments, that it can resize
_MOST_WARMED = 1 << 16
# What a kernel has learnt of this process and its GPUs, and can learn again.
_LOCAL = frozenset(
    {"place", "compiled", "_compilers", "_follows_torch", "_probes", "_repeats", "_servers", "_warmed"}
)


def build(
    spec: KernelSource,
    arch: str | None = None,
    device: str = "auto",
    schedule: Mapping[str, object] | None = None,
    dims: Mapping[str, int] | None = None,
    *,
    seed: int = 0,
    sms: int | None = None,
) -> Kernel:
    """A kernel from a spec's path or text, or from a function under `@tile.kernel`.

    `arch` defaults to the GPU's, and to sm_100a without a usable one. `device` is "gpu", "sim" or "auto".
    `schedule` overrides the spec's keys, and `dims` its example sizes. In the simulator, `seed` chooses the
    order of events, and `sms` is how many SMs the GPU has.
    """
    return Kernel(
        load_kernel(spec), None if arch is None else find_target(arch), device, schedule, dims, seed, sms
    )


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
        if sms is not None and not (isinstance(sms, Integral) and 0 < sms <= LARGEST_I32):
            fix = f"give a whole number from 1 to {LARGEST_I32:,}"
            raise ArgumentError(f"`sms` cannot be {sms!r}", code="bad-size", fix=fix)
        self.spec, self.device, self.seed = spec, device, _whole_seed(seed)
        self.dims = spec.with_dims(dims)
        self.last_report: Report | None = None
        """What the simulator said of the last call."""
        self._wanted, self._sms = target, sms and int(sms)
        self._schedule = dict(schedule) if isinstance(schedule, Mapping) else schedule
        self._forget()
        _ = self.compiled  # so that `build` raises what a call would

    def _forget(self) -> None:
        self._compilers: dict[Target, Compiler | HandCompiler] = {}
        self._follows_torch = False  # whether its deterministic mode changes the passes of any call so far
        self._probes = Probes()
        self._repeats: dict[tuple[object, ...], Launch] = {}
        self._servers: list[Server] = []  # the newest first
        self._warmed: dict[tuple[object, ...], Compiled] = {}

    def __repr__(self) -> str:
        return f"<Kernel {self.spec.name} {vars(self).get('place', 'on no device yet')}>"

    def __getstate__(self) -> dict[str, Any]:
        """What `build` was given. The spec and the target go as text, so that another version can load it."""
        return _portable(vars(self)) | {
            "spec": self.spec.definition if isinstance(self.spec, Handwritten) else self.spec.source,
            "_wanted": self._wanted and self._wanted.name,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The device is looked for only when it is needed, so a pickle loads on any machine."""
        vars(self).update(_portable(state))
        spec, wanted = state["spec"], state["_wanted"]
        spec = spec.source if isinstance(spec, Spec) else spec  # older pickles hold the objects
        self.spec = Spec(spec) if isinstance(spec, Source) else load_kernel(spec)
        self._wanted = wanted and find_target(str(wanted))
        self._forget()

    def __deepcopy__(self, memo: dict[int, Any]) -> Kernel:
        """The copy shares all that has been compiled."""
        twin = memo[id(self)] = object.__new__(type(self))
        shared = _LOCAL | {"spec", "_wanted"}
        for name, value in vars(self).items():
            setattr(twin, name, value if name in shared else copy.deepcopy(value, memo))
        return twin

    @cached_property
    def place(self) -> Place:
        """Where a call with host arrays runs."""
        return devices.home(self.device, self._wanted)

    @cached_property
    def compiled(self) -> Compiled:
        """The kernel for dense arguments of the example sizes."""
        return self._compile(self.place, Call(self.dims, self._sms_of(self.place)), False)

    @property
    def arch(self) -> str:
        return self.place.target.name

    @property
    def wanted_arch(self) -> str | None:
        """The one that `build` was given."""
        return self._wanted.name if self._wanted else None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Launch, and return the `out` and `inout` tensors. With no arguments, use the example inputs."""
        objects, probes = [*args, *kwargs.values()], self._probes
        key: list[object] = [*kwargs]
        values: list[Any] = []
        if self._follows_torch:
            key.append(torch_is_deterministic())
        try:
            for value in objects:
                probes[type(value)](value, key, values)
            repeat = self._repeats.get(whole := tuple(key))
        except (KeyError, RuntimeError, TypeError):  # a new kind of call, which the full check judges
            pass
        else:
            if repeat or (repeat := self._resized(whole, objects, values)):
                return repeat(objects, values)
        return self._check_and_call(args, kwargs)

    def warm_up(self, /, **dims: int | Iterable[int]) -> list[Compiled]:
        """Compiles, in parallel, the kernels for dense arguments of every combination of these sizes.

        A dim that is not given has its example size.
        """
        choices = [
            [self.spec.with_dims({dim: size})[dim] for size in islice(_each(sizes), _MOST_WARMED + 1)]
            for dim, sizes in dims.items()
        ]
        if prod(map(len, choices)) > _MOST_WARMED:
            message = f"`warm_up` takes at most {_MOST_WARMED:,} combinations of sizes"
            raise ArgumentError(message, code="bad-size", fix="give a range a step")
        place, deterministic, found = self.place, torch_is_deterministic(), {}
        for sizes in product(*choices):
            call = Call(self.dims | dict(zip(dims, sizes, strict=True)), self._sms_of(place))
            compiled = self._compile(place, call, deterministic)
            if compiled not in found:
                found[compiled] = [] if isinstance(self.spec, Handwritten) else elsewhere.start(compiled)
            self._warmed[place.gpu, deterministic, *call.dims.values()] = compiled
        for compiled, jobs in found.items():
            wait(jobs)
            if place.gpu:
                recipe_of(compiled, place.gpu).kernels(compiled)
        return list(found)

    def bind(self, /, *args: Any, **kwargs: Any) -> Callable[[], Any]:
        """A function that repeats this call, on the stream that is current then, into the same outputs."""
        given = self._named(args, kwargs)
        arguments, place, call = self._check(given)
        self._warn_of_gradients(given)
        self._compile(place, call, torch_is_deterministic())
        libraries = {stored.library for stored in arguments.arrays.values()}
        if any(library.immutable for library in libraries):
            return partial(self, **given)
        given |= {name: arguments.arrays[Address(name)].value for name in arguments.allocators}
        if (gpu := place.gpu) and arguments.gpu is not None and len(libraries) == 1:

            @cache
            def in_mode(deterministic: bool) -> Callable[[], Any]:
                compiled = self._compile(place, call, deterministic)
                return bound(gpu, compiled, arguments, self._results(arguments))

            now = in_mode(torch_is_deterministic())
            launch = _Bound((lambda: in_mode(torch_is_deterministic())()) if self._follows_torch else now)
            launch.kernel, launch.given = self, given
            return launch
        return partial(self, **given)

    def example_inputs(self, /, seed: int = 0, **dims: int) -> dict[str, Any]:
        """Valid random inputs, as NumPy arrays. A dim that is not given has its example size."""
        sizes = self.spec.with_dims(self.dims | dims)
        check_room(self.spec.tensors, sizes)
        return example_inputs(self.spec, sizes, _whole_seed(seed))

    def reference(self, /, *args: Any, **kwargs: Any) -> Any:
        """What a call returns, evaluated by NumPy in float64. It changes none of its arguments."""
        arguments = inspect(self.spec, self.dims, self._named(args, kwargs))
        results = reference(self.spec, arguments.dims, host_values(arguments, but="out"))
        tensors = {tensor.name: tensor for tensor in self.spec.tensors}
        return _one_or_all(
            [
                x.reshape(unfolded_shape(tensors[name], x.shape, arguments.folds))
                for name, x in results.items()
            ]
        )

    def check(self, /, *args: Any, **kwargs: Any) -> Verdict:
        """Launch, and judge each element of the results against the reference, as `bwgen run` does."""
        given = self._named(args, kwargs)
        self.spec.require_equations()
        before = inspect(self.spec, self.dims, given)
        sum_bits = self.compiled_for(**given).sum_bits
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
        return self._compile(*self._check(self._named(args, kwargs))[1:], torch_is_deterministic())

    def simulation(self, /, *args: Any, **kwargs: Any) -> Simulation | SimulatedPasses | None:
        """A call with host arrays, ready for the simulator but not run. None if it would launch nothing."""
        from bwgen.runtime.simulated import simulation

        arguments, place, call = self._check(self._named(args, kwargs))
        if arguments.gpu is not None:
            raise ArgumentError("a simulation takes arrays in host memory", code="argument-device")
        return simulation(
            self._compile(place, call, torch_is_deterministic()), call, arguments, arguments.views
        )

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
        self._warn_of_gradients(given)
        compiled = self._compile(place, call, deterministic := torch_is_deterministic())
        if place.gpu and arguments.gpu is not None and (probes := probes_for(arguments, given)):
            repeat = Repeat(place.gpu, compiled, arguments, list(given))
            self._probes.update(probes)
            objects = list(given.values())
            key: list[object] = [name for name in kwargs if name in given]
            values: list[Any] = []
            if self._follows_torch:
                key.append(deterministic)
            for value in objects:
                self._probes[type(value)](value, key, values)
            self._remember(whole := tuple(key), repeat)
            if not isinstance(self.spec, Handwritten) and Resizer.takes(
                self.spec, arguments, [*given], whole
            ):
                server = self._server(place, Resizer(arguments, [*given], whole), repeat)
                if sized := server.resizer.read(whole, objects, values):
                    server.note(compiled, sized)
                    self._servers[:] = server, *self._servers[: _MOST_KINDS - 1]
            del arguments  # with its outputs, since a repeat makes its own
            return repeat(objects, values)
        return self._launch(compiled, place, call, arguments)

    def _server(self, place: Place, resizer: Resizer, first: Repeat) -> Server:
        gpu, warmed = place.gpu, self._warmed
        return Server(
            resizer,
            first,
            lambda call: self._compile(place, call, torch_is_deterministic()),
            lambda dims: warmed.get((gpu, torch_is_deterministic(), *dims.values())) if warmed else None,
        )

    def _resized(self, key: tuple[object, ...], objects: list[Any], values: list[Any]) -> Launch | None:
        """For a call that differs from an earlier one only in its sizes and strides."""
        for server in self._servers:
            if sized := server.resizer.read(key, objects, values):
                return self._remember(key, server.launch_for(sized))
        return None

    def _remember(self, key: tuple[object, ...], repeat: Launch) -> Launch:
        if len(self._repeats) >= _MOST_REPEATS:
            self._repeats.clear()
        self._repeats[key] = repeat
        return repeat

    def _warn_of_gradients(self, given: Mapping[str, Any]) -> None:
        if any(map(awaits_gradient, given.values())):
            notice(
                f"an argument of `{self.spec.name}` requires a gradient, and will get none from a kernel; "
                "use `bwgen.torch.operator`, or call it under `torch.no_grad()`"
            )

    def _launch(self, compiled: Compiled, place: Place, call: Call, arguments: Arguments) -> Any:
        if arguments.gpu is None:
            devices.poison(arguments)
        if place.gpu:
            devices.launch_on_gpu(place.gpu, compiled, arguments)
        else:
            if place.reason:
                notice(f"running in the simulator, because {place.reason}")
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

    def _compile(self, place: Place, call: Call, deterministic: bool) -> Compiled:
        if place.target not in self._compilers:
            self._compilers[place.target] = compiler_for(self.spec, place.target, self._schedule, self.dims)
        compiler = self._compilers[place.target]
        if not isinstance(compiler, Compiler):
            return compiler.compile(call)
        self._follows_torch |= compiler.adds_in_any_order(call)
        return compiler.compile(
            call, partial(tuned.usable, place.gpu.name) if place.gpu else None, deterministic
        )


class _Bound(partial[Any]):
    """A launch on a GPU that is copied as a `partial` of its kernel is: bound to copies of its arrays."""

    kernel: Kernel
    given: dict[str, Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return _bind, (self.kernel, self.given)


def _bind(kernel: Kernel, given: Mapping[str, Any]) -> Callable[[], Any]:
    return kernel.bind(**given)


def _portable(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if name not in _LOCAL}


def _each(sizes: int | Iterable[int]) -> Iterable[int]:
    return sizes if isinstance(sizes, Iterable) else [sizes]


def _whole_seed(seed: object) -> int:
    if not isinstance(seed, Integral):
        raise ArgumentError(f"a seed is a whole number, not {seed!r}", code="bad-seed")
    return int(seed)


def _one_or_all(results: list[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)
