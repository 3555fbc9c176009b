"""Serving samples from proxies, which outlast epochs, seeds and jobs."""

from __future__ import annotations

import math
from typing import Any

from mmadapt._engine.keyed_loader import SampleKey
from mmadapt._video.cache import SampleCache
from mmadapt._video.loading.statistics import Counters
from mmadapt._video.namespace import Namespace
from mmadapt._video.pipeline import proxy
from mmadapt._video.pipeline.clip_builder import ClipBuilder
from mmadapt._video.pipeline.decoder import Video
from mmadapt._video.pipeline.json_values import digest
from mmadapt._video.policy.budget import Budget
from mmadapt._video.storage import record
from mmadapt._video.storage.formats import Clip
from mmadapt._video.storage.layout import Address, footprint
from mmadapt._video.storage.yuv import YuvStack

# Building a proxy costs ten samples' decodes, so it must not be built only to find no room.
_ROOM_MARGIN = 1.25


def build_cache(namespace: Namespace, budget: Budget, num_workers: int) -> SampleCache:
    """The cache of the namespace's format. The budget's job is told that it reads there."""
    budget.job.use(namespace.name, namespace.family)
    kind = ProxyCache if namespace.format.traits.makes_proxies else SampleCache
    return kind(namespace, budget, Counters(num_workers))


def proxy_shape(builder: ClipBuilder, video: Video) -> tuple[int, ...]:
    """That of the pipeline's first resize, unless it would enlarge the frames."""
    return min(video.shape[:2], builder.shared_shape(video), key=math.prod)


def encode_proxy(builder: ClipBuilder, video: Video, quality: int) -> tuple[list, dict[str, Any]]:
    shape = proxy_shape(builder, video)

    def in_order() -> Any:
        pictures = video.pictures(list(range(video.total_frames)))
        for expected, (number, picture) in enumerate(pictures):
            if number != expected:
                raise ValueError('the frames are out of order')
            yield builder.resized(picture, shape)

    return proxy.encode(video, in_order(), quality)


class ProxyCache(SampleCache):
    """A video whose proxy finds no room is read from its source, with the same random draws."""

    _largest_refused = 0

    def _clips(self, builder: ClipBuilder, key: SampleKey) -> list[Clip]:
        if found := self.provide(builder):
            builder.video = proxy.ProxyVideo(*found.clips[0], builder.stock_may_differ)
        clips = next(builder.make([key]))
        if not all(isinstance(clip.frames, YuvStack) for clip in clips):
            return self._as_if_stored(clips)
        return [clip._replace(frames=clip.frames.rgb()) for clip in clips]  # type: ignore[union-attr]

    def provide(self, builder: ClipBuilder) -> record.Record | None:
        """The video's proxy, which is built now if there is room for it."""
        if not self.budget.job.max_size:
            return None
        number = int(digest([builder.source.location, builder.split.proxy_fingerprint])[:12], 16)
        address = Address(self.namespace.name, 0, number)
        if found := self._find(builder, address):
            return found
        with self.decoding(number):
            # Another process may have built it while this one waited.
            return self._find(builder, address) or self._build(builder, address)

    def _build(self, builder: ClipBuilder, address: Address) -> record.Record | None:
        budget, video = self.budget, builder.video
        budget.refresh(now=True)
        if video is None or not budget.writable:
            return None
        pixels = video.total_frames * math.prod(proxy_shape(builder, video))
        totals = self.counters.totals()
        per_pixel = proxy.TYPICAL_BYTES_PER_PIXEL
        if totals['made']:
            # Each picture of a proxy would take a byte and a half a pixel.
            per_pixel = self.learn_size() * totals['made'] * 1.5 / totals['made_plain_bytes']
        size = footprint(int(pixels * per_pixel) + 1)
        self.learn_size(size)
        wanted = max(int(size * _ROOM_MARGIN), self._largest_refused)
        if not budget.admits_proxy(address.sample) or not budget.make_room(1, wanted, beyond=0):
            return None
        try:
            encoded = encode_proxy(builder, video, self.namespace.format.quality)
        except MemoryError:
            raise
        except Exception as error:
            builder.obstacle = error  # The frames that this sample needs may still be good.
            return None
        builder.decodes += 1
        self.counters.add(made=1, made_plain_bytes=pixels * 3 // 2)
        buffer = self._pack(builder, address, [encoded])
        budget.refresh(now=True)
        budget.make_room(1, footprint(buffer.size), beyond=0)
        if not budget.add(address, buffer):
            self._largest_refused = max(self._largest_refused, footprint(buffer.size))
        return record.unpack(buffer)

    def learn_size(self, estimate: int = 0) -> int:
        totals = self.counters.totals()
        size = totals['record_bytes'] // max(totals['records'], 1) or estimate
        if size:
            self.budget.job.epoch_bytes = size * self.namespace.videos
        return size
