"""Giving each virtual rank memory of its own for its frozen weights, during a step in lockstep.

A momentum teacher is as large as the model, and SyncBatchNorm changes ranks hundreds of times in a
step. So its values are not copied there: each parameter is pointed at the rank's own memory.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence

import torch
from torch import nn

from mmadapt._state.replica import Replica
from mmadapt._state.tensors import write_back
from mmadapt._step.saved import is_ordinary, storage_of


class FrozenApart:
    """For the frozen parameters of which every replica has a copy.

    Args:
        replicas: Those of the ranks.
        tensors: All that the model holds. One that shares its memory with another stays in it.

    Attributes:
        ids: Those of the parameters, which a replica may leave out meanwhile.
    """

    def __init__(self, replicas: Collection[Replica], tensors: Sequence[torch.Tensor]) -> None:
        distinct = [*{id(each): each for each in tensors if is_ordinary(each)}.values()]
        frozen = [t for t in distinct if isinstance(t, nn.Parameter) and not t.requires_grad]
        self._users = users = Counter(map(storage_of, distinct if frozen else ()))
        self._parameters = [
            each
            for each in frozen
            if users[storage_of(each)] == 1 and all(id(each) in r.values for r in replicas)
        ]
        self.ids = {*map(id, self._parameters)}
        self._homes: dict[int, list[torch.Tensor]] = {}
        self._own: dict[int, list[torch.Tensor]] = {}

    def move_out(self, rank: int) -> None:
        """Call it as the rank begins, when the parameters hold its values."""
        self._homes[rank] = [each.data for each in self._parameters]
        for parameter, home in zip(self._parameters, self._homes[rank]):
            parameter.data = home.clone()

    def put_aside(self, rank: int) -> None:
        self._own[rank] = [each.data for each in self._parameters]

    def take_up(self, rank: int) -> None:
        for parameter, own in zip(self._parameters, self._own[rank]):
            parameter.data = own

    def move_back(self, rank: int) -> None:
        """Give the parameters their usual memory, with the values that the rank has left."""
        for parameter, home, own in zip(self._parameters, self._homes[rank], self._own.pop(rank)):
            is_alike = (home.shape, home.dtype) == (own.shape, own.dtype)
            if is_alike and storage_of(own) not in self._users:  # or it is now another's alias
                write_back(parameter, home, own)
            else:
                parameter.data = own
