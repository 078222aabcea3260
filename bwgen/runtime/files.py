"""Where bwgen keeps files, and how it writes them."""

from __future__ import annotations

import os
from pathlib import Path


def cache_dir() -> Path:
    if chosen := os.environ.get("BWGEN_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "bwgen"


def write_whole(path: Path, content: bytes) -> None:
    """Replace a file in one step, so that a reader or a failure finds the old content or the new."""
    if path.exists() and not path.is_file():  # a pipe or a device, such as /dev/stdout
        path.write_bytes(content)
        return
    path = path.resolve()
    draft = path.with_name(f".bwgen-{os.urandom(8).hex()}")
    try:
        draft.write_bytes(content)
        if path.exists():
            draft.chmod(path.stat().st_mode)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
