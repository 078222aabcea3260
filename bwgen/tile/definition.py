"""A kernel that is written in Python."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass, field

from bwgen.isa.targets import Target
from bwgen.signature import Call, Signature
from bwgen.tile.arguments import Arguments
from bwgen.tile.building import Built, build
from bwgen.tile.origin import Origin, caller, locating, misuse
from bwgen.tile.program import Program
from bwgen.tile.tensors import GlobalTensor


@dataclass(frozen=True, eq=False)
class Definition:
    """`bwgen.build`, `bwgen.compile` and `explain` take it where they take a spec."""

    interface: str | os.PathLike[str]
    function: Callable[..., None]
    origin: Origin = field(default_factory=caller, repr=False)

    def __post_init__(self) -> None:
        vars(self)["__module__"] = self.function.__module__

    def __reduce__(self) -> str:
        """It is pickled by name, as a function is."""
        return self.function.__qualname__

    def build(self, signature: Signature, target: Target, call: Call) -> Built:
        arguments = Arguments(signature.tensors, call)
        tensors = {tensor.name: GlobalTensor(tensor, arguments) for tensor in signature.tensors}
        try:
            inspect.signature(self.function).bind(**tensors)
        except TypeError as error:
            message = f"`{self.function.__name__}` does not take the tensors that its interface declares"
            fix = f"give it the parameters {', '.join(tensors)}"
            raise misuse("bad-parameters", message, cause=str(error), fix=fix, at=self.origin) from None
        with locating(self.origin):
            with Program(signature.name, target, arguments).declared() as program:
                self.function(**tensors)
            return build(program)


def kernel(interface: str | os.PathLike[str]) -> Callable[[Callable[..., None]], Definition]:
    """Makes a function a kernel. It is called with a `GlobalTensor` for each tensor of the interface.

    The interface is a spec, as text or a path. It need have no equations; if it has, they are what
    `check` and `bwgen run` judge the kernel by.
    """
    if not isinstance(interface, str | os.PathLike):
        fix = 'write `@tile.kernel("kernel name { dim ...; in ...; out ... }")`'
        raise misuse("bad-value", "a kernel needs an interface", fix=fix, at=caller())
    return lambda function: Definition(interface, function)
