"""Noticing that a model deals with other ranks, even where there are none."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FrameType
from typing import Any

import torch
from mmengine.optim import OptimWrapper
from torch import nn

from mmadapt import _torch
from mmadapt._engine.config import class_names
from mmadapt._engine.patch import Patch
from mmadapt._step.virtual_ranks import normalizers

ASKS_FOR_RANKS = frozenset(('get_dist_info', 'get_world_size'))
# One rank may call these by itself.
QUESTIONS = ASKS_FOR_RANKS | {'get_rank', 'get_local_rank'}
# Code that may run alone asks the first of these before it calls another.
_WATCHED = ('is_initialized', 'get_world_size', 'all_reduce', 'all_gather', 'broadcast')
_DIST_MODULES = ('mmengine.dist', 'torch.distributed', normalizers.MODULE, __name__)
_HARMLESS = ('is_main_process', 'wrapper', 'barrier')
# SyncBatchNorm is accounted for, and mmengine asks in order to log.
_ACCOUNTED_FOR = ('torch.', 'mmengine.', 'mmadapt.', 'mmcv.ops.sync_bn')
_VARIABLES = ('WORLD_SIZE', 'RANK')
_TELL_OF_THE_RANKS = QUESTIONS - {'get_local_rank'} | {
    'is_distributed',
    'is_initialized',
    *_VARIABLES,
}


class RankWatch:
    """Calls ``note`` with the name of each such function that the model calls.

    Attributes:
        expected: The names to pass over.
        resizers: The modules that have broadcast their next input size. The caller empties it.
    """

    def __init__(
        self, model: nn.Module, note: Callable[[str], Any], expected: Collection[str] = ()
    ) -> None:
        self._model, self._note, self.expected = model, note, {*expected, *_HARMLESS}
        self.resizers: set[nn.Module] = set()
        # Made once, or torch.compile would compile again for each step's.
        self._patches: list[tuple[Any, str, Any]] = []
        if torch.distributed.is_available():
            # A function that was imported by name still has to look for the default group.
            world, name = _torch.default_group_property()
            found = vars(world)[name]
            self._patches.append((world, name, found.getter(self._watched(found.fget, 'WORLD'))))
            # torch.compile answers these itself, and would not get there.
            for name in _WATCHED:
                function = self._watched(getattr(torch.distributed, name), name)
                self._patches.append((torch.distributed, name, function))

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            for patch in self._patches:
                stack.enter_context(Patch(*patch))
            yield

    def _watched(self, function: Callable[..., Any], name: str) -> Callable[..., Any]:
        def watch(*args: Any, **kwargs: Any) -> Any:
            self._look_at(sys._getframe(1), name)  # noqa: SLF001
            return function(*args, **kwargs)

        return watch

    def _look_at(self, frame: FrameType | None, name: str) -> None:
        """Note the outermost of the libraries' functions on the stack, if the model called it."""
        while frame is not None and _module_of(frame).startswith(_DIST_MODULES):
            name, frame = frame.f_code.co_name, frame.f_back
        if frame is None or name in self.expected or _module_of(frame).startswith(_ACCOUNTED_FOR):
            return
        if frame.f_code.co_name == '_get_random_size' and _resizes(frame.f_locals.get('self')):
            self.resizers.add(frame.f_locals['self'])
            return
        # The optimizer's wrapper deals with the real ranks, but it also starts the backward pass.
        while frame is not None and not _module_of(frame).startswith('torch.autograd'):
            if isinstance(frame.f_locals.get('self'), OptimWrapper):
                return
            frame = frame.f_back
        self._note(name)


def _resizes(module: Any) -> bool:
    """YOLOX's resize broadcasts a size that only later iterations use, so it needs no lockstep."""
    return 'BatchSyncRandomResize' in class_names(type(module))


def _module_of(frame: FrameType) -> str:
    return frame.f_globals.get('__name__', '')


def built_for_the_ranks(model: nn.Module) -> list[str]:
    """The classes in a model whose constructors ask for their rank, or how many there are.

    The model is built before any hook runs, so this can only be read from their code.
    """
    kinds = dict.fromkeys(type(module) for module in model.modules() if not _resizes(module))
    return [kind.__name__ for kind in kinds if _asks_when_built(kind)]


def _asks_when_built(kind: type) -> bool:
    pending = [vars(base).get('__init__') for base in kind.__mro__]
    seen = set()
    for candidate in pending:
        function = inspect.unwrap(candidate) if inspect.isfunction(candidate) else None
        if not inspect.isfunction(function) or function in seen:
            continue
        seen.add(function)
        is_library = function.__globals__.get('__name__', '').startswith(_ACCOUNTED_FOR)
        # RTMDet and mmyolo ask in order to convert their BatchNorm, which is accounted for.
        if is_library or 'use_syncbn' in function.__code__.co_varnames:
            continue
        words = _words_in(function.__code__)
        if words & _TELL_OF_THE_RANKS:
            return True
        pending += [function.__globals__.get(word) for word in words]
        pending += [inspect.getattr_static(kind, word, None) for word in words]
    return False


def _words_in(code: CodeType) -> set[str]:
    words = {*code.co_names, *(each for each in code.co_consts if each in _VARIABLES)}
    return words.union(*(_words_in(each) for each in code.co_consts if isinstance(each, CodeType)))
