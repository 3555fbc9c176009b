"""A family made ready for the checks, with its reference runs kept on disk."""

from __future__ import annotations

import hashlib
import json
import pickle
import re
from collections.abc import Collection
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from mmengine.registry import init_default_scope
from torch.nn.modules.module import register_module_parameter_registration_hook

from tools.audit_models import weights
from tools.audit_models.distance import is_sound
from tools.audit_models.families import NotAuditedError, config_of
from tools.audit_models.processes import ChildError, in_child
from tools.audit_models.ranks import train_on_ranks
from tools.audit_models.recipe import changed, small_recipe
from tools.audit_models.runs import Conditions, Run, train
from tools.audit_models.shrink import SHRINKINGS, Shrinking
from tools.audit_models.special import special_of

_MISSING = re.compile(
    r'ImportError|ModuleNotFoundError|[Pp]lease (run|install)|pip install|needs a download|'
    r'device cpu not'
)


class Subject:
    """It shrinks the toolboxes' classes for the whole process, so build it in a child.

    Args:
        family: Its name.
        folder: For its weights and references. Those that are there already are used.

    Attributes:
        config_name: The upstream file.
        initial: The shrunk recipe, at its own initial weights.
        recipe: The same with weights under which its thresholds act.
        weights: The number of its trained weights.
        configured_lrs: Those of its parameter groups, in a run with no hook.
    """

    def __init__(self, family: str, folder: Path) -> None:
        self.family, self.special, self._folder = family, special_of(family), folder
        self.config_name, self._config = config_of(family)
        init_default_scope(self._config['default_scope'])
        self._checkpoint, kept = str(folder / 'weights.pkl'), folder / 'shrinking.json'
        if not kept.exists():
            kept.write_text(json.dumps(self._find_shrinking()))
        found = json.loads(kept.read_text())
        self.initial = self._shrunk(Shrinking(**found['shrinking']), found['fewest'])
        if found['has_unused']:  # Such as a mask head, on the device that has no box.
            self.initial['find_unused_parameters'] = True
        self.configured_lrs, self.weights = found['lrs'], found['weights']
        self.recipe = changed(self.initial, hooks=(self._weights_hook('LoadWeightsHook'),))

    def reference(
        self, recipe: dict, conditions: Conditions, merged_steps: Collection[int] = ()
    ) -> Run:
        key = hashlib.sha1(repr((recipe, conditions, [*merged_steps])).encode()).hexdigest()
        path = self._folder / f'ranks-{key[:12]}.pkl'
        if not path.exists():
            run = train_on_ranks(recipe, conditions, merged_steps)
            path.with_suffix('.part').write_bytes(pickle.dumps(run))
            path.with_suffix('.part').rename(path)
        return pickle.loads(path.read_bytes())

    def _weights_hook(self, name: str) -> dict:
        return dict(type=f'{weights.__name__}.{name}', path=self._checkpoint)

    def _shrunk(self, shrinking: Shrinking, fewest: int) -> dict:
        return small_recipe(self.family, self._config, shrinking, fewest)

    def _find_shrinking(self) -> dict:
        errors = []
        for shrinking in SHRINKINGS:
            for fewest in (0, 1):
                try:
                    found = in_child(partial(self._try, shrinking, fewest))
                    return dict(found, shrinking=asdict(shrinking), fewest=fewest)
                except ChildError as error:
                    errors.append(error)
                    if _MISSING.search(str(error)):
                        raise NotAuditedError(str(error)) from None
                    if 'without boxes' not in error.details or 'mmdet' not in self.family:
                        break
        (self._folder / 'errors.txt').write_text('\n'.join(each.details for each in errors))
        cause = min(errors, key=lambda error: str(error).endswith('weights'))
        raise NotAuditedError(f'The shrunk model does not train: {cause}')

    def _try(self, shrinking: Shrinking, fewest: int) -> dict:
        """Make the weights, and train on every batch with no hook of mmadapt's."""
        hook = self._weights_hook('WeightsHook')
        Path(self._checkpoint).unlink(missing_ok=True)
        _give_up_above(shrinking.most_weights)
        try:
            run = train(changed(self._shrunk(shrinking, fewest), hooks=(hook,)), Conditions())
            if not is_sound(run):
                raise FloatingPointError('its gradients are zero or not finite')
        except Exception as error:
            if Path(self._checkpoint).exists():
                raise RuntimeError(f'{error!r}, perhaps for an image without boxes') from error
            raise
        has_unused = any(len(step) < len(run.movement) for step in run.gradients)
        return dict(
            has_unused=has_unused, lrs=run.lrs, weights=sum(w.size for w in run.movement.values())
        )


def _give_up_above(most_weights: int) -> None:
    """Stop building a model that is too large, since initialising it would take seconds."""
    sizes = {}

    def count(module: object, name: str, parameter: Any) -> None:
        sizes[id(parameter)] = 0 if parameter is None else parameter.numel()
        if sum(sizes.values()) > most_weights:
            raise ValueError(f'it has more than {most_weights:,} weights')

    register_module_parameter_registration_hook(count)
