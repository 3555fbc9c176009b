"""Replacing a method of one object for a short while."""

from __future__ import annotations

from typing import Any

_ABSENT = object()


class Override:
    """Shadows an attribute from construction until ``undo()``, or the end of a ``with`` block."""

    def __init__(self, target: Any, name: str, value: Any) -> None:
        self._attributes = vars(target)
        self._name = name
        self._replaced = self._attributes.get(name, _ABSENT)
        self._attributes[name] = value
        self._active = True

    def undo(self) -> None:
        if not self._active:
            return
        self._active = False
        if self._replaced is _ABSENT:
            self._attributes.pop(self._name, None)
        else:
            self._attributes[self._name] = self._replaced

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self.undo()
