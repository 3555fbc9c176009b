"""The hook that puts the frame cache behind a run's loaders."""

from __future__ import annotations

import os
import time
from functools import cached_property
from typing import Any

from mmengine.dist import all_gather_object, get_rank, get_world_size
from mmengine.registry import HOOKS
from mmengine.runner import Runner
from torch.utils.data import DataLoader

from mmadapt._core.sizes import format_bytes, is_unset, parse_bytes, parse_flag
from mmadapt._engine.datasets import decodes_video, leaf_datasets
from mmadapt._engine.keyed_loader import KeyedLoader, has_known_order
from mmadapt._engine.loader import install_train_loader
from mmadapt._engine.view import RunnerView
from mmadapt._loading.transfer import SharedMemoryCollate
from mmadapt._resume.hook import Resumable
from mmadapt._video.cache import SampleCache
from mmadapt._video.dataset import CachedDataset
from mmadapt._video.estimate import Forecast, Timings, compare_formats, no_forecast, time_formats
from mmadapt._video.loading import prefetch
from mmadapt._video.loading.epochs import epoch_range, iterations_per_epoch
from mmadapt._video.namespace import Namespace
from mmadapt._video.options import parse_folder, parse_format, require_libraries
from mmadapt._video.pipeline.clip_builder import first_line
from mmadapt._video.policy.budget import Budget
from mmadapt._video.policy.visits import Visits
from mmadapt._video.proxies import build_cache
from mmadapt._video.report import Reporter
from mmadapt._video.storage.folder import FolderStore
from mmadapt._video.storage.formats import Format
from mmadapt._video.storage.jobs import Job

# The estimate at the start times one video, and more while it has taken less than both of these.
_ESTIMATE_SECONDS, _ESTIMATE_SECONDS_PER_READ = 5.0, 1e-4
_HEARTBEAT_SECONDS = 2.0


@HOOKS.register_module()
class FrameCacheHook(Resumable):
    """Decode each video once for several epochs, and keep the coming samples in a folder.

    Each sample of each epoch gets a random stream of its own, so the draws depend on the seed,
    and not on the budget, the workers or what the folder holds.

    Args:
        cache_dir: A folder on fast storage. Ranks and jobs may share it.
        max_size: The most that the cache may keep there: bytes, or a string such as ``'200GiB'``.
            With 0, nothing is stored, and only the faster decoder is used.
        format: ``'raw'`` is exact. ``'jpeg'`` stores samples much smaller. ``'proxy'`` re-encodes
            each video once, for every epoch, seed and job. Those two are lossy, and apply to
            training samples only.
        quality: Of the lossy formats, from 1 to 100. The default is 90.
        match_decord: Give the stock pipeline's frames even on files where they are not the ones
            that it asked for. Such files then gain nothing.
    """

    # After the checkpoint hook, so that its time does not count as waiting for data.
    priority = 'LOWEST'

    def __init__(
        self,
        *,
        cache_dir: str,
        max_size: int | float | str,
        format: str = 'raw',
        quality: int | None = None,
        match_decord: bool = False,
    ) -> None:
        self.cache_dir = parse_folder(cache_dir)
        self.max_size = parse_bytes(max_size, 'max_size', allow_zero=True)
        self.format, self.quality = parse_format(format, quality)
        self.match_decord = not is_unset(match_decord) and parse_flag(match_decord, 'match_decord')
        self._budget: Budget | None = None
        self._caches: dict[str, SampleCache | None] = {}
        self._reporters: dict[str, Reporter] = {}
        self._idle_since = self._announced_at = 0.0
        self._announces = True
        self._timings: Timings | None = None

    def prefetch_factor(self, loader: DataLoader) -> int | None:
        """The ``prefetch_factor`` that the cache will give a training loader like this one."""
        if isinstance(loader, KeyedLoader) or not self.max_size or _loader_obstacle(loader):
            return getattr(loader, 'prefetch_factor', None)
        namespace = self.namespace(loader.dataset, 0)
        return prefetch.prefetch_factor(loader, namespace, self._spare_shared_memory)

    def loading_share(self, runner: Runner) -> float:
        """What reading a sample will take over the whole run, as a share of stock's time."""
        loader = runner.train_dataloader
        if _loader_obstacle(loader) or isinstance(loader, KeyedLoader):
            return 1.0
        if not any((namespace := self.namespace(loader.dataset, 0)).splits):
            return 1.0
        first, end = epoch_range(runner, loader)
        estimate = self._forecast(runner, namespace, self.max_size, max(1, end - int(first)))
        return 1 / estimate.data['formats'].get(self.format, {}).get('gain', 1)

    def _forecast(self, runner: Runner, namespace: Namespace, size: int, epochs: float) -> Forecast:
        seconds = min(_ESTIMATE_SECONDS, epochs * namespace.size * _ESTIMATE_SECONDS_PER_READ)
        try:
            self._timings = self._timings or time_formats(
                namespace, seconds, runner.train_dataloader
            )
            return compare_formats(namespace, self._timings, max_size=size, epochs=epochs)
        except Exception as error:  # Advice is no reason to stop a run.
            return no_forecast(first_line(error))

    @cached_property
    def _spare_shared_memory(self) -> float:
        """Read once, so that ``prefetch_factor`` keeps its word."""
        return prefetch.spare_shared_memory()

    def namespace(self, dataset: Any, seed: int, *, for_val: bool = False) -> Namespace:
        """A dataset as this hook's options see it. Metrics are never computed on lossy frames."""
        format = Format() if for_val else Format(self.format, self.quality)
        if any(map(decodes_video, leaf_datasets(dataset))):
            require_libraries(format)
        return Namespace(dataset, seed, format, once=for_val, match_stock=self.match_decord)

    def before_train_epoch(self, runner: Runner) -> None:
        # Not in before_train, where AutoBatchSizeHook probes the plain loaders and replaces them.
        if 'train' not in self._caches:
            self._install_train(runner)
        if self._caches['train'] is None:
            return
        if not RunnerView(runner).counts_iterations:
            if isinstance(runner.train_loop.dataloader, KeyedLoader):
                runner.train_loop.dataloader.set_epoch(runner.epoch)
            self._job.progress = runner.epoch
        self._announce(tidy=True)
        self._idle_since = time.perf_counter()

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        self._note_wait('train')

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        if self._caches.get('train') is None:
            return
        length = iterations_per_epoch(runner.train_loop.dataloader)
        if RunnerView(runner).counts_iterations:
            epoch = int(runner.iter / length)
            self._job.progress = (runner.iter + 1) / length
            if self._job.epoch > epoch and runner.iter + 1 < runner.max_iters:
                self._report('train', f'pass {epoch + 1}')
                self._announce(tidy=True)
        else:
            self._job.progress = runner.epoch + batch_idx / length
        self._keep_alive()

    def after_train_epoch(self, runner: Runner) -> None:
        name = 'last pass' if RunnerView(runner).counts_iterations else f'epoch {runner.epoch + 1}'
        self._report('train', name)

    def before_val(self, runner: Runner) -> None:
        if 'val' not in self._caches:
            self._install_val(runner)
        if isinstance(runner.val_loop.dataloader, KeyedLoader):
            # Transforms that run at read time draw afresh at each pass, and alike after a resume.
            runner.val_loop.dataloader.set_epoch(runner.iter)
            self._announce(tidy='train' not in self._caches)
        self._idle_since = time.perf_counter()

    def before_val_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        self._note_wait('val')

    def after_val_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        self._keep_alive()

    def after_val(self, runner: Runner) -> None:
        self._report('val', 'validation')
        self._idle_since = time.perf_counter()

    def after_run(self, runner: Runner) -> None:
        if any(self._caches.values()):
            self._announce(finished=True)

    @property
    def _job(self) -> Job:
        assert self._budget is not None
        return self._budget.job

    def _install_train(self, runner: Runner) -> None:
        loop = runner.train_loop
        self._caches['train'] = None
        if len(RunnerView(runner).train_loaders) > 1:
            _stand_aside(runner, 'training', 'its loop has several loaders')
        elif RunnerView(runner).counts_iterations and not has_known_order(loop.dataloader):
            reason = 'an iteration-based loop needs InfiniteSampler or DefaultSampler'
            _stand_aside(runner, 'training', reason)
        elif loader := self._wrap(runner, loop.dataloader, 'train'):
            job = self._job
            job.progress, job.end_epoch = epoch_range(runner, loader)
            job.first_epoch = job.epoch
            job.sampler_seed = loader.sampler.seed if has_known_order(loader) else job.seed
            if runner.val_loop is not None and 'val' not in self._caches:
                self._install_val(runner)  # So that its records and its share are safe from now on.
            if has_known_order(loader) and not job.reads_proxies:
                assert self._budget is not None
                self._budget.visits = Visits(job, loader)
            elif not job.reads_proxies and get_world_size() > 1:
                runner.logger.warning(
                    'FrameCacheHook cannot tell which rank this sampler gives each sample to, so '
                    'it stores no training samples. Only the faster decoder is used.'
                )
            self._announce(tidy=True)
            self._log_prospects(runner, loader)
            install_train_loader(runner, loader)

    def _install_val(self, runner: Runner) -> None:
        self._caches['val'] = None
        if loader := self._wrap(runner, runner.val_loop.dataloader, 'val'):
            runner.val_loop.dataloader = loader

    def _wrap(self, runner: Runner, loader: Any, mode: str) -> Any:
        purpose = 'training' if mode == 'train' else 'validation'
        if reason := _loader_obstacle(loader):
            _stand_aside(runner, purpose, reason)
            return None
        # With diff_rank_seed the ranks' seeds differ, but a sample moves between ranks.
        seed = all_gather_object(int(runner.seed))[0]
        namespace = self.namespace(loader.dataset, seed, for_val=mode == 'val')
        if not any(namespace.splits):
            _stand_aside(runner, purpose, namespace.obstacles[0])
            return None
        for obstacle in dict.fromkeys(namespace.obstacles):
            runner.logger.warning(f'FrameCacheHook leaves out a {purpose} dataset: {obstacle}.')
        self._budget = self._budget or self._join_folder(runner, seed)
        folder = f'{self._budget.store.root}/{namespace.name}'
        later = {type(step).__name__: 0 for one in namespace.splits if one for step in one.later}
        rest = f' These transforms still run for each sample: {", ".join(later)}.' if later else ''
        runner.logger.info(
            f'FrameCacheHook keeps {purpose} samples in {folder}, '
            f'within {format_bytes(self.max_size)}.{rest}'
        )
        cache = self._caches[mode] = build_cache(namespace, self._budget, loader.num_workers)
        self._reporters[mode] = Reporter(cache, runner.logger)
        cached = KeyedLoader(loader, CachedDataset(cache))
        kept_bytes = 0.0
        if mode == 'train':
            cached.prefetch_factor = self.prefetch_factor(loader)
            kept_bytes = self._spare_shared_memory / max(loader.num_workers, 1)
        cached.collate_fn = SharedMemoryCollate(loader.collate_fn, kept_bytes)
        return cached

    def _join_folder(self, runner: Runner, seed: int) -> Budget:
        """Make the run's job, and find out which ranks see the same folder as this one."""
        job = Job(self.max_size, work_dir=os.path.abspath(runner.work_dir), seed=seed)
        budget = Budget(FolderStore(self.cache_dir), job)
        name = budget.folder_name() or job.host
        ranks = all_gather_object((job.id, name))
        job.id = ranks[0][0]
        here = [rank for rank, (_, other) in enumerate(ranks) if other == name]
        self._announces = get_rank() == here[0]
        if len(here) < len(ranks):
            job.ranks, job.world_size = here, len(ranks)
        return budget

    def _log_prospects(self, runner: Runner, loader: Any) -> None:
        """Say what limits the folder, and what each format would gain."""
        cache, job = self._caches['train'], self._job
        assert cache is not None
        if not self.max_size or get_rank():
            return
        cache.budget.refresh(now=True)
        if not cache.budget.fault and (shortage := cache.budget.shortage()):
            runner.logger.warning(f'FrameCacheHook is short of room: {shortage}.')
        if job.world_size:
            runner.logger.info(
                f'{len(job.ranks)} of {job.world_size} ranks see this folder. '
                'It gets only the samples that they will read.'
            )
        epochs = max(1, (job.end_epoch - job.first_epoch) * job.share)
        estimate = self._forecast(runner, cache.namespace, cache.budget.limit, epochs)
        runner.logger.info('\n'.join(estimate.lines))

    def _note_wait(self, mode: str) -> None:
        if mode in self._reporters:
            self._reporters[mode].waited += time.perf_counter() - self._idle_since

    def _keep_alive(self) -> None:
        due = time.monotonic() - self._announced_at > _HEARTBEAT_SECONDS
        if due and any(self._caches.values()):
            self._announce()
        self._idle_since = time.perf_counter()

    def _announce(self, *, tidy: bool = False, finished: bool = False) -> None:
        assert self._budget is not None
        for cache in filter(None, self._caches.values()):
            cache.learn_size()
        self._job.finished = finished
        self._announced_at = time.monotonic()
        if self._announces:  # One rank for each folder.
            self._budget.announce(tidy=tidy)

    def _report(self, mode: str, name: str) -> None:
        if reporter := self._reporters.get(mode):
            for cache in filter(None, self._caches.values()):
                cache.learn_size()
            reporter.report(name)
            if mode == 'train':
                self._job.totals = dict(reporter.totals)


def _loader_obstacle(loader: Any) -> str:
    if not isinstance(loader, DataLoader) or loader.batch_sampler is None:
        return 'its loader makes no batches of its own'
    if not hasattr(loader.dataset, '__len__') or not len(loader.dataset):
        return 'its dataset has no length'
    return ''


def _stand_aside(runner: Runner, purpose: str, reason: str) -> None:
    runner.logger.warning(f'FrameCacheHook does nothing for {purpose}: {reason}.')
