"""A kernel's source to a cubin, which takes neither a GPU nor a CUDA toolkit."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from bwgen.errors import DeviceError
from bwgen.isa.targets import Target
from bwgen.runtime.files import read_entry, write_entry

_DIGEST_BYTES = hashlib.sha256().digest_size


@dataclass(frozen=True, slots=True)
class Assembled:
    cubin: bytes
    log: str
    registers: int  # of one thread
    spill_bytes: int  # stores and loads
    notes: tuple[str, ...]  # warnings, and what ptxas says that it serialised or ignored


def assemble(source: str, target: Target) -> Assembled:
    """Run NVRTC, whatever the cache holds."""
    nvrtc, _ = _library()
    options = _options(target)
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0").decode()
        if status:
            raise DeviceError(
                f"NVRTC could not assemble the kernel for {target}", code="nvrtc", cause=log.strip()
            )
        cubin = _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return Assembled(
        cubin,
        log,
        registers=max(map(int, re.findall(r"Used (\d+) registers", log)), default=0),
        spill_bytes=sum(map(int, re.findall(r"(\d+) bytes spill", log))),
        notes=tuple(
            line for line in log.splitlines() if re.search(r"warning|Performance Loss|\(C\d+\)", line)
        ),
    )


def cubin_of(source: str, target: Target, inspect: Callable[[Assembled], None] | None = None) -> bytes:
    """The cubin from the disk cache. An entry starts with its digest, and one that fails it is rebuilt."""
    key = hashlib.sha256(repr((_library()[1], _options(target), source)).encode()).hexdigest()
    name = f"cubins/{key}"
    entry = read_entry(name) or b""
    digest, cubin = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    if hashlib.sha256(cubin).digest() != digest:
        cubin = (assembled := assemble(source, target)).cubin
        if inspect:
            inspect(assembled)
        with contextlib.suppress(OSError):  # a cache that cannot be written costs only time
            write_entry(name, hashlib.sha256(cubin).digest() + cubin)
    return cubin


def _options(target: Target) -> list[bytes]:
    # NVRTC's own cache would start the driver, and gives no log for a hit.
    return [f"--gpu-architecture={target.name}".encode(), b"-minimal", b"--no-cache", b"--ptxas-options=-v"]


def _fetch(program: Any, size_of: Any, read: Any) -> bytes:
    content = bytearray(size_of(program)[1])
    read(program, content)
    return bytes(content)


@cache
def _library() -> tuple[Any, tuple[int, ...]]:
    """The bindings, and what tells this NVRTC from another: its version, and its size for the patch level."""
    try:
        from cuda.bindings import nvrtc
        from cuda.pathfinder import load_nvidia_dynamic_lib

        _, major, minor = nvrtc.nvrtcVersion()
        return nvrtc, (major, minor, os.path.getsize(load_nvidia_dynamic_lib("nvrtc").abs_path or ""))
    except (ImportError, OSError, RuntimeError) as error:
        raise DeviceError(
            "making a cubin needs NVRTC, which is not installed",
            code="no-nvrtc",
            cause=str(error).partition("\n")[0],
            fix="on Linux, `pip install cuda-bindings nvidia-cuda-nvrtc`; PTX and the simulator need neither",
        ) from error
