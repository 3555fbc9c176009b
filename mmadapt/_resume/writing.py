"""Writing a checkpoint so that a kill or a full disk never costs the one before it."""

from __future__ import annotations

import inspect
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from mmengine.dist import get_rank, is_main_process
from mmengine.fileio import LocalBackend, get_file_backend
from mmengine.hooks import CheckpointHook
from mmengine.runner import Runner

from mmadapt._engine.patch import Patch
from mmadapt._engine.view import RunnerView

POINTER = 'last_checkpoint'
_PARTIAL = '.mmadapt-partial'


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a file to write, which gets the name ``path`` once it is whole and on disk."""
    draft = path.with_name(f'.{path.name}.{get_rank()}{_PARTIAL}')
    try:
        yield draft
        _flush(draft)
        draft.replace(path)
    except OSError as error:
        if error.errno and error.filename is None:  # A failed write names no file.
            error.filename = str(path)
        raise
    finally:
        draft.unlink(missing_ok=True)
    with suppress(OSError):  # Some file systems cannot flush a folder.
        _flush(path.parent)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if os.name == 'posix' else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class CheckpointWriter:
    """Stands between a Runner and its checkpoint files.

    Args:
        on_all_ranks: Entered around the saves of a CheckpointHook, which every rank comes to.

    Attributes:
        longest_seconds: What the slowest save has taken.
    """

    def __init__(self, runner: Runner, on_all_ranks: Callable[[], AbstractContextManager]) -> None:
        self.longest_seconds = 0.0
        self._runner, self._on_all_ranks = runner, on_all_ranks
        self._written: set[str] | None = None
        Patch(runner, 'save_checkpoint', partial(self._save_on_main, runner.save_checkpoint))
        for hook in RunnerView(runner).hooks(CheckpointHook):
            for name in ('_save_checkpoint', '_save_best_checkpoint'):
                if name == '_save_checkpoint' or hook.save_best:
                    Patch(hook, name, partial(self._delete_afterwards, hook, getattr(hook, name)))

    def save_from_this_rank(self, filename: str) -> Path:
        """Write the run as it stands into the work directory, as its last checkpoint."""
        runner = self._runner
        # Rank 0 may be waiting for this rank inside a collective, so look past @master_only.
        save = partial(inspect.unwrap(type(runner).save_checkpoint), runner)
        self._save(save, runner.work_dir, filename, meta=dict(epoch=runner.epoch, iter=runner.iter))
        path = Path(runner.work_dir, filename)
        with replacing(Path(runner.work_dir, POINTER)) as draft:
            draft.write_text(str(path))
        return path

    def _save_on_main(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if is_main_process():
            self._save(save, *args, **kwargs)
        else:
            save(*args, **kwargs)

    def _save(
        self, save: Callable[..., None], /, out_dir: str, filename: str, *args: Any, **kwargs: Any
    ) -> None:
        start = time.monotonic()
        client = args[0] if args else kwargs.get('file_client_args')
        backend = get_file_backend(out_dir, backend_args=kwargs.get('backend_args'))
        if isinstance(backend, LocalBackend) and (client or {}).get('backend', 'disk') == 'disk':
            with replacing(Path(out_dir, filename)) as draft:
                save(str(draft.parent), draft.name, *args, **kwargs)
        else:
            save(out_dir, filename, *args, **kwargs)
        if self._written is not None:
            self._written.add(os.path.basename(filename))
        self.longest_seconds = max(self.longest_seconds, time.monotonic() - start)

    def _delete_afterwards(
        self, hook: CheckpointHook, save: Callable[..., None], *args: Any, **kwargs: Any
    ) -> None:
        """mmengine deletes the older checkpoint first."""
        backend, written = _NotingRemovals(hook.file_backend), set[str]()
        with (
            self._on_all_ranks(),
            Patch(hook, 'file_backend', backend),
            Patch(self, '_written', written),
        ):
            save(*args, **kwargs)
        for path, remove in backend.removals.items():
            if os.path.basename(path) not in written:
                remove(path)


class _NotingRemovals:
    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self.removals: dict[str, Callable[[str], None]] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def remove(self, path: str) -> None:
        self.removals[path] = self._backend.remove

    def rmtree(self, path: str) -> None:
        self.removals[path] = self._backend.rmtree


def remove_drafts(folders: list[Path]) -> None:
    """Remove what a killed run was writing."""
    for folder in folders:
        for draft in folder.glob(f'.*{_PARTIAL}'):
            draft.unlink(missing_ok=True)
