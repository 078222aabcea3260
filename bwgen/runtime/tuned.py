"""The schedules that `bwgen tune` has found.

Each is a JSON file of its own, with the format's version in its name, so that concurrent stores, a damaged
file and another version of bwgen cannot lose a different entry.
"""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from bwgen.errors import Error, Span
from bwgen.isa.targets import Target
from bwgen.plan.call import Call
from bwgen.runtime.files import cache_dir, write_whole
from bwgen.spec.problem import Problem

if TYPE_CHECKING:
    from bwgen.spec import Spec

VERSION = 1
_TMA_ALIGNMENT = 16  # more than this depends on the allocator, and does not change what is fastest


def store(spec: Spec, target: Target, card: str, call: Call, schedule: Mapping[str, object]) -> Path:
    key = _key(spec, target, card, call)
    path = _path(key)
    entry = {"version": VERSION, "kernel": spec.name, "key": key, "schedule": dict(schedule)}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, json.dumps(entry, indent=2).encode())
    except OSError as error:
        message = f"the schedule cannot be stored in {path.parent}: {error.strerror}"
        raise Error(
            message, code="cache", fix="set BWGEN_CACHE_DIR to a folder that can be written"
        ) from error
    return path


def lookup(spec: Spec, target: Target, card: str, call: Call) -> dict[str, object] | None:
    try:
        entry = json.loads(_path(_key(spec, target, card, call)).read_bytes())
    except (OSError, ValueError):
        return None
    match entry:
        case {"version": version, "schedule": dict(schedule)} if version == VERSION:
            return {
                key: tuple(value) if isinstance(value, list) else value for key, value in schedule.items()
            }
    return None


def _key(spec: Spec, target: Target, card: str, call: Call) -> dict[str, object]:
    layouts = {tensor.name: call.layout(tensor) for tensor in spec.tensors if tensor.shape}
    return {
        "mathematics": _mathematics(spec.problem),
        "target": target.name,
        "card": card,
        "sms": call.sms,
        "dims": dict(call.dims),
        "layouts": {name: [at.axis, min(at.alignment, _TMA_ALIGNMENT)] for name, at in layouts.items()},
    }


def _path(key: Mapping[str, object]) -> Path:
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
    return cache_dir() / "tuned" / f"{digest[:32]}.v{VERSION}.json"


@lru_cache(maxsize=256)
def _mathematics(problem: Problem) -> str:
    """A digest that the kernel's name, its comments and its example sizes leave alone."""
    seen: dict[int, str] = {}  # expressions are shared, and as trees they could be exponentially larger

    def digest(value: object) -> str:
        if isinstance(value, dict):
            return repr([(key, digest(part)) for key, part in value.items()])
        if isinstance(value, tuple):
            return repr([digest(part) for part in value])
        if not dataclasses.is_dataclass(value):
            return repr(value)
        if id(value) not in seen:
            parts = [getattr(value, field.name) for field in dataclasses.fields(value)]
            digests = [digest(part) for part in parts if not isinstance(part, Span)]
            seen[id(value)] = hashlib.sha256(repr((type(value).__name__, digests)).encode()).hexdigest()
        return seen[id(value)]

    return digest(dataclasses.replace(problem, name=""))
