"""The hook that puts the frame cache behind a run's loaders."""

from __future__ import annotations

import importlib.util
import os
import time
from collections import Counter
from typing import Any

from mmengine.dist import all_gather_object, get_rank, get_world_size
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner
from torch.utils.data import DataLoader

from mmadapt._core.errors import AdaptError
from mmadapt._core.sizes import format_bytes, is_unset, parse_bytes
from mmadapt._engine.keyed_loader import KeyedLoader, has_known_order
from mmadapt._engine.loader import install_train_loader
from mmadapt._engine.rng import preserve_rng
from mmadapt._engine.view import RunnerView
from mmadapt._video.cache import SampleCache
from mmadapt._video.dataset import CachedDataset
from mmadapt._video.loading.collate import SharedMemoryCollate
from mmadapt._video.loading.epochs import epochs_in, iterations_per_epoch
from mmadapt._video.loading.prefetch import prefetch_factor
from mmadapt._video.loading.statistics import Counters, describe, rates
from mmadapt._video.namespace import Namespace
from mmadapt._video.policy.budget import Budget
from mmadapt._video.storage.folder import FolderStore
from mmadapt._video.storage.formats import FORMATS
from mmadapt._video.storage.jobs import Job

_HEARTBEAT_SECONDS = 2.0


@HOOKS.register_module()
class FrameCacheHook(Hook):
    """Decode each video once for several epochs, and keep the coming samples in a folder.

    Each sample of each epoch gets a random stream of its own, so the samples depend on the seed,
    and not on the budget, the workers or what the folder holds. See docs/frame-cache.md.

    Args:
        cache_dir: A folder on fast storage. Ranks and jobs may share it.
        max_size: The most that the cache may keep there: bytes, or a string such as ``'200GiB'``.
            With 0, nothing is stored, and only the faster decoder is used.
        format: ``'raw'`` is exact. ``'jpeg'`` is lossy and much smaller, and applies to training
            samples only.
    """

    # After the checkpoint hook, so that its time does not count as waiting for data.
    priority = 'LOWEST'

    def __init__(self, *, cache_dir: str, max_size: int | float | str, format: str = 'raw') -> None:
        if not isinstance(cache_dir, (str, os.PathLike)) or is_unset(cache_dir) or not cache_dir:
            raise AdaptError(f'cache_dir={cache_dir!r} is not the path of a folder.')
        if '://' in str(cache_dir):
            raise AdaptError(f'cache_dir={cache_dir!r} must be a folder on a mounted file system.')
        self.cache_dir = os.path.abspath(os.path.expanduser(cache_dir))
        if os.path.isfile(self.cache_dir):
            raise AdaptError(f'cache_dir={cache_dir!r} is a file, not a folder.')
        self.max_size = parse_bytes(max_size, 'max_size', allow_zero=True)
        self.format = str(format).strip().lower().replace('jpg', 'jpeg')
        if self.format not in FORMATS:
            raise AdaptError(f"format={format!r} is not allowed. Use 'raw' or 'jpeg'.")
        self._budget: Budget | None = None
        self._caches: dict[str, SampleCache | None] = {}
        self._reported: dict[str, Counter] = {'train': Counter(), 'val': Counter()}
        self._waited = {'train': 0.0, 'val': 0.0}
        self._idle_since = self._announced_at = 0.0
        self._ranks_here = [0]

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
        self._waited['train'] += time.perf_counter() - self._idle_since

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
                self._report(runner, 'train', f'pass {epoch + 1}')
                self._announce(tidy=True)
        else:
            self._job.progress = runner.epoch + batch_idx / length
        self._keep_alive()

    def after_train_epoch(self, runner: Runner) -> None:
        name = 'last pass' if RunnerView(runner).counts_iterations else f'epoch {runner.epoch + 1}'
        self._report(runner, 'train', name)

    def before_val(self, runner: Runner) -> None:
        if 'val' not in self._caches:
            self._install_val(runner)
        if isinstance(runner.val_loop.dataloader, KeyedLoader):
            # Transforms that run at read time draw afresh at each pass, and alike after a resume.
            runner.val_loop.dataloader.set_epoch(runner.iter)
            self._announce(tidy='train' not in self._caches)
        self._idle_since = time.perf_counter()

    def before_val_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        self._waited['val'] += time.perf_counter() - self._idle_since

    def after_val_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        self._keep_alive()

    def after_val(self, runner: Runner) -> None:
        self._report(runner, 'val', 'validation')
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
            if RunnerView(runner).counts_iterations:
                # Even on resume it starts from 0: the loop reads the skipped batches again.
                job.end_epoch = epochs_in(runner.max_iters, loader)
            else:
                job.progress, job.end_epoch = runner.epoch, runner.max_epochs
            job.first_epoch = job.epoch
            job.sampler_seed = loader.sampler.seed if has_known_order(loader) else job.seed
            if runner.val_loop is not None and 'val' not in self._caches:
                self._install_val(runner)  # So that its records and its share are safe from now on.
            if not has_known_order(loader) and get_world_size() > 1:
                runner.logger.warning(
                    'FrameCacheHook cannot tell which rank this sampler gives each sample to, so '
                    'it stores no training samples. Only the faster decoder is used.'
                )
            self._announce(tidy=True)
            install_train_loader(runner, loader)

    def _install_val(self, runner: Runner) -> None:
        self._caches['val'] = None
        if loader := self._wrap(runner, runner.val_loop.dataloader, 'val'):
            runner.val_loop.dataloader = loader

    def _wrap(self, runner: Runner, loader: Any, mode: str) -> Any:
        purpose = 'training' if mode == 'train' else 'validation'
        if not isinstance(loader, DataLoader) or loader.batch_sampler is None:
            _stand_aside(runner, purpose, 'its loader makes no batches of its own')
            return None
        if not hasattr(loader.dataset, '__len__') or not len(loader.dataset):
            _stand_aside(runner, purpose, 'its dataset has no length')
            return None
        if self._budget is None:
            job = Job(self.max_size, work_dir=os.path.abspath(runner.work_dir))
            # With diff_rank_seed the ranks' seeds differ, but a sample moves between ranks.
            ranks = all_gather_object((job.id, int(runner.seed), job.host))
            job.id, job.seed, _ = ranks[0]
            self._ranks_here = [rank for rank, (*_, host) in enumerate(ranks) if host == job.host]
            self._budget = Budget(FolderStore(self.cache_dir), job)
        # Metrics are never computed on lossy frames.
        format = FORMATS[self.format if mode == 'train' else 'raw']
        with preserve_rng():
            namespace = Namespace(loader.dataset, self._job.seed, format, once=mode == 'val')
        if not any(namespace.splits):
            _stand_aside(runner, purpose, namespace.obstacles[0])
            return None
        require_libraries()
        for obstacle in dict.fromkeys(namespace.obstacles):
            runner.logger.warning(f'FrameCacheHook leaves out a {purpose} dataset: {obstacle}.')
        self._job.use(namespace.name, namespace.family)
        folder = f'{self._budget.store.root}/{namespace.name}'
        later = {type(step).__name__: 0 for one in namespace.splits if one for step in one.later}
        runner.logger.info(
            f'FrameCacheHook keeps {purpose} samples in {folder}, '
            f'within {format_bytes(self.max_size)}. At read time: {", ".join(later) or "nothing"}.'
        )
        cache = self._caches[mode] = SampleCache(
            namespace, self._budget, Counters(loader.num_workers)
        )
        cached = KeyedLoader(loader, CachedDataset(cache))
        cached.collate_fn = SharedMemoryCollate(loader.collate_fn)
        if mode == 'train' and self.max_size:
            cached.prefetch_factor = prefetch_factor(loader, namespace, len(self._ranks_here))
        return cached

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
        # One rank per machine, in case each machine has a disk of its own.
        if get_rank() == self._ranks_here[0]:
            self._budget.announce(tidy=tidy)

    def _report(self, runner: Runner, mode: str, name: str) -> None:
        """Log what all ranks have done since the last report."""
        cache = self._caches.get(mode)
        if cache is None:
            return
        totals: Counter = Counter()
        for counts in all_gather_object(
            {**cache.counters.totals(), 'wait_seconds': self._waited[mode] / get_world_size()}
        ):
            totals.update(counts)
        recent: Any = {key: count - self._reported[mode][key] for key, count in totals.items()}
        self._reported[mode] = totals
        if mode == 'train':
            self._job.totals = dict(totals)
        cache.budget.refresh(now=True)
        line = describe(rates(recent), cache.budget.used, self.max_size)
        if recent['decord_decodes']:
            line += f'; {recent["decord_decodes"]} decodes needed decord'
        runner.logger.info(f'Frame cache, {name}: {line}')


def require_libraries() -> None:
    if os.name != 'posix':
        raise AdaptError('FrameCacheHook needs POSIX file locks, so it does not run on Windows.')
    missing = [name for name in ('av', 'xxhash') if importlib.util.find_spec(name) is None]
    if missing:
        raise AdaptError(
            f'FrameCacheHook needs {" and ".join(missing)}. Run: pip install {" ".join(missing)}'
        )


def _stand_aside(runner: Runner, purpose: str, reason: str) -> None:
    runner.logger.warning(f'FrameCacheHook does nothing for {purpose}: {reason}.')
