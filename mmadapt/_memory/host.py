"""Free host memory on Linux, within the limits of a container or a Slurm job."""

from __future__ import annotations

import mmap
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from mmengine.dist import get_world_size

# For each cgroup version: the limits, the usage, and the prefix of page-cache counters.
# Past memory.high nothing is killed, but the process is throttled almost to a halt.
_CGROUP_V2 = (('memory.max', 'memory.high'), 'memory.current', '')
_CGROUP_V1 = (('memory.limit_in_bytes',), 'memory.usage_in_bytes', 'total_')


def read_proc_table(path: Path) -> dict[str, int]:
    """The numbers in a file such as ``/proc/meminfo`` or ``memory.stat``, in bytes."""
    table = {}
    for line in path.read_text().splitlines():
        name, *value = line.replace(':', ' ').split() or ['']
        if value and value[0].isdigit():
            table[name] = int(value[0]) * (1024 if value[1:] == ['kB'] else 1)
    return table


def read_statm(descriptor: int) -> tuple[int, int]:
    """Resident bytes, and the bytes that count against ``RLIMIT_DATA``."""
    pages = os.pread(descriptor, 256, 0).split()
    return int(pages[1]) * mmap.PAGESIZE, int(pages[5]) * mmap.PAGESIZE


def resident_bytes() -> int:
    with open('/proc/self/statm', 'rb') as file:
        return read_statm(file.fileno())[0]


def private_bytes() -> int:
    """What a forked process holds that it no longer shares with its parent."""
    with suppress(OSError, KeyError):
        return read_proc_table(Path('/proc/self/smaps_rollup'))['Private_Dirty']
    return 0


def free_bytes(root: Path = Path('/')) -> int:
    """What this process and its workers can still allocate, with the page cache reclaimed."""
    available = read_proc_table(root / 'proc/meminfo')['MemAvailable']
    return max(min([available, *_cgroup_headroom(root)]), 0)


def ranks_on_host() -> int:
    """How many ranks share this machine, as torchrun, Open MPI or Slurm says; else all of them."""
    for name in ('LOCAL_WORLD_SIZE', 'OMPI_COMM_WORLD_LOCAL_SIZE', 'SLURM_STEP_TASKS_PER_NODE'):
        if count := re.match(r'\d+', os.environ.get(name, '')):  # Slurm writes 8(x2)
            return min(int(count.group()), get_world_size())
    return get_world_size()


def free_shared_bytes() -> int:
    return shutil.disk_usage('/dev/shm').free


def is_on_disk(folder: str, root: Path = Path('/')) -> bool:
    """Whether it is a folder whose files do not live in memory, as those on a tmpfs do."""
    if not os.path.isdir(folder):
        return False
    device, mounts = os.stat(folder).st_dev, root / 'proc/self/mountinfo'
    in_memory = rf'^\d+ \d+ {os.major(device)}:{os.minor(device)} .* - (tmpfs|ramfs) '.encode()
    return not (mounts.exists() and re.search(in_memory, mounts.read_bytes(), re.MULTILINE))


def cgroup_folders(controller: str, root: Path) -> Iterator[tuple[Path, bool]]:
    """Those that may hold a limit of this process's, and whether each is of version 1."""
    membership = root / 'proc/self/cgroup'
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(':', 2)
        if controllers and controller not in controllers.split(','):
            continue
        # Any ancestor may set the limit, and a container mounts its own group as the top.
        mount, relative = controller if controllers else '', Path(group.lstrip('/'))
        for level in (relative, *relative.parents):
            yield root / 'sys/fs/cgroup' / mount / level, bool(controllers)


def _cgroup_headroom(root: Path) -> Iterator[int]:
    for folder, is_v1 in cgroup_folders('memory', root):
        limits, usage, prefix = _CGROUP_V1 if is_v1 else _CGROUP_V2
        for limit in limits:
            with suppress(OSError, ValueError):  # not mounted here, or a limit of 'max'
                headroom = int((folder / limit).read_text()) - int((folder / usage).read_text())
                stat = read_proc_table(folder / 'memory.stat')
                cache = (stat.get(f'{prefix}{age}_file', 0) for age in ('active', 'inactive'))
                yield headroom + sum(cache)
