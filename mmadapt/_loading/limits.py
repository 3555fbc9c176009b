"""The cores and the open files that a rank has for its loader's workers, on Linux."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from mmadapt._memory import host


def cores_of_rank(root: Path = Path('/')) -> float:
    """This rank's share of the cores that its affinity and its cgroup allow."""
    own, ranks = len(os.sched_getaffinity(0)), host.ranks_on_host()
    # Slurm can bind each rank to cores of its own, which it then shares with no other.
    is_own_task = 'LOCAL_WORLD_SIZE' not in os.environ  # torchrun's ranks share one task
    is_bound = is_own_task and own <= int(os.environ.get('SLURM_CPUS_PER_TASK') or 0)
    return min([own if is_bound else own / ranks, *(quota / ranks for quota in _quotas(root))])


def _quotas(root: Path) -> Iterator[float]:
    for folder, is_v1 in host.cgroup_folders('cpu', root):
        names = ('cpu.cfs_quota_us', 'cpu.cfs_period_us') if is_v1 else ('cpu.max',)
        with suppress(OSError, ValueError):  # not mounted here, or a quota of 'max'
            quota, period = (int(n) for name in names for n in (folder / name).read_text().split())
            if quota > 0:
                yield quota / period


def spare_open_files() -> int:
    """How many more files this process may open, once its soft limit is raised."""
    import resource

    return resource.getrlimit(resource.RLIMIT_NOFILE)[1] - len(os.listdir('/proc/self/fd'))
