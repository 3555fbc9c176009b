"""What the log says after each epoch and each validation."""

from __future__ import annotations

from collections import Counter
from logging import Logger
from typing import Any

from mmengine.dist import all_gather_object, get_world_size

from mmadapt._core.sizes import format_bytes
from mmadapt._video.cache import SampleCache
from mmadapt._video.loading.statistics import describe, rates

_LOW_HIT_RATE = 0.1


class Reporter:
    """Reports on one cache, for all ranks together.

    Attributes:
        waited: The seconds that this rank has waited for data.
        totals: All ranks' counts, as of the last report.
    """

    def __init__(self, cache: SampleCache, logger: Logger) -> None:
        self._cache, self._logger = cache, logger
        self._said: set[str] = set()
        self.waited = 0.0
        self.totals: Counter = Counter()

    def report(self, name: str) -> None:
        """Log what has happened since the last report. Every rank has to call it."""
        cache, before = self._cache, self.totals
        mine = {**cache.counters.totals(), 'wait_seconds': self.waited / get_world_size()}
        ranks = all_gather_object((mine, cache.counters.reason()))
        self.totals = Counter()
        for counts, _ in ranks:
            self.totals.update(counts)
        recent: Any = {key: count - before[key] for key, count in self.totals.items()}
        cache.budget.refresh(now=True)
        figures = rates(recent)
        line = describe(figures, cache.budget.used, cache.budget.job.max_size)
        library = next(split for split in cache.namespace.splits if split).backend.library
        if recent['decord_decodes']:
            line += f'; {recent["decord_decodes"]} decodes needed {library}'
        if figures['samples'] and figures['hit_rate'] < _LOW_HIT_RATE:
            line += f'. Few hits, because {self._why_few_hits(recent, first=not before)}'
        self._logger.info(f'Frame cache, {name}: {line}')
        if recent['unshared']:
            self._warn_once(
                'unshared',
                f'{recent["unshared"]} of {recent["samples"]} samples gain nothing from the frame '
                f'cache. For example, {max(reason for _, reason in ranks)}',
            )
        if recent['stock_may_differ']:
            self._warn_once(
                'differ',
                f'{recent["stock_may_differ"]} of {recent["samples"]} videos are of a kind on '
                f'which {library} can return other frames than those asked for: cut without '
                're-encoding, with open GOPs, or with unreliable timestamps. The frame cache '
                "serves the true ones. With match_decord=True it gives stock's, and these videos "
                'gain nothing.',
            )

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            self._logger.warning(message)

    def _why_few_hits(self, recent: dict[str, float], *, first: bool) -> str:
        namespace, budget = self._cache.namespace, self._cache.budget
        job = budget.job
        has_room = 0 < max(job.epoch_bytes, job.val_bytes) <= budget.limit
        if not (first and has_room) and (shortage := budget.shortage()):
            return shortage
        if recent['unshared'] > recent['samples'] / 2:
            return 'most samples gain nothing; see the warning'
        if not any(split.storable for split in namespace.splits if split):
            return 'the frame sampler is random, and only a fixed validation sample is stored'
        if first:
            return 'this is the first pass, which decodes every video'
        if namespace.once:
            room = format_bytes(budget.val_allowance())
            return f'validation takes {format_bytes(job.val_bytes)}, and its share is {room}'
        if not job.epoch_bytes:
            return 'the sampler does not say which rank reads each sample'
        what = 'all proxies take' if job.reads_proxies else 'one epoch of samples takes'
        reason = f'{what} {format_bytes(job.epoch_bytes)}'
        if job.share < 1:
            reason += f', and only {job.share:.0%} of each epoch is read from this folder'
        if budget.others:
            reason += f', and {len(budget.others)} other jobs share the folder'
        return reason
