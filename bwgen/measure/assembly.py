"""Many kernels compiled at once."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

from bwgen.compiler import Compiled


def assemble_all(kernels: Iterable[Callable[[], Compiled]]) -> None:
    """Fill the disk cache. NVRTC, which takes most of the time, runs outside Python's lock."""
    with ThreadPoolExecutor() as pool:
        list(pool.map(_assemble, kernels))


def _assemble(kernel: Callable[[], Compiled]) -> None:
    with contextlib.suppress(Exception):  # it is raised again, and reported, where the kernel is launched
        _ = kernel().cubin
