"""Makes the modules of earlier versions importable, for programs and for pickles.

`import bwgen` installs the finder, so this imports only what is quick to load.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import cache, partial
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


def _each(old: str, new: str, names: str) -> dict[str, tuple[str, ...]]:
    return {f"{old}.{name}": (f"{new}.{name}",) for name in names.split()}


# Each old module, and those that hold its contents now. A module that still exists is left alone.
MOVED: dict[str, tuple[str, ...]] = {
    "plan": (),
    "plan.call": ("signature",),
    "plan.launch": ("ir.launch",),
    "plan.method": ("kernels.gemm.mma_config",),
    **_each("plan", "kernels.gemm", "choose cost heuristics schedule summary"),
    "runtime.kernel": ("jit",),
    "runtime.tuned": ("tuned",),
    **_each("runtime", "runtime.arrays", "arguments dlpack libraries sizes storage views"),
    **_each("runtime", "runtime.cuda", "driver graphs modules nvrtc pools workspace"),
    "spec": ("lang",),
    "spec.limits": ("lang.limits", "signature"),
    "spec.problem": ("fuse.problem", "signature", "lang.settings"),
    "spec.terms": ("lang.terms", "signature"),
    **_each("spec", "fuse", "analysis axes lowerable"),
    **_each("spec", "lang", "check declarations expressions factors folding ranges refusal settings syntax"),
    **_each("spec", "reference", "bounds examples judge numbers reference"),
}
_PACKAGES = ("plan", "spec")
_RENAMED = {"plan.call": {"Layout": "MemoryLayout"}, "plan.method": {"choose_method": "choose_mma"}}

# The first release pickled a kernel with all that it had compiled, which is now thrown away. Such a pickle
# names `_FIRST_PICKLED` before any of these, and from then on a class that they lack is a Relic.
_FIRST_PICKLED = "spec.check"
_PICKLED = {
    "ir": "builder ops values",
    "isa": "bits descriptors mma",
    "kernel": "program",
    "plan": "choose cluster epilogue geometry launch memory method operands pipelines plan roles schedule "
    "shared work",
    "spec": "check problem terms",
}


class _RelicType(type):
    def __getattr__(cls, name: str) -> Any:
        if not name.isupper():
            raise AttributeError(name)
        return cls(name)  # a member of an enumeration


class Relic(metaclass=_RelicType):
    """Takes the place, in a pickle, of an object whose class is gone."""

    fields: Any  # of a class with slots; any other's are attributes

    def __init__(self, *value: object) -> None:
        self.fields = value

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {"fields": state})


class OldModules:
    """A finder for `sys.meta_path`, and the loader of what it finds."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        package, _, old = name.partition(".")
        if package != "bwgen" or old not in MOVED:
            return None
        present = PathFinder.find_spec(name, path)
        if present and present.origin:  # it has none if only a `__pycache__` was left behind
            return None
        return ModuleSpec(name, self, is_package=old in _PACKAGES)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        old = module.__name__.removeprefix("bwgen.")
        homes = [import_module(f"bwgen.{home}") for home in MOVED[old]]
        if len(homes) == 1 and old not in (*_PACKAGES, *_RENAMED):
            sys.modules[module.__name__] = homes[0]
        else:
            contents = {name: value for home in reversed(homes) for name, value in _contents(home).items()}
            vars(module).update(
                contents, **{was: contents[now] for was, now in _RENAMED.get(old, {}).items()}
            )
        if old == _FIRST_PICKLED:
            _admit_relics()


def _contents(module: ModuleType) -> dict[str, object]:
    """A package's own modules are left out, since their old forms are in `MOVED`."""
    items = vars(module).items()
    return {name: value for name, value in items if name[:2] != "__" and not isinstance(value, ModuleType)}


def _admit_relics() -> None:
    for name in (f"bwgen.{package}.{each}" for package, names in _PICKLED.items() for each in names.split()):
        try:
            module = import_module(name)
        except ModuleNotFoundError:
            module = sys.modules[name] = ModuleType(name)
        vars(module).setdefault("__getattr__", partial(_relic_class, name))


@cache
def _relic_class(module: str, name: str) -> type:
    if not name[:1].isupper():
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return _RelicType(name, (Relic,), {"__module__": module})
