"""Finding, and applying or refusing, the edits that a config has had since its checkpoint."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from mmengine import Config
from mmengine.runner import Runner

from mmadapt._core.errors import AdaptError
from mmadapt._core.origin import ORIGIN_KEY
from mmadapt._core.recipe import Path, lookup, nested_dicts, parse_dumped_config, type_name
from mmadapt._core.rescale import Change, Rescaled
from mmadapt._engine.config import plain_changes, read_recipe
from mmadapt._resume.record import DECISION_KEY, Record

NEW_RUN = 'begin a new run from its weights with load_from'
SCHEDULE = ('train_cfg', 'param_scheduler', 'optim_wrapper')
_TRAINING = (*SCHEDULE, 'auto_scale_lr', 'model', 'train_dataloader', 'custom_hooks')
_LOADING_SPEED = ('num_workers', 'persistent_workers', 'pin_memory', 'prefetch_factor')
# The key under which an adapted config says how it was adapted.
MARK_KEY = 'adapted_by_mmadapt'
_NO_PART_OF_THE_RUN = (
    MARK_KEY,
    ORIGIN_KEY,
    'custom_imports',
    'experiment_name',
    'launcher',
    'load_from',
    'log_level',
    'resume',
    'work_dir',
)
_FITTING_HOOKS = (
    'AutoBatchSizeHook',
    'FastPipelineHook',
    'FaultToleranceHook',
    'OOMRecoveryHook',
    'StepPlanHook',
)


@dataclass(frozen=True)
class Edit:
    """One setting as the checkpoint's run had it and as this run has it.

    Attributes:
        written_old, written_new: The same as the user wrote them, before any rescaling.
    """

    path: Path
    old: Any
    new: Any
    written_old: Any
    written_new: Any

    @property
    def setting(self) -> str:
        return '.'.join(map(str, self.path))

    @property
    def is_by_user(self) -> bool:
        """False where the setting only follows another one, or the number of ranks."""
        return self.written_old != self.written_new

    @property
    def is_of_batch(self) -> bool:
        in_loader = self.path[0] == 'train_dataloader' and self.path[-1] == 'batch_size'
        return in_loader or self.path[-1] == 'accumulative_counts'

    @property
    def is_of_length(self) -> bool:
        return self.path in (('train_cfg', 'max_iters'), ('train_cfg', 'max_epochs'))

    def overlaps(self, setting: str) -> bool:
        """Whether one of the two settings is, or holds, the other."""
        return all(ours == theirs for ours, theirs in zip(map(str, self.path), setting.split('.')))

    def __str__(self) -> str:
        rescaled = f'{_show(self.old)} -> {_show(self.new)}'
        written = f'{_show(self.written_old)} -> {_show(self.written_new)}'
        if written == rescaled:
            return f'{self.setting}: {written}'
        written = written if self.is_by_user else f'still {_show(self.written_new)}'
        return f'{self.setting}: {written} (rescaled: {rescaled})'


def find_edits(
    then: Mapping[str, Any],
    now: Mapping[str, Any],
    changes_then: Iterable[Mapping[str, Any]] = (),
    changes_now: Iterable[Mapping[str, Any]] = (),
) -> list[Edit]:
    """Compare two configs as they train. Each one's changes say what its user had written."""
    return [
        Edit(path, old, new, _written(path, old, changes_then), _written(path, new, changes_now))
        for path, old, new in _differences(_of_the_run(then), _of_the_run(now), ())
    ]


def _of_the_run(config: Mapping[str, Any]) -> dict[str, Any]:
    def counts(spec: Any) -> bool:
        return not (isinstance(spec, Mapping) and type_name(spec) in _FITTING_HOOKS)

    run = {key: value for key, value in config.items() if key not in _NO_PART_OF_THE_RUN}
    run['custom_hooks'] = list(filter(counts, run.get('custom_hooks') or ()))
    run['default_hooks'] = {k: v for k, v in (run.get('default_hooks') or {}).items() if counts(v)}
    return run


def _differences(old: Any, new: Any, path: Path) -> Iterator[tuple[Path, Any, Any]]:
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        if type_name(old) == type_name(new) or path == ('optim_wrapper',):
            for key in {**old, **new}:
                if key != 'type' or type_name(old) != type_name(new):
                    yield from _differences(old.get(key), new.get(key), (*path, key))
            return
    elif isinstance(old, (list, tuple)) and isinstance(new, (list, tuple)):
        if any(isinstance(item, Mapping) for item in (*old, *new)):
            for index, pair in enumerate(zip_longest(old, new)):
                yield from _differences(*pair, (*path, index))
            return
        if list(old) == list(new):
            return
    if old != new:
        yield path, old, new


def _written(path: Path, value: Any, changes: Iterable[Mapping[str, Any]]) -> Any:
    def name(parts: list[str]) -> list[str]:
        # A hook's place in the list shifts when ours are left out.
        return parts[2:] if parts[0] == 'custom_hooks' else parts

    for change in changes:
        if name(change['setting'].split('.')) == name([*map(str, path)]) and change['new'] == value:
            return change['old']
    return value


def _show(value: Any) -> str:
    if isinstance(value, Mapping) and 'type' in value:
        return type_name(value)
    return textwrap.shorten(repr(value), 80, placeholder=' ...')


def review_edits(
    runner: Runner,
    record: Record,
    command_line: Mapping[str, str] | None,
    rescaled: Rescaled | None = None,
    changes_then: Sequence[Mapping[str, Any]] = (),
) -> list[Edit]:
    """The edits that the resumed run takes up. Raises an AdaptError for one that it cannot.

    Args:
        rescaled: The config to train, if it is not the Runner's own yet. Where rounding alone has
            moved its schedule, it gets the checkpoint's values back.
        changes_then: What rescaling had changed in the checkpoint's config.
    """
    config = rescaled.config if rescaled else read_recipe(runner.cfg)
    if not config.get('train_cfg'):
        return []
    # Both go through text, so that values which it cannot hold are alike on both sides.
    then = record.config
    now = parse_dumped_config(Config(config, format_python_code=False).pretty_text)
    if not then.get('train_cfg') or not now:
        runner.logger.warning(
            "The checkpoint's config cannot be compared with this one. Its LRs and schedule go "
            'on as they were saved, and an edit to them has no effect.'
        )
        return []
    changes_now = plain_changes(rescaled.changes) if rescaled else ()
    edits = find_edits(then, now, changes_then, changes_now)
    if rescaled is None:
        _check_unadapted(record, now, edits)
    elif not any(edit.is_by_user and edit.path[0] in _TRAINING for edit in edits):
        edits = [edit for edit in edits if not _keep_saved_value(edit, rescaled)]
    if ('max_iters' in then['train_cfg']) != ('max_iters' in now['train_cfg']):
        raise AdaptError(
            'The checkpoint and the config differ in whether the loop counts epochs or '
            f'iterations. Restore train_cfg, or {NEW_RUN}.'
        )
    was, is_on = (bool((each.get('auto_scale_lr') or {}).get('enable')) for each in (then, now))
    if was != is_on:
        raise AdaptError(
            f"The checkpoint's run had auto_scale_lr.enable={was}. Resume "
            f"{'with' if was else 'without'} --auto-scale-lr, and edit the optimizer's lr to "
            'change the learning rate.'
        )
    for edit in edits:
        if edit.is_by_user:
            _check_command_line(edit, record.command_line, command_line)
            _check_edit(runner, edit, rescaled.scaler.scale if rescaled else 1)
    return edits


def check_optimizer_kinds(runner: Runner, record: Record) -> None:
    """Call it before the checkpoint's state reaches the optimizer, which may fail on it."""
    then, now = (
        sorted(
            type_name(spec)
            for path, spec in nested_dicts(config.get('optim_wrapper'))
            if path[-1:] == ('optimizer',)
        )
        for config in (record.config, read_recipe(runner.cfg))
    )
    if then and now and then != now:
        raise AdaptError(
            f'The checkpoint holds the state of {", ".join(then)}, which {", ".join(now)} cannot '
            f'take up. Restore the optimizer, or {NEW_RUN}.'
        )


def log_edits(runner: Runner, edits: Sequence[Edit]) -> None:
    for edit in edits:
        if edit.setting == 'randomness.seed':
            runner.logger.warning(f"Not applied, as a run keeps its checkpoint's seed: {edit}")
        elif edit.is_by_user or not (edit.is_of_batch or edit.path[-1] in _LOADING_SPEED):
            log = runner.logger.warning if edit.path[0] in _TRAINING else runner.logger.info
            log(f'Edited since the checkpoint, and applied: {edit}')


def _keep_saved_value(edit: Edit, rescaled: Rescaled) -> bool:
    if edit.path[0] not in SCHEDULE or edit.old is None:
        return False
    lookup(rescaled.config, edit.path[:-1])[edit.path[-1]] = edit.old
    rescaled.changes = [change for change in rescaled.changes if change.path != edit.path]
    if edit.old != edit.written_new:
        rescaled.changes.append(Change(edit.path, edit.written_new, edit.old))
    return True


def _check_unadapted(record: Record, now: Mapping[str, Any], edits: Sequence[Edit]) -> None:
    """Without AutoBatchSizeHook, all that it rescaled would pass for the user's edits."""
    decision, mark = record.meta.get(DECISION_KEY) or record.config.get(MARK_KEY), now.get(MARK_KEY)
    if not decision or (mark and all(mark[k] == decision[k] for k in ('scale', 'lr_factor'))):
        return
    if any(edit.is_of_batch or edit.path[0] == 'optim_wrapper' for edit in edits):
        raise AdaptError(
            f'AutoBatchSizeHook adapted the run in this checkpoint to batch size '
            f'{decision["batch_size"]}, and this config is not its adapted_config.py. Resume '
            'from that file, add the hook again, or use mmadapt train --resume.'
        )


def _check_command_line(edit: Edit, then: Mapping[str, str], now: Mapping[str, str] | None) -> None:
    """An option that was left out this time is more likely forgotten than meant as an edit."""
    if edit.path[0] not in _TRAINING or edit.path[-1] in _LOADING_SPEED:
        return
    option = next((option for setting, option in then.items() if edit.overlaps(setting)), None)
    if option and now is not None and not any(map(edit.overlaps, now)):
        raise AdaptError(
            f"The checkpoint's run had {option}, and without it the run would change ({edit}). "
            'Give it again to go on as before. To make this edit, set it with --cfg-options.'
        )


def _check_edit(runner: Runner, edit: Edit, scale: float) -> None:
    if edit.written_new == edit.old != edit.written_old:
        raise AdaptError(
            f'{edit.setting}={edit.old!r} is what AutoBatchSizeHook made of {edit.written_old!r}, '
            f'and it would be rescaled again, to {edit.new!r}. Restore {edit.written_old!r} to go '
            'on as before, or make the edit in adapted_config.py and resume from that file.'
        )
    if edit.is_of_length:
        by_epoch = edit.path[-1] == 'max_epochs'
        done = runner.epoch if by_epoch else runner.iter
        if edit.new < done and (by_epoch or scale == 1):
            raise AdaptError(
                f'{edit.setting}={edit.new} is behind the checkpoint, which has trained {done}. '
                f'Set more than {done} to train on.'
            )
        if edit.new < done:
            raise AdaptError(
                f'{edit.setting}={edit.written_new} counts batches of the size that the config was '
                f'written for. That is {edit.new} iterations of this run, and the checkpoint is '
                f'at {done}. Set more than {round(done * scale)} to train on: '
                f'{round(edit.written_new * scale)} gives {edit.written_new} in the log.'
            )
