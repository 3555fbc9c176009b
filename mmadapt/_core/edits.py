"""What differs between the config in a checkpoint and the one that resumes it."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from mmadapt._core.recipe import Path, type_name

# The key under which an adapted config says how it was adapted.
MARK_KEY = 'adapted_by_mmadapt'
_NO_PART_OF_THE_RUN = (
    MARK_KEY,
    'custom_imports',
    'experiment_name',
    'launcher',
    'load_from',
    'log_level',
    'resume',
    'work_dir',
)
_FITTING_HOOKS = ('AutoBatchSizeHook', 'OOMRecoveryHook', 'StepPlanHook')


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
