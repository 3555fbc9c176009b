"""The LR that hooks set, from running them on a stand-in for the Runner."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Iterator, Mapping
from types import CodeType, SimpleNamespace
from typing import Any

from mmengine.hooks import ParamSchedulerHook
from mmengine.logging import MessageHub, MMLogger
from mmengine.optim import OptimWrapper
from mmengine.registry import HOOKS
from mmengine.runner import get_priority

from mmadapt._engine.config import resolve

_ROUTES_TO_THE_LR = {'optim_wrapper', 'param_groups', 'param_schedulers'}


class HookCannotRunError(Exception):
    """A hook needs more of a Runner than the optimizer, the schedulers and the progress."""


def lr_hook_specs(cfg: Mapping[str, Any]) -> list[Any] | None:
    """The hooks that may set the LR, or None if mmengine's ``ParamSchedulerHook`` alone does."""
    defaults = {
        'param_scheduler': dict(type=ParamSchedulerHook),
        **(cfg.get('default_hooks') or {}),
    }
    specs = [*filter(None, defaults.values()), *(cfg.get('custom_hooks') or [])]
    found = [(spec, cls) for spec in specs if _may_set_lr(cls := _class_of(spec))]
    if [cls for _, cls in found] == [ParamSchedulerHook]:
        return None
    return [spec for spec, _ in found]


def _class_of(spec: Mapping[str, Any]) -> Any:
    try:
        return resolve('hook', spec)
    except Exception:
        return None  # Its toolbox does not import here.


def _may_set_lr(hook: Any) -> bool:
    if not isinstance(hook, type) or issubclass(hook, ParamSchedulerHook):
        return True
    # The other hooks of these two only read the LR, or have a note of their own.
    classes = [c for c in hook.__mro__ if not c.__module__.startswith(('mmengine.', 'mmadapt.'))]
    members = (inspect.unwrap(member) for cls in classes for member in vars(cls).values())
    return any(_reaches_lr(member.__code__) for member in members if inspect.isfunction(member))


def _reaches_lr(code: CodeType) -> bool:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return not _ROUTES_TO_THE_LR.isdisjoint(code.co_names) or any(map(_reaches_lr, inner))


def follow_hooks(
    specs: list[Any],
    epoch_length: int | None,
    optimizer: Any,
    schedulers: list[Any],
    epochs: int,
    iterations: int,
) -> Iterator[float]:
    """The LR at each iteration under these hooks. ``epoch_length`` is None if unknown."""
    runner = SimpleNamespace(
        optim_wrapper=OptimWrapper(optimizer),
        param_schedulers=schedulers,
        train_dataloader=None if epoch_length is None else range(epoch_length),
        max_epochs=epochs,
        max_iters=epochs * iterations,
        epoch=0,
        iter=0,
        logger=MMLogger.get_current_instance(),
        message_hub=MessageHub.get_current_instance(),
    )
    optimizer.step()  # Schedulers warn if they step before the optimizer has.
    try:
        hooks = sorted(map(_build, specs), key=lambda hook: get_priority(hook.priority))

        def call(stage: str, **arguments: Any) -> None:
            for hook in hooks:
                getattr(hook, stage)(runner, **arguments)

        call('before_run')
        call('before_train')
        for runner.epoch in range(epochs):
            call('before_train_epoch')
            for index in range(iterations):
                call('before_train_iter', batch_idx=index, data_batch=None)
                yield float(optimizer.param_groups[0]['lr'])
                call('after_train_iter', batch_idx=index, data_batch=None, outputs=None)
                runner.iter += 1
            call('after_train_epoch')
    except Exception as error:
        raise HookCannotRunError(f'{type(error).__name__}: {error}') from error


def _build(spec: Mapping[str, Any]) -> Any:
    options = copy.deepcopy(dict(spec))
    priority = options.pop('priority', None)
    hook = HOOKS.build(options)
    if priority is not None:
        hook.priority = priority
    return hook
