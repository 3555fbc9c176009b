"""Noticing when a model talks to other ranks within a step."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from mmengine.dist import get_world_size

from mmadapt import _torch
from mmadapt._step.errors import CannotRecoverError


class Collectives:
    """Notices when a model talks to other ranks, which makes a retry on one rank unsound.

    The other ranks would pair each repeated call with whichever of theirs comes next.
    """

    def __init__(self) -> None:
        self._groups = _torch.process_groups() if get_world_size() > 1 else []
        self._noticed = self._unrepeatable = False
        self._mark: int | None = None
        self.resume()

    def _count(self) -> int:
        return sum(map(_torch.collectives_started, self._groups))

    def pause(self) -> None:
        self._noticed |= self._mark not in (None, self._count())
        self._mark = None

    def resume(self) -> None:
        self._mark = self._count()

    @contextmanager
    def excused(self) -> Iterator[None]:
        self.pause()
        try:
            yield
        finally:
            self.resume()

    @contextmanager
    def excused_once(self) -> Iterator[None]:
        """For code that runs once per attempt: it may talk, but then there is no next attempt."""
        yield
        self._unrepeatable |= self._mark != self._count()
        self.resume()

    def check_retry(self) -> None:
        self._noticed |= self._unrepeatable
        self.check()

    def check(self) -> None:
        self.pause()
        self.resume()
        if self._noticed:
            raise CannotRecoverError(
                'one rank cannot retry alone, because the model talks to the other ranks within '
                'a step (as SyncBN, reduce_mean and all_gather do)'
            )
