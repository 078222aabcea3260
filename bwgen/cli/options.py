"""What the subcommands share: their options, their exit statuses and their files."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from bwgen.diagnostics import suggest
from bwgen.errors import ArgumentError, Error, SpecError
from bwgen.runtime.samples import samples

if TYPE_CHECKING:
    from bwgen.lang import Spec

WRONG, BAD_INPUT = 1, 2

SpecName = str
Arch = str | None
Dims = Sequence[str] | None  # the option may be repeated
Settings = Sequence[str] | None
_F = TypeVar("_F", bound=Callable[..., Any])

FILE = click.Path(path_type=Path, readable=False)
dim_option = click.option(
    "--dim", metavar="NAME=SIZE", multiple=True, help="Replace an example size, as in M=4096."
)
_arch_option = click.option("--arch", metavar="ARCH", help="sm_100a, sm_103a or sm_90a.")
_set_option = click.option(
    "--set",
    "settings",
    metavar="KEY=VALUE",
    multiple=True,
    help="Override a schedule key, as in tile=128x256x64.",
)


def kernel_options(function: _F) -> _F:
    """The spec, and what chooses among its kernels."""
    return click.argument("spec")(_arch_option(dim_option(_set_option(function))))


def read_spec(name: str) -> Spec:
    """The file of that name, or else the sample."""
    from bwgen.lang import load

    path = Path(name)
    if _python_file(name):
        fix = "give a .bwk file; `compile`, `run` and `explain` take kernels that are written in Python"
        raise SpecError(
            f"`{name}` is no spec, and this command searches or prints schedules", code="no-schedule", fix=fix
        )
    if not (os.path.exists(name) and not os.path.isdir(name)):
        if name in samples():
            return load(samples()[name])
        if (name.isidentifier() or path.stem in samples()) and not os.path.islink(name):
            fix = suggest(path.stem, samples())
            raise SpecError(f"there is no file or sample `{name}`", code="unreadable", fix=fix)
    return load(path)


def read_kernel(name: str) -> Spec:
    """A spec, or a kernel that a Python file defines on the tile layer."""
    if not (found := _python_file(name)):
        return read_spec(name)
    from bwgen.handwritten import load_python

    return load_python(found[1], found[2] or "")


def _python_file(name: str) -> re.Match[str] | None:
    return re.fullmatch(r"(.*\.py)(?::(\w+))?", name, re.DOTALL)


def read_dims(dims: Dims) -> dict[str, int]:
    sizes = {}
    for text in (part for option in dims or () for part in option.split(",")):
        name, _, size = text.partition("=")
        try:
            sizes[name.strip()] = int(size)
        except ValueError:
            message = f"`--dim {text}` is not a name and a whole number"
            raise ArgumentError(message, code="bad-size", fix="write it as in `--dim M=4096`") from None
    return sizes


def read_schedule(settings: Settings) -> dict[str, object]:
    from bwgen.lang import parse_setting

    return {setting.key: setting.value for setting in map(parse_setting, settings or ())}


def write(path: Path, content: str | bytes, spec: Spec | None = None) -> None:
    """Write a whole file or leave it as it was. It may not be the file that `spec` came from."""
    from bwgen.runtime.files import write_whole

    try:
        sources = [name for name in (spec.files if spec else ()) if os.path.isfile(name)]
        if path.is_file() and any(map(path.samefile, sources)):
            raise Error(f"`{path}` is the spec itself", code="unwritable", fix="choose another file")
        write_whole(path, content.encode() if isinstance(content, str) else content)
    except OSError as error:
        raise Error(f"cannot write `{path}`: {error.strerror}", code="unwritable") from None
