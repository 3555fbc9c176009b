"""What a cache folder holds, for ``mmadapt cache info``. It only reads."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from typing import Any

from mmadapt._video import layout
from mmadapt._video.jobs import Job
from mmadapt._video.ledger import peek_jobs
from mmadapt._video.store import Store
from mmadapt._video.tally import rates


def inventory(store: Store) -> dict[str, Any]:
    views = [_view(store.root, name) for name in sorted(layout.list_views(store.root))]
    jobs = peek_jobs(store.ledger_path)
    runs = [job for job in jobs if not job.is_filler]
    totals: Any = Counter()
    for job in runs:
        totals.update(job.totals)
    limits = [job.max_size for job in [job for job in jobs if job.is_alive()] or jobs[-1:]]
    return dict(
        version=1,
        folder=store.root,
        used_bytes=sum(view['bytes'] for view in views),
        max_size_bytes=min(limits, default=None),
        records=sum(view['records'] for view in views),
        **rates(totals),
        views=views,
        runs=[_run(job) for job in runs],
    )


def _view(root: str, name: str) -> dict[str, Any]:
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
        work_dir=job.work_dir, view=job.view, seed=job.seed, state=state, **rates(job.totals)
    )
