"""Choosing the checkpoint that a run resumes from."""

from __future__ import annotations

import os
import zipfile
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from mmengine.dist import broadcast_object_list, is_main_process
from mmengine.hooks import CheckpointHook
from mmengine.runner import Runner

from mmadapt._core.errors import AdaptError
from mmadapt._engine.view import RunnerView
from mmadapt._resume.record import iterations_trained
from mmadapt._resume.writing import POINTER

_BEFORE_TORCH_1_6 = b'\x80\x02\x8a\nl\xfc\x9c'


def choose_checkpoint(runner: Runner) -> None:
    """Before a Runner resumes, give it a whole checkpoint, or raise an AdaptError."""
    if not runner._resume or runner._has_loaded:
        return
    answer: list[str | None] = [runner._load_from, None]
    if is_main_process():
        try:
            if runner._load_from is None:
                folders = folders_of(runner)
                answer[0] = newest_checkpoint(folders, runner.logger.warning)
            elif os.path.isfile(runner._load_from) and (why := damage(Path(runner._load_from))):
                answer[1] = f'{runner._load_from} {why}. Resume from another checkpoint.'
        except AdaptError as error:
            answer[1] = str(error)
    broadcast_object_list(answer)
    if answer[1]:
        raise AdaptError(answer[1])
    runner._load_from = answer[0]


def resumed_from(runner: Runner) -> str | None:
    return runner._load_from if runner._resume else None


def folders_of(runner: Runner) -> list[Path]:
    hooks = RunnerView(runner).hooks(CheckpointHook)
    return checkpoint_folders(runner.work_dir, (hook.out_dir for hook in hooks))


def checkpoint_folders(work_dir: str, out_dirs: Iterable[str | None]) -> list[Path]:
    """The work directory, and the folder that CheckpointHook makes in each ``out_dir``."""
    work = Path(os.path.abspath(work_dir))
    others = [Path(each) for each in out_dirs if each and Path(each) != work]
    # Once training has begun, the hook has appended the name itself.
    begun = [each for each in others if each.name == work.name]
    return [work, *begun, *(each / work.name for each in others)]


def newest_checkpoint(
    folders: list[Path], warn: Callable[[str], None], but: str | None = None
) -> str | None:
    """The newest whole checkpoint other than ``but``. None only if the run never wrote one."""
    pointer = folders[0] / POINTER
    named = pointer.read_text(errors='replace').strip('\0 \r\n') if pointer.is_file() else ''
    if '://' in named:
        return named
    files = {path for folder in folders for path in folder.glob('*.pth') if path.is_file()}
    files = {path for path in files if but is None or path.resolve() != Path(but).resolve()}
    problems: list[str] = []

    def is_whole(path: Path) -> bool:
        if why := damage(path):
            problems.append(f'{path} {why}')
        return not why

    chosen = None
    if named and is_whole(Path(named)):
        chosen = Path(named)
        # A kill can come between a checkpoint and the pointer to it.
        files = {path for path in files if path.stat().st_mtime >= pointer.stat().st_mtime}
    files -= {Path(named)}
    # Reading a file through takes long, so only the directory of each is read at first.
    orders = {
        path: order
        for path in sorted(files)
        if (zipfile.is_zipfile(path) or is_whole(path)) and (order := _order(path, is_whole))
    }
    if chosen and orders:
        least = _order(chosen, is_whole) or ()
        orders = {p: o for p, o in orders.items() if o[:3] > least[:3] and o[2:3] > least[2:3]}
    chosen = next(filter(is_whole, sorted(orders, key=orders.__getitem__, reverse=True)), chosen)
    if chosen is None and (problems or pointer.exists()):
        raise AdaptError(
            f'There is no whole checkpoint to resume from: '
            f'{"; ".join(problems) or f"{pointer} is empty"}. To start again, leave out '
            '--resume or use another work directory.'
        )
    for problem in problems:
        warn(f'{problem}, and is passed over.')
    return str(chosen) if chosen else None


def damage(path: Path) -> str:
    """What is wrong with the file, if anything. torch does not check its own checksums."""
    if not path.is_file():
        return 'is missing'
    with path.open('rb') as file:
        if file.read(len(_BEFORE_TORCH_1_6)) == _BEFORE_TORCH_1_6:
            return ''  # That format has none.
        try:
            with zipfile.ZipFile(file) as archive:
                # torch can be told to write zeros for them.
                has_checksums = any(entry.CRC for entry in archive.infolist())
                is_whole = not has_checksums or archive.testzip() is None
        except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError):
            return 'is damaged: it is cut short, or is no checkpoint'
    return '' if is_whole else 'is damaged: its checksums do not match'


def _order(path: Path, is_whole: Callable[[Path], bool]) -> tuple | None:
    """Sorts checkpoints by their worth for resuming. None for a file that is not of a run."""
    try:
        checkpoint = torch.load(str(path), map_location='cpu', mmap=zipfile.is_zipfile(path))
    except Exception as error:
        if not is_whole(path):
            return None
        raise AdaptError(
            f'{path} may be the newest checkpoint, and cannot be loaded here ({error}). Move it '
            'away, or give --resume a path.'
        ) from error
    meta = checkpoint.get('meta', {}) if isinstance(checkpoint, dict) else {}
    if 'iter' not in meta or 'message_hub' not in checkpoint:
        return None
    # By time first, since the folder may hold the later epochs of an earlier run.
    saved = meta.get('time', '')
    return 'optimizer' in checkpoint, saved, iterations_trained(checkpoint), path.stat().st_mtime
