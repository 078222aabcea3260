"""A compiler from ten lines of mathematics to Blackwell and Hopper matrix kernels."""

from __future__ import annotations

import sys
from importlib import import_module
from typing import TYPE_CHECKING

from bwgen.compat.imports import OldModules
from bwgen.errors import (
    ArgumentError,
    DeviceError,
    Error,
    ProgramError,
    ScheduleError,
    SlowPathWarning,
    SpecError,
)

if TYPE_CHECKING:
    from bwgen import formats, sim, tile
    from bwgen.autodiff import grad
    from bwgen.compiler import Compiled, compile
    from bwgen.jit import Kernel, build
    from bwgen.runtime.samples import sample
    from bwgen.serving import compile_in_background

__all__ = [
    "ArgumentError",
    "Compiled",
    "DeviceError",
    "Error",
    "Kernel",
    "ProgramError",
    "ScheduleError",
    "SlowPathWarning",
    "SpecError",
    "build",
    "compile",
    "compile_in_background",
    "formats",
    "grad",
    "sample",
    "sim",
    "tile",
]

sys.meta_path.insert(0, OldModules())

# Imported on first use, so that writing PTX does not pay for NumPy, nor anything for torch.
_HOMES = {
    "Compiled": "compiler",
    "compile": "compiler",
    "compile_in_background": "serving",
    "grad": "autodiff",
    "Kernel": "jit",
    "build": "jit",
    "sample": "runtime.samples",
}
_MODULES = ("formats", "sim", "tile", "spec", "torch")

if not TYPE_CHECKING:

    def __getattr__(name):
        if name in _HOMES:
            return getattr(import_module(f"bwgen.{_HOMES[name]}"), name)
        if name in _MODULES:
            try:
                return import_module(f"bwgen.{name}")
            except ModuleNotFoundError as error:  # so that `hasattr` can ask for torch
                raise AttributeError(str(error)) from error
        if name == "__version__":
            return import_module("importlib.metadata").version("bwgen")
        raise AttributeError(f"module 'bwgen' has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})
