"""The frame cache's part of ``mmadapt probe``."""

from __future__ import annotations

from mmengine.runner import Runner

from mmadapt._core.errors import AdaptError
from mmadapt._engine.datasets import decodes_video, leaf_datasets
from mmadapt._engine.view import RunnerView
from mmadapt._video.dataset import CachedDataset
from mmadapt._video.estimate import Forecast, compare_formats, no_forecast, time_formats
from mmadapt._video.hook import FrameCacheHook
from mmadapt._video.loading.epochs import epoch_range
from mmadapt._video.namespace import Namespace
from mmadapt._video.options import require_libraries
from mmadapt._video.storage.formats import Format

_SECONDS = 20.0


def forecast(runner: Runner) -> Forecast | None:
    """The space and the gain of each format for this run, or None if it decodes no video.

    It takes about 20 s, writes nothing, and uses no collective. The budget is that of the run's
    ``FrameCacheHook``, or without one, as much as the videos take. Where the cache cannot help,
    ``data['formats']`` is empty and ``data['reason']`` says why.
    """
    loader = runner.train_dataloader
    dataset = loader.dataset
    if isinstance(dataset, CachedDataset):
        dataset = dataset.cache.namespace.dataset
    if not any(map(decodes_video, leaf_datasets(dataset))):
        return None
    try:
        require_libraries(Format())
    except AdaptError as error:
        return no_forecast(str(error).rstrip('.'))
    hook = next(iter(RunnerView(runner).hooks(FrameCacheHook)), None)
    namespace = hook.namespace(dataset, 0) if hook else Namespace(dataset, 0, Format())
    if not any(namespace.splits):
        return no_forecast(namespace.obstacles[0])
    first, end = epoch_range(runner, loader)
    return compare_formats(
        namespace,
        time_formats(namespace, _SECONDS, loader),
        max_size=hook.max_size if hook else None,
        epochs=max(1, end - int(first)),
    )
