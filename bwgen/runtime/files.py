"""Where bwgen keeps files, and how it reads and writes them."""

from __future__ import annotations

import errno
import os
import stat
from pathlib import Path

from bwgen.runtime.notices import notice


def cache_dir() -> Path:
    """Raises OSError if it lies in a home folder that is unknown."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "bwgen")
    folder = Path(os.environ.get("BWGEN_CACHE_DIR") or default)
    try:
        return folder.expanduser()
    except RuntimeError:
        reason = f"the home folder `{folder.parts[0]}` is unknown"
        notice(f"nothing is cached, because {reason}; set BWGEN_CACHE_DIR to another folder")
        raise OSError(errno.ENOENT, reason, str(folder)) from None


def read_entry(name: str) -> bytes | None:
    """An entry of the cache, or None if it is missing, unreadable or no plain file."""
    try:
        path = cache_dir() / name
        return path.read_bytes() if path.is_file() else None  # a pipe would never answer
    except OSError:
        return None


def write_entry(name: str, content: bytes) -> Path:
    path = cache_dir() / name
    path.parent.mkdir(parents=True, exist_ok=True)
    _replace(path, content)
    return path


def write_whole(path: Path, content: bytes) -> None:
    """Write a file that the user named. It follows links, and keeps the file's permissions."""
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        mode = None
    if mode is None or stat.S_ISREG(mode):
        _replace(Path(os.path.realpath(path)), content, mode)
    else:  # a pipe or a device, such as /dev/stdout
        path.write_bytes(content)


def _replace(path: Path, content: bytes, mode: int | None = None) -> None:
    """In one step, so that a reader or a failure finds the old content or the new."""
    draft = path.with_name(f".bwgen-{os.urandom(8).hex()}")
    try:
        draft.write_bytes(content)
        if mode is not None:
            draft.chmod(mode)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
