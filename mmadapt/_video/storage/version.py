"""The file that says which rules a folder follows, and tells one folder from another.

It holds the version and a random name. It is apart from the ledger, so that the first release,
which wrote none, still reads the ledger of a folder that it shares.
"""

from __future__ import annotations

import os
import re
import uuid

FOLDER_VERSION = 2
_LINE = re.compile(rb'([0-9]+)(?:\s+(\S+)|\s*$)')


def folder_name(root: str) -> str | None:
    """The folder's name, if it has one. Raises if the folder is a newer one."""
    try:
        with open(f'{root}/version', 'rb', buffering=0) as file:
            line = _LINE.match(file.read(256))
    except (FileNotFoundError, NotADirectoryError):
        return None
    if line and int(line[1]) > FOLDER_VERSION:
        # To the cache, such a folder is a disk which refuses writes.
        raise OSError(
            f'a newer mmadapt manages it: its version is {int(line[1])}, and this one knows '
            f'{FOLDER_VERSION}. Upgrade mmadapt, or give this run another cache_dir'
        )
    return line[2].decode(errors='replace') if line and line[2] else None


def claim(root: str) -> str:
    """The folder's name, which it is given if it has none. Call it under the ledger's lock."""
    if name := folder_name(root):
        return name
    name = uuid.uuid4().hex
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW
    with open(os.open(f'{root}/version', flags, 0o666), 'w') as file:
        file.write(f'{FOLDER_VERSION} {name}\n')
    return name
