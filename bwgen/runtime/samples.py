"""The specs that are installed with bwgen."""

from __future__ import annotations

from importlib import resources
from pathlib import Path

from bwgen.diagnostics import suggest
from bwgen.errors import SpecError


def samples() -> dict[str, Path]:
    files = (Path(str(file)) for file in resources.files("bwgen.samples").iterdir())
    return {file.stem: file for file in sorted(files) if file.suffix == ".bwk"}


def sample(name: str) -> Path:
    """The file of a sample, such as "gemm"."""
    if (name := str(name)) not in (known := samples()):
        raise SpecError(f"there is no sample `{name}`", code="unreadable", fix=suggest(name, known))
    return known[name]
