"""What a cache folder holds, for ``mmadapt cache info``. It only reads."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from typing import Any

from mmadapt._video.loading.statistics import rates
from mmadapt._video.storage import layout
from mmadapt._video.storage.folder import FolderStore
from mmadapt._video.storage.jobs import Job


def inventory(store: FolderStore) -> dict[str, Any]:
    namespaces = [
        _namespace(store.root, name) for name in sorted(layout.list_namespaces(store.root))
    ]
    jobs = store.peek_jobs()
    runs = [job for job in jobs if not job.is_filler]
    totals: Any = Counter()
    for job in runs:
        totals.update(job.totals)
    limits = [job.max_size for job in [job for job in jobs if job.is_alive()] or jobs[-1:]]
    return dict(
        version=1,
        folder=store.root,
        used_bytes=sum(namespace['bytes'] for namespace in namespaces),
        max_size_bytes=min(limits, default=None),
        records=sum(namespace['records'] for namespace in namespaces),
        proxies=sum(each['records'] for each in namespaces if layout.holds_proxies(each['name'])),
        **rates(totals),
        views=namespaces,
        runs=[_run(job) for job in runs],
    )


def _namespace(root: str, name: str) -> dict[str, Any]:
    records: Counter[int] = Counter()
    size = 0
    for epoch in layout.list_epochs(root, name):
        for entry in layout.list_files(root, name, epoch):
            with suppress(FileNotFoundError):
                size += layout.footprint(entry.stat().st_size)
                records[epoch] += entry.name.endswith(layout.RECORD_SUFFIX)
    return dict(name=name, records=sum(records.values()), bytes=size, epochs=sorted(+records))


def _run(job: Job) -> dict[str, Any]:
    state = 'finished' if job.finished else 'running' if job.is_alive() else 'stopped'
    return dict(
        work_dir=job.work_dir, view=job.namespace, seed=job.seed, state=state, **rates(job.totals)
    )
