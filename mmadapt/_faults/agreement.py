"""How the ranks agree to stop between the same two steps, at no cost until one wants to.

A rank that wants to stop calls a vote. A thread on each rank answers with the next gap between two
steps that its rank will come to, and holds the rank there until the votes are in. The latest of
those gaps is one that no rank has passed, so all can stop in it.
"""

from __future__ import annotations

import json
import math
import threading
from collections.abc import Callable
from contextlib import suppress

import torch
from mmengine.dist import all_reduce, get_world_size

from mmadapt._resume.mailbox import Mailbox

# A rank's thread cannot vote while the rank holds the interpreter's lock, in an op that may itself
# be waiting for the others. So a vote lapses, the ranks go on, and it is called again.
_VOTE_SECONDS = 1.0
_LAPSE = 2**20  # What a lapse adds to the tally, where a vote adds 1.

# The stretch of training or validation, and the steps that are done in it.
Gap = tuple[int, int]


class Agreement:
    """``after_step`` and ``leave_validation`` return the exit status with which to stop, or 0.

    Args:
        own_status: The status with which this rank wants to stop, or 0. A thread calls it too.
    """

    def __init__(self, own_status: Callable[[], int]) -> None:
        self._own_status = own_status
        self._stretch = self._steps = self._votes = 0
        self._next_gap: Gap = (0, 0)
        self._is_voting = False
        self._agreed: tuple[Gap, int] | None = None
        self._changed = threading.Condition()
        self._mailbox = Mailbox() if get_world_size() > 1 else None
        if self._mailbox is not None:
            self._mailbox.listen(self._look)

    def close(self) -> None:
        if self._mailbox is not None:
            self._mailbox.close()

    def status(self) -> int:
        """What this rank or the vote wants, wherever the ranks stand. It stops nothing yet."""
        return self._own_status() or (self._agreed[1] if self._agreed else 0)

    def begin_stretch(self) -> None:
        """Before and after validation, in which the ranks may take different numbers of steps."""
        self._stretch, self._steps = self._stretch + 1, 0
        self._next_gap = (self._stretch, 1)

    def after_step(self, *, trains: bool) -> int:
        if self._mailbox is None:
            return self._own_status()
        self._steps += 1
        return self._come_to((self._stretch, self._steps), trains)

    def leave_validation(self, status: int = 0) -> int:
        """Every rank calls this, after its last batch or where it stops with ``status``."""
        if self._mailbox is None:
            return status or self._own_status()
        self._halt()
        highest = torch.tensor([status or self._own_status()])
        all_reduce(highest, 'max')
        self.begin_stretch()
        return int(highest)

    def _come_to(self, gap: Gap, trains: bool) -> int:
        with self._changed:
            self._next_gap = gap
            if self._agreed is None and (self._is_voting or self._own_status()):
                votes = self._votes
                self._changed.wait_for(lambda: self._votes > votes, 2 * _VOTE_SECONDS)
                # A vote that is still open has been promised this gap.
                self._changed.wait_for(lambda: not self._is_voting)
            if self._agreed is not None and self._may_stop(gap, self._agreed[0], trains):
                return self._agreed[1]
            self._next_gap = (gap[0], gap[1] + 1)
        return 0

    def _may_stop(self, gap: Gap, agreed: Gap, trains: bool) -> bool:
        """Where nothing is trained, the ranks drift apart, and the slow ones need not catch up."""
        if trains:
            return gap >= agreed
        assert self._mailbox is not None
        if gap >= agreed:
            self._halt()
        return self._mailbox.count(f'halted/{self._stretch}') > 0

    def _halt(self) -> None:
        """Once the foremost rank has halted, no collective lies between it and any other."""
        assert self._mailbox is not None
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self._mailbox.count(f'halted/{self._stretch}', 1)

    def _look(self) -> None:
        mailbox = self._mailbox
        assert mailbox is not None
        if self._agreed is not None:
            return
        status = self._own_status()
        if not mailbox.count(f'{self._votes}/called', int(status > 0)):
            return
        with self._changed:
            self._is_voting, ballot = True, (self._next_gap, status)
        result = None
        with suppress(RuntimeError):  # The store's host has gone, and the run with it.
            result = json.loads(self._vote(mailbox, ballot))
        with self._changed:
            self._agreed = result and (tuple(result[0]), result[1])
            self._is_voting, self._votes = False, self._votes + 1
            self._changed.notify_all()

    def _vote(self, mailbox: Mailbox, ballot: tuple[Gap, int]) -> bytes:
        vote, ranks = self._votes, mailbox.ranks
        mailbox.put(f'{vote}/{mailbox.rank}', json.dumps(ballot).encode())
        result, tally = f'{vote}/result', f'{vote}/tally'
        if mailbox.count(tally, 1) != ranks:
            if found := mailbox.wait_for(lambda: mailbox.get(result), _VOTE_SECONDS):
                return found
            # The first rank to lose patience sees from the tally whether all had voted by then.
            lapses, votes = divmod(mailbox.count(tally, _LAPSE), _LAPSE)
            if lapses > 1:
                return mailbox.wait_for(lambda: mailbox.get(result), math.inf) or b'null'
            if votes < ranks:
                return mailbox.put(result, b'null')
        ballots = [json.loads(mailbox.get(f'{vote}/{rank}') or '') for rank in range(ranks)]
        gaps, statuses = zip(*ballots)
        return mailbox.put(result, json.dumps([max(gaps), max(statuses)]).encode())
