"""Lets a module's own code run with some of its parts replaced, while the module stays as it is."""

from __future__ import annotations

from typing import Any


class View:
    """An object's attributes, but for those that are set here."""

    def __init__(self, whole: Any) -> None:
        self._whole = whole

    def __getattr__(self, name: str) -> Any:
        return getattr(self._whole, name)
