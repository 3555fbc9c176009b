"""A source video: its bytes, and whether a record was made from those bytes."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import cached_property
from typing import Any

from mmengine.fileio import FileClient


class Source:
    """The file that ``opener``, such as a ``DecordInit``, would read for ``filename``."""

    def __init__(self, filename: str, opener: Any) -> None:
        filename = os.fspath(filename)
        adds_suffix = type(opener).__name__ == 'DecordInit' and not os.path.splitext(filename)[1]
        self.path = filename + '.mp4' if adds_suffix else filename
        self._opener = opener
        # Taken before the bytes are read, so a change in between cannot pass for no change.
        self.stamp = ''
        if opener.io_backend == 'disk':
            with suppress(OSError):
                stat = os.stat(self.path)
                # Tools can set mtime back, but not ctime.
                self.stamp = f'{stat.st_ino}-{stat.st_size}-{stat.st_mtime_ns}-{stat.st_ctime_ns}'

    @cached_property
    def data(self) -> bytes:
        return FileClient(self._opener.io_backend, **self._opener.kwargs).get(self.path)

    @cached_property
    def content(self) -> str:
        import xxhash

        return xxhash.xxh3_128_hexdigest(self.data)

    @property
    def location(self) -> str:
        """The same for each job that reads this file, through whichever symbolic links."""
        return os.path.realpath(self.path) if self.stamp else self.path

    def identity(self) -> dict[str, str]:
        return dict(source_stamp=self.stamp, source_xxh3=self.content)

    def made(self, identity: dict[str, str]) -> bool:
        """Whether a record comes from this video, or from a copy of it on another machine."""
        if self.stamp and identity['source_stamp'] == self.stamp:
            return True
        return identity['source_xxh3'] == self.content
