"""Serving a sample from its record, or else from a decode that also serves the coming epochs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np

from mmadapt._engine.keyed_loader import SampleKey
from mmadapt._video.interception import Interceptor
from mmadapt._video.loading.statistics import Counters
from mmadapt._video.namespace import Namespace
from mmadapt._video.pipeline.clip_builder import ClipBuilder, first_line
from mmadapt._video.pipeline.decoder import UnsharedVideoError
from mmadapt._video.policy.budget import Budget
from mmadapt._video.policy.compression import compression_pays
from mmadapt._video.storage import formats, record
from mmadapt._video.storage.formats import Clip, Codec
from mmadapt._video.storage.layout import Address, footprint

# Crops vary in size, so it takes several to estimate a record's.
_SIZE_DRAWS = 12


class SampleCache:
    """The samples of one namespace, in one process of a job."""

    def __init__(self, namespace: Namespace, budget: Budget, counters: Counters) -> None:
        self.namespace, self.budget, self.counters = namespace, budget, counters

    def sample(self, key: SampleKey) -> Any:
        """What the dataset gives for this key."""
        split, index = self.namespace.locate(key)
        if split is None:
            return self.namespace.dataset[key.sample]
        interceptor = Interceptor(self.namespace, split, key, index, self._serve)
        sample = interceptor.read()
        if not interceptor.served:
            self.counters.add(samples=1, decodes=1)
            name = type(split.dataset).__name__
            self.counters.add_unshared(f'{name} changes its transforms, or calls them one by one')
        return sample

    def _serve(self, builder: ClipBuilder, key: SampleKey) -> list[Clip]:
        clips = self._clips(builder, key)
        self.counters.add(
            samples=1,
            hits=not builder.decodes,
            decodes=builder.decodes,
            decord_decodes=builder.slow_decodes,
            stock_may_differ=builder.stock_may_differ and not key.repeat,
        )
        if error := builder.obstacle:
            reason = error if isinstance(error, UnsharedVideoError) else first_line(error)
            self.counters.add_unshared(f'{builder.source.path}: {reason}')
        return clips

    def _clips(self, builder: ClipBuilder, key: SampleKey) -> list[Clip]:
        """The sample's clips, in RGB. They never depend on what the folder holds."""
        namespace, budget = self.namespace, self.budget
        stored = SampleKey(key.sample, 0) if namespace.once and key.repeat >= 0 else key
        if stored.repeat or not builder.split.storable or not budget.job.max_size:
            return self._as_if_stored(next(builder.make([key])))
        if not namespace.once:
            budget.job.progress = stored.epoch
        clips = self._load(builder, stored)
        if clips is None:
            with self.decoding(stored.sample):
                # Another job may have made it while this one waited.
                clips = self._load(builder, stored) or self._make_and_store(builder, stored)
        if not namespace.once:
            self.learn_size()
            budget.refresh()
            budget.release(self.address(stored))
        return clips

    def _as_if_stored(self, clips: list[Clip]) -> list[Clip]:
        """A fresh sample takes the road of a stored one, so that a hit cannot differ from it."""
        format = self.namespace.format
        encoded = [formats.encode(clip, format.traits.codecs[0], format.quality) for clip in clips]
        fresh = record.unpack(record.pack(encoded, {}))
        assert fresh is not None
        return [formats.decode(*clip) for clip in fresh.clips]

    def decoding(self, number: int) -> Any:
        budget = self.budget
        if not budget.writable:
            return nullcontext()
        return budget.store.decoding(self.namespace.name, number)

    def address(self, key: SampleKey) -> Address:
        return Address(self.namespace.name, key.epoch, key.sample)

    def has(self, key: SampleKey) -> bool:
        return self.budget.store.has(self.address(key))

    def find(self, builder: ClipBuilder, key: SampleKey) -> record.Record | None:
        return self._find(builder, self.address(key), annotation=builder.annotation)

    def _find(self, builder: ClipBuilder, address: Address, **more: str) -> record.Record | None:
        """The record, if it is intact and made for this address from the video as it is now."""
        buffer = self.budget.store.read(address)
        if buffer is None:
            return None
        found = record.unpack(buffer)
        expected = dict(more, key='/'.join(map(str, address))).items()
        if found and expected <= found.identity.items() and builder.source.made(found.identity):
            self.counters.add(records=1, record_bytes=footprint(buffer.size))
            builder.stock_may_differ = found.identity['stock_may_differ']
            return found
        self.budget.discard(address, damaged=found is None)
        return None

    def _pack(self, builder: ClipBuilder, address: Address, encoded: list, **more: str) -> Any:
        identity: dict[str, Any] = dict(more, key='/'.join(map(str, address)))
        identity.update(builder.source.identity(), stock_may_differ=builder.stock_may_differ)
        buffer = record.pack(encoded, identity)
        self.counters.add(records=1, record_bytes=footprint(buffer.size))
        return buffer

    def _load(self, builder: ClipBuilder, key: SampleKey) -> list[Clip] | None:
        found = self.find(builder, key)
        try:
            return [formats.decode(*clip) for clip in found.clips] if found else None
        except ValueError:
            self.budget.discard(self.address(key), damaged=False)
            return None

    def pack(
        self, builder: ClipBuilder, key: SampleKey, clips: list[Clip], codec: Codec
    ) -> np.ndarray:
        self.counters.add(made=1, made_plain_bytes=sum(clip.plain_bytes for clip in clips))
        encoded = [formats.encode(clip, codec, self.namespace.format.quality) for clip in clips]
        return self._pack(builder, self.address(key), encoded, annotation=builder.annotation)

    def store(
        self, builder: ClipBuilder, keys: list[SampleKey], made: Iterator[list[Clip]], codec: Codec
    ) -> None:
        """Add what ``builder.make`` gives for these keys, for as long as there is room."""
        for key, clips in zip(keys, made):
            if not self.budget.add(self.address(key), self.pack(builder, key, clips, codec)):
                break

    def plan(self, builder: ClipBuilder, key: SampleKey) -> tuple[Codec, int]:
        """The codec for the sample's records, and the size to expect, or 0. The job is told."""
        namespace, budget, totals = self.namespace, self.budget, self.counters.totals()
        codecs = namespace.format.traits.codecs
        video = builder.video
        if video is None:
            return codecs[0], self.learn_size()
        if totals['made'] >= _SIZE_DRAWS:
            plain = totals['made_plain_bytes'] // totals['made']
        else:
            draws = (SampleKey(key.sample, epoch) for epoch in range(_SIZE_DRAWS))
            plain = sum(builder.plain_bytes(video, draw) for draw in draws) // _SIZE_DRAWS
        all_plain = footprint(plain + 1) * namespace.size
        if namespace.once:
            tight = all_plain * budget.job.share > budget.val_allowance()
        else:
            visits, pixels = len(budget.visits.after(key)) + 1, math.prod(video.shape[:2])
            epochs = budget.epochs(all_plain)
            tight = compression_pays(epochs, visits, plain, video.total_frames, pixels)
        codec = codecs[-1] if tight else codecs[0]
        return codec, self.learn_size(footprint(int(plain / codec.typical_ratio) + 1))

    def learn_size(self, estimate: int = 0) -> int:
        """The mean size of a record, or the estimate while there are few. The job is told."""
        totals, job = self.counters.totals(), self.budget.job
        size = totals['record_bytes'] // max(totals['records'], 1)
        if estimate and totals['records'] < _SIZE_DRAWS:
            size = estimate
        if size and self.namespace.once:
            job.val_bytes = int(size * self.namespace.size * job.share)
        elif size:
            job.epoch_bytes = size * self.namespace.size
        return size

    def make_once(self, builder: ClipBuilder, key: SampleKey) -> list[Clip]:
        """Make a validation sample, and store it if it is within validation's share."""
        budget = self.budget
        clips = next(builder.make([key]))
        if budget.writable:
            budget.refresh(now=True)
            codec, _ = self.plan(builder, key)
            if budget.admits_val(key.sample) or not budget.job.val_bytes:
                buffer = self.pack(builder, key, clips, codec)
                if budget.make_room(1, footprint(buffer.size), beyond=0):
                    budget.add(self.address(key), buffer)
        return clips

    def _make_and_store(self, builder: ClipBuilder, key: SampleKey) -> list[Clip]:
        budget = self.budget
        if self.namespace.once:
            return self._as_if_stored(self.make_once(builder, key))
        budget.refresh(now=True)
        if not budget.writable:
            return self._as_if_stored(next(builder.make([key])))
        codec, size = self.plan(builder, key)
        later = self._coming_keys(builder, key, size) if builder.video else []
        made = builder.make([key, *later])
        clips = next(made)
        budget.refresh(now=True)
        keep = budget.holds_whole_run() or budget.is_awaited(self.address(key))
        if keep or self.counters.totals()['records'] < _SIZE_DRAWS:
            buffer = self.pack(builder, key, clips, codec)
            self.learn_size(size)
            if keep or budget.holds_whole_run():
                budget.add(self.address(key), buffer)
        self.store(builder, later, made, codec)
        return self._as_if_stored(clips)

    def _coming_keys(self, builder: ClipBuilder, key: SampleKey, size: int) -> list[SampleKey]:
        """The later keys that this decode should serve too, and that there is room for."""
        budget = self.budget
        epochs = budget.visits.to_serve(key, budget.epochs(), budget.window())
        keys = self.missing(builder, key.sample, epochs)
        room = budget.make_room(len(keys), size)
        # The other workers free a few more records while this one decodes.
        return keys[: 2 * room]

    def missing(self, builder: ClipBuilder, sample: int, epochs: Iterable[int]) -> list[SampleKey]:
        """The sample's keys for these epochs, up to the first with a good record."""
        keys = []
        for epoch in epochs:
            key = SampleKey(sample, epoch)
            if self.has(key) and self.find(builder, key):
                break
            keys.append(key)
        return keys
