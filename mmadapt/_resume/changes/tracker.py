"""Following what a run changes, and changing it again in the run that resumes.

A changed value is stored. A change that is no value, such as a new pipeline, is made again by
repeating the call that made it, if that was a hook's ``before_train_epoch``: a switch. Any other
change is named in the log.
"""

from __future__ import annotations

import re
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from mmengine import hooks as stock
from mmengine.hooks import Hook
from mmengine.model import MMDistributedDataParallel
from mmengine.runner import Runner

from mmadapt._engine.config import class_names
from mmadapt._engine.patch import Patch
from mmadapt._engine.view import RunnerView
from mmadapt._resume.changes import entries
from mmadapt._resume.changes.entries import first_sum
from mmadapt._resume.changes.picture import Picture, is_ours, is_within, root_of
from mmadapt._resume.mid_epoch import SchedulePosition
from mmadapt._state.rng import preserve_rng
from mmadapt._state.tensors import TensorCopies

# What these hold belongs to the process, such as timers and paths, or is restored by mmengine.
_LEFT_ALONE = (
    *(stock.CheckpointHook, stock.EMAHook, stock.IterTimerHook, stock.LoggerHook),
    *(stock.NPUProfilerHook, stock.ProfilerHook, stock.RuntimeInfoHook),
)
# For a run in which no switch was seen: mmengine alone saved it, or an edit has moved the switch.
_TOOLBOX_SWITCHES = frozenset(
    ('PipelineSwitchHook', 'RTMOModeSwitchHook', 'YOLOXModeSwitchHook', 'YOLOXPoseModeSwitchHook')
)
# Beside room for one more copy of the model, as in a hook that keeps a teacher.
_SPARE_BYTES = 2**26
_MOST_NAMES = 6


class Tracker:
    """Follows one call of ``Runner.train``, from where all other hooks have prepared it."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._run = runner, RunnerView(runner)
        self._hooks = _named_hooks(runner)
        self._dataset: Any = None
        self._first = self._picture()
        self._settings = {name: self._settings_of(name) for name in self._hooks}
        undeclared = {name for name, hook in self._hooks.items() if _is_undeclared(hook)}
        self._records = [
            path
            for path, place in self._first.places.items()
            if isinstance(place.value, (list, dict)) and not place.value
            if root_of(path) in undeclared
        ]
        self._switches: list[dict[str, Any]] = []
        # Stored even where they are as at first, since resuming may repeat what changed them.
        self._touched: set[str] = set()
        # What hooks have set at the start of an epoch, and how. An edit may call that off.
        self._made: dict[str, tuple[str, Any]] = {}
        self._named: set[str] = set()
        self._saved: Mapping[str, Any] = {}
        self._values: entries.Entries | None = None
        self._weights: TensorCopies | None = None
        self._may_be_edited = False
        self._watched = {name: hook for name, hook in self._hooks.items() if _may_switch(hook)}
        if self._watched:  # It stays, since others wrap and unwrap this method in any order.
            Patch(runner, 'call_hook', partial(self._call_hook, runner.call_hook))

    def close(self) -> None:
        self._watched = {}

    def _call_hook(self, call_hook: Callable[..., None], fn_name: str, **kwargs: Any) -> None:
        if fn_name != 'before_train_epoch':
            return call_hook(fn_name, **kwargs)
        # Only for this call, since a hook may put its own __dict__ into checkpoints.
        with ExitStack() as stack:
            for name, hook in self._watched.items():
                watch = partial(self._watch, name, hook.before_train_epoch)
                stack.enter_context(Patch(hook, fn_name, watch))
            return call_hook(fn_name, **kwargs)

    def _picture(self) -> Picture:
        run, roots = self._run, {}
        # A wrapper that shards the model keeps its shards in the layers' attributes.
        if not run.is_wrapped or isinstance(self._runner.model, MMDistributedDataParallel):
            roots['model'] = run.bare_model
        dataset = getattr(run.loader(), 'dataset', None)
        if not is_ours(dataset):  # or it wraps the last one
            self._dataset = dataset
        return Picture({**roots, 'dataset': self._dataset, **self._hooks})

    def _settings_of(self, name: str) -> dict[str, int]:
        """Checksums of how a hook was set up: of its strings, and of all that times a switch."""
        own = {p: e for p, e in self._first.places.items() if root_of(p) == name and e.packed}
        words = [e.value for e in own.values() if e.parent == name and isinstance(e.value, str)]
        timing = self._runner.max_epochs, [*map(first_sum, own.values())]
        return {k: zlib.crc32(ascii(v).encode()) for k, v in dict(words=words, all=timing).items()}

    def _watch(self, name: str, before_train_epoch: Callable[..., Any], runner: Runner) -> None:
        before, loader = self._picture(), self._run.loader()
        own = [path for path in before.changes_since(self._first) if root_of(path) == name]
        hook_before = self._describe(own, before)[0]
        before_train_epoch(runner)
        after = self._picture()
        changed = after.changes_since(before)
        self._touched.update(changed)
        structure = [path for path in changed if not entries.is_plain(path, before, after)]
        structure += ['dataset'] * (self._run.loader() is not loader)
        if any(root_of(path) not in self._hooks for path in (*changed, *structure)):
            self._made.update({path: (name, after.sign_at(path)) for path in changed})
        if any(root_of(path) not in self._hooks for path in structure):
            self._touched.update(own)
            self._first.take_over(after, structure)
            # A call that builds the same parts anew makes an earlier one needless.
            self._switches = [
                each
                for each in self._switches
                if each['hook'] != name or not all(is_within(p, structure) for p in each['paths'])
            ]
            call = dict(hook=name, epoch=runner.epoch, hook_before=hook_before, paths=structure)
            self._switches.append(call)

    def _describe(self, paths: Iterable[str], now: Picture) -> tuple[entries.Entries, list[str]]:
        weights = [*self._runner.model.parameters(), *self._runner.model.buffers()]
        most_bytes = _SPARE_BYTES + sum(each.nbytes for each in weights)
        return entries.describe(paths, self._first, now, most_bytes)

    def capture(self) -> dict[str, Any]:
        """The changes so far, as tensors and plain values."""
        first, now = self._first, self._picture()
        paths = now.changes_since(first)
        again = (p for p in sorted(self._touched) if p in first.places and not is_within(p, paths))
        values, lost = self._describe(
            [*paths, *(path for path in again if entries.is_plain(path, first, now))], now
        )
        lost += [path for path, place in now.places.items() if place.is_unreadable]
        recorders = self._recorders(paths)
        values = {path: each for path, each in values.items() if root_of(path) not in recorders}
        lost = [path for path in lost if root_of(path) not in recorders]
        for path, (name, sign) in self._made.items():
            if path in values and now.sign_at(path) == sign:
                values[path]['made_by'] = name
        if news := [path for path in lost if path not in self._named]:
            self._named.update(news)
            self._run.logger.warning(
                f'A checkpoint cannot hold {_listed(news)}, which a resumed run would start '
                'afresh. To have such state saved, keep it in numbers, strings, arrays, tensors or '
                'simple objects of those.'
            )
        changes = dict(values=values, lost=lost, switches=[*self._switches], recorders=recorders)
        return dict(changes, settings=self._settings)

    def _recorders(self, changed: Iterable[str]) -> list[str]:
        """The user's hooks that fill a list or a dict, and have not been seen to steer the run.

        Programs expect such a record to cover one process, and it would grow with every step.
        """
        steering = {name for name, _ in self._made.values()} | {s['hook'] for s in self._switches}
        return sorted({root_of(p) for p in changed if is_within(p, self._records)} - steering)

    def take_up(self, saved: Mapping[str, Any], may_be_edited: bool) -> None:
        """Repeat the switches. A hook that is set up in another way now sees every past epoch."""
        self._saved, self._may_be_edited = saved, may_be_edited or not saved
        runner, edited = self._runner, self._edited_hooks('all')
        switches = saved.get('switches', [])
        calls = [each for each in switches if each['hook'] in self._hooks.keys() - edited]
        seen = {each['hook'] for each in switches}
        seen.update(entry.get('made_by') for entry in saved.get('values', {}).values())
        for name in edited:
            if name in seen or _TOOLBOX_SWITCHES & set(class_names(type(self._hooks[name]))):
                calls += [dict(hook=name, epoch=epoch) for epoch in range(runner.epoch)]
        if self._watched and 'model' in self._first.places:
            # The checkpoint's weights hold already what those calls did to them.
            weights = self._run.bare_model.state_dict().values()
            self._weights = TensorCopies(filter(torch.is_tensor, weights), on_host=True)
        if not calls:
            return
        present, length = runner.epoch, runner.max_iters // runner.max_epochs
        with preserve_rng(), SchedulePosition(runner).applied(runner):
            for call in sorted(calls, key=lambda each: each['epoch']):
                self._apply(call.get('hook_before', {}))
                if call['epoch'] < present:  # The loop itself makes the call of the present one.
                    runner.train_loop._epoch = call['epoch']
                    runner.train_loop._iter = call['epoch'] * length
                    self._watch(call['hook'], self._hooks[call['hook']].before_train_epoch, runner)

    def _edited_hooks(self, kind: str) -> list[str]:
        then = self._saved.get('settings', {})
        now = self._settings.items() if self._may_be_edited else ()
        return [name for name, sums in now if then.get(name, {}).get(kind) != sums[kind]]

    def restore(self) -> None:
        """Put the values back. Call it again after work that the first run had done already."""
        if self._weights is not None:
            self._weights.restore()
            self._weights = None
        if self._values is None:
            self._values = self._choose_values()
        if missing := self._apply(self._values):
            self._values = {p: e for p, e in self._values.items() if p not in missing}
            self._run.logger.warning(
                f'The checkpoint has a value for {_listed(missing)}, but this run has no such '
                'attribute, so it is not restored.'
            )

    def _apply(self, values: Mapping[str, Any]) -> list[str]:
        return entries.apply(values, self._picture(), self._run.device) if values else []

    def _choose_values(self) -> entries.Entries:
        saved, logger = self._saved, self._run.logger
        hooks_then = saved.get('settings', {})
        edited = {*self._edited_hooks('all'), *(hooks_then.keys() - self._hooks.keys())}
        values = {
            p: e for p, e in saved.get('values', {}).items() if e.get('made_by') not in edited
        }
        # A best score, say, means nothing once the hook monitors something else.
        renamed = self._edited_hooks('words')
        overruled = [
            path
            for path, entry in values.items()
            if root_of(path) in renamed
            or (self._may_be_edited and entry['first'] != first_sum(self._first.places.get(path)))
        ]
        lost, repeated = [*saved.get('lost', ())], {each['hook'] for each in self._switches}
        for switch in saved.get('switches', ()):
            lost += switch['paths'] if switch['hook'] not in edited | repeated else ()
        if any(root_of(path) not in hooks_then for path in lost):
            # A hook's flag may stand for what is lost, and would keep the hook from redoing it.
            flagged = {root_of(p) for p, e in values.items() if isinstance(e.get('outline'), bool)}
            lost += [path for path in values if root_of(path) in flagged & self._hooks.keys()]
        values = {p: e for p, e in values.items() if p not in {*overruled, *lost}}
        self._named.update(lost)
        for path, entry in values.items():
            if 'made_by' in entry:
                self._made[path] = entry['made_by'], entry.get('checksum')
        if values:
            logger.info(f'Restoring what the run had changed: {_listed(values)}.')
        if recorders := saved.get('recorders'):
            logger.warning(
                f'What {_listed(recorders)} had collected starts afresh. If the training depends '
                'on it, give the class the attribute keeps_state_on_resume = True.'
            )
        if overruled:
            logger.warning(
                f'The checkpoint has a value for {_listed(overruled)}, but this run sets that up '
                'in another way, so it is not restored.'
            )
        if lost:
            logger.warning(
                'The checkpoint could not hold all that the run had changed. These start afresh, '
                f"so the result may differ from the uninterrupted run's: {_listed(lost)}."
            )
        return values


def _named_hooks(runner: Runner) -> dict[str, Hook]:
    named, counts = {}, Counter[str]()
    for hook in runner.hooks:
        kind = type(hook)
        is_kept = getattr(hook, 'keeps_state_on_resume', not isinstance(hook, _LEFT_ALONE))
        if is_kept and not kind.__module__.startswith('mmadapt.'):
            counts[kind.__name__] += 1
            number = counts[kind.__name__]
            named[kind.__name__ + f'#{number}' * (number > 1)] = hook
    return named


def _is_undeclared(hook: Hook) -> bool:
    """Whether it is a user's own, and its class does not say what it needs on resuming."""
    bases = (base for base in type(hook).__mro__ if base is not Hook)
    is_a_toolboxes = any(re.match(r'mm[a-z]+\.', base.__module__) for base in bases)
    return not is_a_toolboxes and not hasattr(hook, 'keeps_state_on_resume')


def _may_switch(hook: Hook) -> bool:
    return not getattr(hook.before_train_epoch, '__module__', '').startswith('mmengine.')


def _listed(paths: Collection[str]) -> str:
    more = f' and {len(paths) - _MOST_NAMES} more' if len(paths) > _MOST_NAMES else ''
    return ', '.join([*paths][:_MOST_NAMES]) + more
