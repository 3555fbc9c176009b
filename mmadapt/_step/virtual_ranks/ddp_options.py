"""The options of ``DistributedDataParallel`` that change what its ranks compute."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from mmengine.model import MMSeparateDistributedDataParallel
from mmengine.registry import MODEL_WRAPPERS
from mmengine.runner import Runner
from torch.nn.parallel import DistributedDataParallel

from mmadapt import _torch
from mmadapt._engine.view import RunnerView


@dataclass(frozen=True)
class DdpOptions:
    """Those of the run's own wrapper, or of the one that it would have on several devices."""

    broadcasts_buffers: bool = False
    static_graph: bool = False
    wrapper: Any = None

    @classmethod
    def of(cls, runner: Runner) -> DdpOptions:
        if _is_plain_ddp(type(ddp := runner.model)):
            return cls(bool(ddp.broadcast_buffers), ddp.static_graph, ddp)
        spec = runner.cfg.get('model_wrapper_cfg')
        if spec is None or RunnerView(runner).is_wrapped:
            return cls()  # mmengine's default wrapper does not broadcast
        kind = spec.get('type', 'MMDistributedDataParallel')
        kind = MODEL_WRAPPERS.get(kind) if isinstance(kind, str) else kind
        return cls(_is_plain_ddp(kind) and bool(spec.get('broadcast_buffers', True)))

    def broadcast_to_real_ranks(self) -> None:
        if self.wrapper is not None and next(self.wrapper.buffers(), None) is not None:
            _torch.broadcast_buffers(self.wrapper)


def _is_plain_ddp(kind: Any) -> bool:
    return (
        isinstance(kind, type)
        and issubclass(kind, DistributedDataParallel)
        and not issubclass(kind, MMSeparateDistributedDataParallel)
    )
