"""What the subcommands share: their options, their exit statuses and their files."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bwgen.diagnostics import suggest
from bwgen.errors import ArgumentError, Error, SpecError
from bwgen.runtime.samples import samples

if TYPE_CHECKING:
    from bwgen.lang import Spec

WRONG, BAD_INPUT = 1, 2

SpecName = Annotated[
    str, typer.Argument(metavar="SPEC", help="A .bwk file, or the name of a sample, such as gemm.")
]
KernelName = Annotated[
    str,
    typer.Argument(
        metavar="SPEC",
        help="A .bwk file, a sample such as gemm, or a tile kernel as FILE.py or FILE.py:NAME.",
    ),
]
Arch = Annotated[str | None, typer.Option("--arch", metavar="ARCH", help="sm_100a, sm_103a or sm_90a.")]
Dims = Annotated[
    list[str] | None,
    typer.Option("--dim", metavar="NAME=SIZE", help="Replace an example size, as in M=4096."),
]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a schedule key, as in tile=128x256x64."),
]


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


def read_dims(dims: list[str] | None) -> dict[str, int]:
    sizes = {}
    for text in (part for option in dims or () for part in option.split(",")):
        name, _, size = text.partition("=")
        try:
            sizes[name.strip()] = int(size)
        except ValueError:
            message = f"`--dim {text}` is not a name and a whole number"
            raise ArgumentError(message, code="bad-size", fix="write it as in `--dim M=4096`") from None
    return sizes


def read_schedule(settings: list[str] | None) -> dict[str, object]:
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
