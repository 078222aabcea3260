"""Finds the tuned schedules of format 1, and never changes them.

Their names and their `mathematics` are digests of classes that are gone, so they are found by what they hold
in plain text. docs/tuning.md has the rule.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from bwgen.runtime.files import cache_dir, read_entry, write_entry
from bwgen.runtime.notices import notice

# Past this many files, what they hold is kept in one, so that each process need not read them all.
_MOST_READ = 100
_INDEX = "tuned-v1-index.json"

_DIGITS = 16
_SAMPLES = {  # the start of a sample's digest in format 1, and in format 2
    "2779025613648a71": "e44ac925f5ce528d",  # fast_f32
    "815ddfd904448f10": "714ef0c35ec8c617",  # fp8_blockwise
    "2275fca4dd486d76": "283385dec3c8c5f2",  # fp8_rowwise
    "41e2659320b94ea5": "733814931e6cb37f",  # gemm
    "5d949acee83cd6a7": "cea91b5aa34e4475",  # gemm_pair
    "bbcb7ac7e9170175": "f3b5da207da42a0e",  # int8
    "1cd99ecf1b01c356": "55de2089e443bb6d",  # linear_gelu
    "1a2072634530e6b5": "820e2460db6d0b60",  # moe
    "81f79256fed3fa03": "b07c1721fdc4f32f",  # mxfp8
    "dad6dc6c5390091a": "9b06d5a17bf37cca",  # nvfp4
    "33f5dca4051e494c": "c0a88a0d6b9c2c7a",  # residual_norm
    "c8b679d4a3847324": "99403ecd1f38438c",  # sparse
    "5f81c9bcf9b788d7": "d1ca50add4b345f7",  # swiglu
    "3b88497b0103039c": "f07312f9c709bcdc",  # swiglu_interleaved
    "5955ebf85537146d": "5aeb604c87a100b7",  # weight_grad
}


class _File(NamedTuple):
    name: str  # in the cache
    kernel: str
    mathematics: str
    call: str  # a digest of the rest of its key


def file_for(kernel: str, key: Mapping[str, object]) -> str | None:
    """The name in the cache of the file that serves this kernel, given its key in format 2."""
    try:
        folder = cache_dir() / "tuned"
        files = _by_call(folder, folder.stat().st_mtime_ns).get(_call_digest(key), [])
    except OSError:
        return None
    mathematics = str(key["mathematics"])[:_DIGITS]
    for file in files:
        if _SAMPLES.get(file.mathematics) == mathematics:
            return file.name
    unknown = [file for file in files if file.mathematics not in _SAMPLES]
    if named := [file.name for file in unknown if file.kernel == kernel]:
        return max(named, key=_written_at)  # the spec was edited and tuned again
    for file in unknown:
        notice(
            f"the schedule in {cache_dir() / file.name} is not used for `{kernel}`, because an earlier "
            f"version stored it for `{file.kernel}`; if they are the same mathematics, tune again"
        )
    return None


def _call_digest(key: Mapping[str, object]) -> str:
    rest = {name: value for name, value in key.items() if name != "mathematics"}
    return hashlib.sha256(json.dumps(rest, sort_keys=True).encode()).hexdigest()[:_DIGITS]


def _written_at(name: str) -> int:
    try:
        return (cache_dir() / name).stat().st_mtime_ns
    except OSError:
        return 0


@lru_cache(maxsize=1)
def _by_call(folder: Path, changed_at: int) -> dict[str, list[_File]]:
    """`changed_at` is the folder's, so that it is listed again when a file comes or goes."""
    names = sorted(f"tuned/{name}" for name in os.listdir(folder) if name.endswith(".v1.json"))
    indexed = _read_index() if len(names) > _MOST_READ else {}
    files = [file for name in names if (file := indexed.get(name) or _read(name))]
    if sum(file.name not in indexed for file in files) > _MOST_READ:
        with contextlib.suppress(OSError):  # a cache that cannot be written costs only time
            write_entry(_INDEX, json.dumps(files).encode())
    by_call: dict[str, list[_File]] = {}
    for file in files:
        by_call.setdefault(file.call, []).append(file)
    return by_call


def _read_index() -> dict[str, _File]:
    """It cannot go stale, since a file's name is a digest of its key."""
    try:
        files = [_File(*map(str, row)) for row in json.loads(read_entry(_INDEX) or b"[]")]
    except (ValueError, TypeError, RecursionError):
        return {}
    return {file.name: file for file in files}


def _read(name: str) -> _File | None:
    if (content := read_entry(name)) is None:
        return None
    with contextlib.suppress(ValueError, RecursionError):
        match json.loads(content):
            case {"kernel": str(kernel), "key": {"mathematics": str(mathematics)} as key}:
                return _File(name, kernel, mathematics[:_DIGITS], _call_digest(key))
    notice(
        f"the schedule in {cache_dir() / name} is not used, because it is damaged; tune again, or delete it"
    )
    return None
