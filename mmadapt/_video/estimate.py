"""What each format would take and gain, from timing a few of the user's own videos."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from statistics import mean
from typing import Any, NamedTuple

import numpy as np
from mmengine.logging import MMLogger
from torch.utils.data import DataLoader

from mmadapt._core.sizes import format_bytes
from mmadapt._engine.isolation import Reading, isolated
from mmadapt._engine.keyed_loader import SampleKey
from mmadapt._loading.allocator import keep_freed_memory
from mmadapt._state.rng import preserve_rng
from mmadapt._video.namespace import Namespace
from mmadapt._video.options import can_encode_proxies
from mmadapt._video.pipeline.clip_builder import ClipBuilder, first_line
from mmadapt._video.pipeline.proxy import ProxyVideo
from mmadapt._video.policy.windows import phase, window_in_run
from mmadapt._video.proxies import encode_proxy
from mmadapt._video.storage import formats
from mmadapt._video.storage.formats import FORMATS, Codec, Format
from mmadapt._video.storage.layout import footprint

_MAX_VIDEOS = 12
_DRAWS = 2
_WINDOW = 8
# A longer video's proxy would take minutes to build.
_MAX_PROXY_FRAMES = 2000
# Sending a sample from a worker, and the cache's bookkeeping. Neither is timed here.
_SECONDS_PER_SAMPLE, _SECONDS_PER_BYTE = 1e-3, 0.6e-9


class Forecast(NamedTuple):
    """Plain values for JSON, and the same as lines of text."""

    data: dict[str, Any]
    lines: list[str]


class Timings(NamedTuple):
    """What several videos took, and why others have no timings."""

    videos: list[dict[str, float]]
    failures: list[str]


def time_formats(namespace: Namespace, seconds: float, loader: DataLoader) -> Timings:
    """Time some of the namespace's videos.

    Args:
        namespace: The training samples, with the quality that the lossy formats are to have.
        seconds: No further video is begun after this long.
        loader: The run's own, over the namespace's data set.
    """
    work = partial(_time_videos, namespace, seconds, os.getpid())
    with preserve_rng():
        return Timings(*isolated(work, loader, MMLogger.get_current_instance()))


def compare_formats(
    namespace: Namespace, timed: Timings, *, max_size: int | None, epochs: float
) -> Forecast:
    """Work out the whole run from a few videos.

    Args:
        max_size: The budget. None stands for as much as the videos themselves take.
        epochs: How many times the run reads each sample from one folder.
    """
    timings, failures = timed
    if not timings:
        return no_forecast(failures[0])
    names = {name for each in timings for name in each}
    costs = {name: mean(each[name] for each in timings if name in each) for name in names}
    sources = int(costs['source_bytes'] * namespace.videos)
    budget = sources if max_size is None else max_size
    rows = {}
    for name, traits in FORMATS.items():
        if not traits.makes_proxies:
            each = (
                _records(costs, name, codec, namespace, budget, epochs) for codec in traits.codecs
            )
            rows[name] = min(each, key=lambda row: row['seconds'])
        elif f'{name}_bytes' in costs:
            rows[name] = _proxies(costs, name, namespace, budget, epochs)
    sending = _SECONDS_PER_SAMPLE + _SECONDS_PER_BYTE * costs['sample_bytes']
    for name, row in rows.items():
        row['gain'] = (costs['stock'] + sending) / (row.pop('seconds') + sending)
        row['psnr_db'] = None if FORMATS[name].is_exact else _decibels(costs[f'{name}_error'])
    data = dict(
        videos=namespace.videos,
        videos_timed=len(timings),
        videos_without_gain=failures,
        source_bytes=sources,
        max_size_bytes=budget,
        epochs=epochs,
        stock_seconds_per_sample=costs['stock'] + sending,
        formats=rows,
    )
    return Forecast(data, _describe(data, assumed=max_size is None))


def no_forecast(reason: str) -> Forecast:
    line = f'The frame cache has no estimate of its gain: {reason}.'
    return Forecast(dict(formats={}, reason=reason), [line])


def _records(
    costs: dict[str, float],
    name: str,
    codec: Codec,
    namespace: Namespace,
    budget: int,
    epochs: float,
) -> dict[str, Any]:
    record_bytes = costs[f'{name}_{codec.value}_bytes']
    epoch_bytes = record_bytes * namespace.size
    window = window_in_run(budget / epoch_bytes, epochs)
    decodes = 1 / epochs if window == epochs else (1 + (epochs - 1) / window) / epochs
    # A decode for more epochs reads more of the video, and soon all of it.
    growth = min(1.0, math.log(max(window, 1)) / math.log(_WINDOW))
    one, many = (costs[f'{name}_decode_{n}'] for n in (1, _WINDOW))
    return dict(
        bytes_per_item=int(record_bytes),
        bytes_used=int(min(budget, epoch_bytes * epochs)),
        bytes_per_epoch=int(epoch_bytes),
        hit_rate=1 - decodes,
        seconds=decodes * (one + (many - one) * growth) + costs[f'{name}_{codec.value}_record'],
    )


def _proxies(
    costs: dict[str, float], name: str, namespace: Namespace, budget: int, epochs: float
) -> dict[str, Any]:
    total = costs[f'{name}_bytes'] * namespace.videos
    fitting, builds = min(1.0, budget / total), namespace.videos / namespace.size / epochs
    with_proxy = costs[f'{name}_read'] + costs[f'{name}_build'] * builds
    return dict(
        bytes_per_item=int(costs[f'{name}_bytes']),
        bytes_used=int(min(budget, total)),
        bytes_for_all=int(total),
        hit_rate=fitting * (1 - builds),
        seconds=fitting * with_proxy + (1 - fitting) * costs['unstored'],
    )


def _decibels(squared_error: float) -> float:
    return 10 * math.log10(255**2 / max(squared_error, 1e-3))


def _describe(data: dict[str, Any], *, assumed: bool) -> list[str]:
    budget = format_bytes(data['max_size_bytes']) + ", the videos' own size" * assumed
    lines = [
        f'Frame cache, estimated from {data["videos_timed"]} of {data["videos"]} videos, '
        f'for {data["epochs"]:.0f} reads of each within {budget}:'
    ]
    for name, row in data['formats'].items():
        if FORMATS[name].makes_proxies:
            space = f'{format_bytes(row["bytes_for_all"])} for all proxies'
        else:
            space = f'{format_bytes(row["bytes_per_epoch"])} an epoch'
        fidelity = 'exact' if row['psnr_db'] is None else f'{row["psnr_db"]:.0f} dB'
        gain = row['gain']
        cpu = f'{gain:.1f}x less' if gain >= 1 else f'{1 / gain:.1f}x more'
        lines.append(
            f'  format={name!r}: {cpu} CPU than stock, '
            f'{row["hit_rate"]:.0%} hits, {space}, {fidelity}'
        )
    for name in (name for name in FORMATS if name not in data['formats']):
        lines.append(f'  format={name!r}: not timed, since the videos are long or PyAV lacks x264')
    lines += [f'  Left out, since it gains nothing: {each}' for each in data['videos_without_gain']]
    return lines


def _time_videos(
    namespace: Namespace, seconds: float, parent: int, reading: Reading
) -> tuple[list[dict[str, float]], list[str]]:
    """The timings of several videos, and why others have none."""
    if os.getpid() != parent:
        keep_freed_memory()  # as a worker does
    of_records = [
        replace(namespace, format=Format(name, namespace.format.quality))
        for name, traits in FORMATS.items()
        if not traits.makes_proxies
    ]
    timings, failures = [], []
    deadline = time.monotonic() + seconds
    for sample in dict.fromkeys(int(phase(at) * namespace.size) for at in range(_MAX_VIDEOS)):
        reading(sample)
        if builder := namespace.builder(SampleKey(sample, 0)):
            try:
                timings.append(_time_video(of_records, sample))
            except Exception as error:
                failures.append(f'{builder.source.path}: {first_line(error)}')
        if time.monotonic() > deadline and (timings or failures):
            break
    return timings, failures or ([] if timings else ['no sample that was tried is cached'])


def _timed(action: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    start = time.process_time()
    result = action(*arguments)
    return time.process_time() - start, result


def _time_video(of_records: list[Namespace], sample: int) -> dict[str, float]:
    plain = of_records[0]
    keys = [SampleKey(sample, epoch) for epoch in range(_WINDOW)]
    builder, quality = _builder(plain, keys[0]), plain.format.quality
    if (video := builder.video) is None:
        raise builder.obstacle  # type: ignore[misc]
    costs: dict[str, float] = dict(source_bytes=len(builder.source.data))
    costs['sample_bytes'] = builder.plain_bytes(video, keys[0], finished=True)
    exact: list = []
    for namespace in of_records:
        name, traits = namespace.format.name, namespace.format.traits
        costs[f'{name}_decode_1'], _ = _timed(next, _builder(namespace, keys[0]).make(keys[-1:]))
        making = _builder(namespace, keys[0]).make(keys)
        costs[f'{name}_decode_{_WINDOW}'], first = _timed(next, making)
        cropping, rest = _timed(list, making)
        made = [first, *rest]
        for codec in traits.codecs:
            seconds, stored = _timed(_round_trips, builder, keys, made, codec, quality)
            costs[f'{name}_{codec.value}_record'] = (seconds + cropping) / len(made)
            costs[f'{name}_{codec.value}_bytes'] = mean(size for size, _ in stored)
            exact = exact or stored
        if not traits.is_exact:
            costs[f'{name}_error'] = _error(builder, keys, stored, exact)

    name, codec = plain.format.name, plain.format.traits.codecs[0]
    costs['unstored'] = costs[f'{name}_decode_1'] + costs[f'{name}_{codec.value}_record']
    # Where the pipeline's own library is missing, its place is taken by one decode here.
    costs['stock'] = costs['unstored']
    split, index = plain.locate(keys[0])
    with suppress(ImportError):
        assert split is not None
        costs['stock'] = mean(_timed(split.dataset.prepare_data, index)[0] for _ in range(_DRAWS))

    if not can_encode_proxies() or video.total_frames > _MAX_PROXY_FRAMES:
        return costs
    for name in (name for name, traits in FORMATS.items() if traits.makes_proxies):
        costs[f'{name}_build'], (pieces, notes) = _timed(encode_proxy, builder, video, quality)
        data = np.concatenate(pieces)
        builder.video = ProxyVideo(data, notes, False)
        singly = (next(builder.make([key])) for key in keys)
        seconds, stored = _timed(_round_trips, builder, keys, singly, Codec.NONE, quality)
        costs[f'{name}_bytes'], costs[f'{name}_read'] = footprint(data.size), seconds / len(keys)
        costs[f'{name}_error'] = _error(builder, keys, stored, exact)
    return costs


def _builder(namespace: Namespace, key: SampleKey) -> ClipBuilder:
    builder = namespace.builder(key)
    assert builder is not None
    return builder


def _round_trips(
    builder: ClipBuilder, keys: list[SampleKey], made: Any, codec: Codec, quality: int
) -> list[tuple[int, list]]:
    """Store, load and finish each sample. Returns each one's size, and its clips as stored."""
    stored = []
    for key, clips in zip(keys, made):
        encoded = [formats.encode(clip, codec, quality) for clip in clips]
        joined = [
            (np.concatenate([piece.ravel() for piece in pieces]), notes)
            for pieces, notes in encoded
        ]
        builder.finish(key, [formats.decode(data.copy(), notes) for data, notes in joined])
        stored.append((footprint(sum(data.size for data, _ in joined)), joined))
    return stored


def _error(builder: ClipBuilder, keys: list[SampleKey], lossy: list, exact: list) -> float:
    """The mean squared difference between the frames after the last resize."""
    errors = []
    for key, *pair in zip(keys[:_DRAWS], lossy, exact):
        ours, theirs = (builder.frames_of(key, formats.decode(*clips[0])) for _, clips in pair)
        errors.append(float(np.mean(np.square(ours.astype(np.float32) - theirs))))
    return mean(errors)
